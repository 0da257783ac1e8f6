"""Scores every client once the last round is over, also those beyond `evaluation.clients`."""

import collections
import math

from normfed import federated
from normfed.experiment import own_models
from normfed.experiment.build import Setup
from normfed.workdir.client_scores import LABELS, Columns

_AT_ONCE = 200  # Only so many clients' scores by class are held at a time.


def score_every_client(
    setup: Setup, population: federated.Population, state: federated.State
) -> Columns:
    """The content of `client_scores.json`. Every process of a job must call this."""
    settings, evaluator, run_data = setup.settings, setup.programs.evaluator, setup.data
    exact = not settings.rules.score_released_model
    federation, seed = setup.programs.federation, settings.seed
    names = [*(metric.name for metric in run_data.task.metrics if not metric.by_class), "loss"]
    columns: dict[str, list[float | str]] = collections.defaultdict(list)

    # The unseen clients are numbered after the others, as they are for the log.
    for is_unseen, (roster, split) in enumerate(run_data.rosters()):
        examples = evaluator.place(split.x, split.y, stream=settings.compute.stream)
        everyone = list(enumerate(roster.test_sets, len(columns["client"])))
        is_wanted = is_unseen or settings.evaluation.clients
        for start in range(0, len(everyone), _AT_ONCE):
            some = dict(everyone[start : start + _AT_ONCE])
            tested = {i: own for i, own in some.items() if len(own) and is_wanted}
            found = []
            for own in own_models.states(federation, state, seed) if is_unseen else [state]:
                variables = federation.variables(own, population, exact=exact)
                found.append(evaluator.client_metrics(variables, own, examples, tested, seed))
            scores = {
                i: own_models.mean({name: float(each[name]) for name in names} for each in by_model)
                for i, *by_model in zip(tested, *found, strict=True)
            }
            columns["examples"] += [len(tested.get(i, ())) for i in some]
            for name in (name for name in names if name not in LABELS):
                columns[name] += [scores[i][name] if i in scores else math.nan for i in some]
        columns["client"] += roster.ids
        columns["train_examples"] += roster.sizes
        columns["unseen"] += [bool(is_unseen)] * len(roster.ids)
    return columns
