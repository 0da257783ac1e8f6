"""The score that needs no learning, beside which any other must be read."""

import numpy as np

from normfed.tasks.base import Task
from normfed.tasks.probabilities import metrics_of


def trivial_score(task: Task, y: np.ndarray, classes: int = 2) -> dict[str, float]:
    """The headline metric of the best constant prediction for the labels `y`, under its name.

    The result is empty for a plug-in's metric, whose best constant is not known. So it is for the
    calibration error, in which no model can beat the constant's zero.
    """
    name = task.headline.name
    match task.labels, name:
        case "classes" | "tokens", "accuracy":
            # Token 0 is padding, which is never scored.
            scored = y[y != 0] if task.labels == "tokens" else y.ravel()
            counts = np.unique(scored, return_counts=True)[1]
            values = np.sort(counts)[-1:] / counts.sum()
        case "classes", "macro_f1":
            # Only the class that is always predicted has an F1 above zero.
            shares = np.unique(y, return_counts=True)[1] / len(y)
            values = np.sort(2 * shares / (1 + shares))[-1:] / len(shares)
        case _, "auroc" if task.headline in metrics_of(task):
            values = np.array([0.5])
        case _, "auprc" if task.headline in metrics_of(task):
            # All examples tie, so the precision is the share of the positives.
            shares = (y > 0).mean(0) if task.labels == "flags" else np.bincount(y) / len(y)
            is_binary = task.labels == "classes" and classes == 2
            values = shares[[task.positive]] if is_binary else shares[(shares > 0) & (shares < 1)]
        case "flags", "macro_f1":
            # Always predicting a label gives it a recall of 1, and its frequency as the precision.
            frequency = (y > 0).mean(0)
            values = (2 * frequency / (1 + frequency))[frequency > 0]
        case "numbers", "rmse":
            variances = y.reshape(len(y), -1).var(0, dtype=np.float64)
            values = np.sqrt(variances.mean(keepdims=True))
        case _:
            return {}
    return {name: float(values.mean())} if len(values) and np.isfinite(values).all() else {}
