"""Scores every client once the last round is over, also those beyond `evaluation.clients`."""

import math

from normfed import federated
from normfed.experiment.build import Setup
from normfed.workdir.client_scores import Columns

_AT_ONCE = 200  # Only so many clients' scores by class are held at a time.


def score_every_client(
    setup: Setup, population: federated.Population, state: federated.State
) -> Columns:
    """The content of `client_scores.json`. Every process of a job must call this."""
    settings, evaluator, roster = setup.settings, setup.programs.evaluator, setup.data.roster
    exact, test = not settings.rules.score_released_model, setup.data.held_out["test"]
    variables = setup.programs.federation.variables(state, population, exact=exact)
    examples = evaluator.place(test.x, test.y, stream=settings.compute.stream)
    tested = [i for i, own in enumerate(roster.test_sets) if len(own)]
    tested = tested if settings.evaluation.clients else []

    names = [*(metric.name for metric in setup.data.task.metrics if not metric.by_class), "loss"]
    columns, counts = {name: [math.nan] * len(roster.ids) for name in names}, [0] * len(roster.ids)
    for start in range(0, len(tested), _AT_ONCE):
        test_sets = {i: roster.test_sets[i] for i in tested[start : start + _AT_ONCE]}
        found = evaluator.client_metrics(variables, state, examples, test_sets, settings.seed)
        for i, scores in zip(test_sets, found, strict=True):
            counts[i] = len(test_sets[i])
            for name in names:
                columns[name][i] = float(scores[name])
    labels: Columns = {"client": roster.ids, "examples": counts, "train_examples": roster.sizes}
    return {**labels, **{name: columns[name] for name in names if name not in labels}}
