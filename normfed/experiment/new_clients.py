"""Scores the model on the clients that never train: as it is, adapted to each, and tuned on it."""

import collections
import math
from collections.abc import Callable

import numpy as np
from absl import logging

from normfed import federated
from normfed.config import bounds, methods
from normfed.config.settings import Settings
from normfed.data.labels import abridge
from normfed.data.unseen import shuffled
from normfed.experiment.build import Setup
from normfed.federated.adaptation import NewClient, Tuning
from normfed.tasks.base import mean_of_defined, named_scores

Scorer = Callable[[federated.State, federated.Population], dict[str, float | None]]

NO_STATISTICS = "The model has no running statistics, so it has nothing to adapt without labels."
_MOST_SCORED = 100  # This many are scored where `evaluation.clients` is 0.


def tuning_of(settings: Settings) -> Tuning:
    """A new client steps as the others did in the first round."""
    client, steps = settings.client, settings.evaluation.tuning_steps
    return Tuning(steps, client.batch_size, client.optimizer, client.learning_rate, client.momentum)


def ends_frozen(settings: Settings, layers: federated.Layers, num_classes: int) -> bool:
    """Whether a finished run's last round normalized with the stored statistics."""
    policy: federated.policies.Policy = methods.make(
        "statistics.policy",
        bounds.in_effect(settings),
        planned_rounds=lambda: settings.planned_rounds,
        model_layers=layers,
        num_classes=num_classes,
        rules=settings.rules,
    )
    return policy.trains_with_global(settings.rounds)


def scorer(setup: Setup) -> Scorer:
    """Returns the function that gives a round's entries under `unseen/`: means over the clients."""
    settings, task, unseen = setup.settings, setup.data.task, setup.data.unseen
    if unseen is None:
        return lambda state, population: {}
    programs, (x, y) = setup.programs, unseen.examples[:2]
    model, adapter, tuning = programs.federation.model, programs.adapter, tuning_of(settings)
    logging.info("These clients never train: %s.", abridge(unseen.names))
    # Clients that train alone leave no global model for a new one to adapt.
    adapts = bool(adapter.layers) and not settings.partition.local
    tunes = bool(tuning.steps) and not settings.partition.local
    if not adapter.layers:
        logging.info(NO_STATISTICS)
    examples = programs.evaluator.place(x, y, stream=settings.compute.stream)
    sample = set(shuffled(unseen.names)[: settings.evaluation.clients or _MOST_SCORED])

    def score(state: federated.State, population: federated.Population) -> dict[str, float | None]:
        received = model.flatten(programs.federation.variables(state, population))
        frozen = programs.federation.algorithm.policy.trains_with_global(state.round)
        found = collections.defaultdict(list)
        # They are numbered after the clients that train, and so get feature shifts of their own.
        clients = zip(unseen.names, unseen.own, unseen.tested, strict=True)
        for number, (name, own, tested) in enumerate(clients, len(setup.data.roster.ids)):
            if name not in sample:
                continue
            client, forms = NewClient(x[own], y[own], number, settings.seed), {"": received}
            if adapts:
                forms["_adapted"] = adapter.with_statistics(received, client, frozen=frozen)
            if tunes:
                forms["_tuned"] = adapter.tuned(forms.get("_adapted", received), client, tuning)
            for suffix, variables in forms.items():
                [scores] = programs.evaluator.client_metrics(
                    model.unflatten(variables), state, examples, {number: tested}, settings.seed
                )
                for metric, value in named_scores(task, scores, (), by_class=False).items():
                    found[f"unseen/{metric}{suffix}"].append(value)
        means = {name: mean_of_defined(np.array(values)) for name, values in found.items()}
        return {name: mean if math.isfinite(mean) else None for name, mean in means.items()}

    return score
