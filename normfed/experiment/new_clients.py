"""Scores the model on the clients that never train."""

import math
from collections.abc import Callable

import numpy as np

from normfed import federated
from normfed.data.unseen import shuffled
from normfed.experiment.build import Setup
from normfed.tasks.base import mean_of_defined, named_scores

Scorer = Callable[[federated.State, federated.Population], dict[str, float | None]]

_MOST_SCORED = 100  # This many are scored where `evaluation.clients` is 0.


def scorer(setup: Setup) -> Scorer:
    """Returns the function that gives a round's entries under `unseen/`: means over the clients."""
    settings, task, unseen = setup.settings, setup.data.task, setup.data.unseen
    if unseen is None:
        return lambda state, population: {}
    federation, evaluator = setup.programs.federation, setup.programs.evaluator
    examples = evaluator.place(*unseen.examples[:2], stream=settings.compute.stream)
    sample = set(shuffled(unseen.names)[: settings.evaluation.clients or _MOST_SCORED])
    # They are numbered after the clients that train, and so get feature shifts of their own.
    first = len(setup.data.roster.ids)
    tested = {first + i: unseen.tested[i] for i, name in enumerate(unseen.names) if name in sample}

    def score(state: federated.State, population: federated.Population) -> dict[str, float | None]:
        variables = federation.variables(state, population)
        clients = evaluator.client_metrics(variables, state, examples, tested, settings.seed)
        named = [named_scores(task, each, (), by_class=False) for each in clients]
        means = {name: mean_of_defined(np.array([e[name] for e in named])) for name in named[0]}
        return {f"unseen/{n}": v if math.isfinite(v) else None for n, v in means.items()}

    return score
