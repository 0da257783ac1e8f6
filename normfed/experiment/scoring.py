"""Turns an evaluation into the entries of a round's row of `metrics.jsonl`."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from normfed import federated
from normfed.experiment.build import Setup
from normfed.metric import Metric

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
    by_class = len(class_names) <= _MOST_CLASSES or state.round == setup.config.rounds
    variables, headline, row = federation.variables(state, population), task.headline, {}
    for split, examples in held_out.items():
        scores = evaluator.metrics(variables, examples)
        row[f"{split}/loss"] = scores["loss"]
        for metric in task.metrics:
            if not metric.by_class:
                row[f"{split}/{metric.name}"] = scores[metric.name]
            elif by_class and split == "test":
                # A model may have more outputs than the data has classes.
                for name, value in zip(class_names, scores[metric.name], strict=False):
                    row[f"{split}/{metric.name}/{name}"] = value
        if federation.model.layers.momentum:
            with_batch = evaluator.metrics(variables, examples, batch_statistics=True)
            row[f"{split}/{headline.name}_batch_statistics"] = with_batch[headline.name]
    clients = evaluator.client_metrics(
        variables, state, held_out["test"], setup.data.test_sets, setup.config.seed
    )
    row |= _over_clients(headline, [client[headline.name] for client in clients])
    # JSON has no NaN, and finite weights can still overflow the loss.
    return {name: float(value) if math.isfinite(value) else None for name, value in row.items()}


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
