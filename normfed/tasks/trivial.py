"""The score that needs no learning, beside which any other must be read."""

import numpy as np

from normfed.tasks.base import Task


def trivial_score(task: Task, y: np.ndarray) -> dict[str, float]:
    """The headline metric of the best constant prediction for the labels `y`, under its name.

    The result is empty for a plug-in's metric, whose best constant is not known.
    """
    name = task.headline.name
    match task.labels, name:
        case "classes" | "tokens", "accuracy":
            # Token 0 is padding, which is never scored.
            scored = y[y != 0] if task.labels == "tokens" else y.ravel()
            counts = np.unique(scored, return_counts=True)[1]
            values = np.sort(counts)[-1:] / counts.sum()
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
