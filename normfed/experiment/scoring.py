"""Turns an evaluation into the entries of a round's row of `metrics.jsonl`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from normfed import federated
from normfed.experiment.build import Setup
from normfed.metric import Metric
from normfed.tasks import Task

# With more classes, the scores by class would be most of the file, so only the last round has them.
_MOST_CLASSES = 100


def evaluate(
    setup: Setup,
    population: federated.Population,
    state: federated.State,
    held_out: Mapping[str, Any],
) -> dict[str, float | None]:
    """Scores the global model on each `held_out` split, and the clients on their own data."""
    federation, evaluator = setup.programs.federation, setup.programs.evaluator
    task, class_names = setup.data.task, setup.data.class_names
    by_class = len(class_names) <= _MOST_CLASSES or state.round == setup.settings.rounds
    exact, headline = not setup.settings.rules.score_released_model, task.headline
    variables = federation.variables(state, population, exact=exact)
    row: dict[str, Any] = {}
    other_models = _other_models(setup, population, state, variables)
    for split, examples in held_out.items():
        scores = evaluator.metrics(variables, examples)
        named = by_name(task, scores, class_names, by_class and split == "test")
        row |= {f"{split}/{name}": value for name, value in named.items()}
        if federation.model.layers.momentum:
            with_batch = evaluator.metrics(variables, examples, batch_statistics=True)
            row[f"{split}/{headline.name}_batch_statistics"] = with_batch[headline.name]
        for name, other in other_models.items():
            other_scores = evaluator.metrics(other, examples)
            row[f"{split}/{headline.name}_{name}"] = other_scores[headline.name]
    clients = evaluator.client_metrics(
        variables, state, held_out["test"], setup.data.test_sets, setup.settings.seed
    )
    row |= _over_clients(headline, [client[headline.name] for client in clients])
    # JSON has no NaN, and finite weights can still overflow the loss.
    return {name: float(value) if math.isfinite(value) else None for name, value in row.items()}


def by_name(
    task: Task, scores: Mapping[str, Any], class_names: Sequence[str], by_class: bool
) -> dict[str, Any]:
    """One number for each name. A metric by class has the names `METRIC/CLASS`."""
    named = {"loss": scores["loss"]}
    for metric in task.metrics:
        if not metric.by_class:
            named[metric.name] = scores[metric.name]
        elif by_class:
            # A model may have more outputs than the data has classes.
            for name, value in zip(class_names, scores[metric.name], strict=False):
                named[f"{metric.name}/{name}"] = value
    return named


def _other_models(
    setup: Setup, population: federated.Population, state: federated.State, variables: Any
) -> dict[str, Any]:
    """The further forms of the global model that are scored, by the suffix of their metric."""
    federation, models = setup.programs.federation, {}
    if setup.settings.server.average_decay:
        exact = not setup.settings.rules.score_released_model
        models["averaged"] = federation.averaged_variables(state, population, exact=exact)
    if (
        setup.settings.diagnostics.every
        and federation.model.layers.momentum
        and setup.programs.traits.has_global_model
        and not federation.algorithm.policy.trains_with_global(state.round)
    ):
        models["true_statistics"] = federation.with_true_statistics(variables, state, population)
    return models


def _over_clients(metric: Metric, scores: Sequence[float]) -> dict[str, float]:
    """A client whose score is not defined, such as an F1 without any label, is left out."""
    defined = np.array([score for score in scores if not math.isnan(score)])
    if not len(defined):
        return {}
    worst_first = metric.sign * np.sort(metric.sign * defined)
    return {
        f"clients/{metric.name}_mean": worst_first.mean(),
        f"clients/{metric.name}_worst_tenth": worst_first[: math.ceil(len(defined) / 10)].mean(),
        f"clients/{metric.name}_std": worst_first.std(),
    }
