from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from normfed.config import methods
from normfed.metric import Metric
from normfed.tasks import base
from normfed.tasks.base import Scores, Strata, Tallies, Task, Totals

_UNIT = "the data's units"
_METRICS = (
    Metric("rmse", "RMSE", higher_is_better=False, unit=_UNIT),
    Metric("mae", "MAE", higher_is_better=False, unit=_UNIT),
    Metric("r2", "R2", unit=""),
)
# The targets may have different units, which the metrics above would mix.
_BY_TARGET = Metric("rmse_by_target", "RMSE by target", False, _UNIT, by_class=True)
_RANGES = 10


def regression() -> Task:
    """One or more numbers for each example, with the squared error as the loss.

    Once fitted, the model predicts `(y - mean) / deviation`, with the mean and the standard
    deviation of the training targets. The loss is on that scale, and the errors are on that of `y`.
    """
    return _standardized(np.zeros(1), np.ones(1))


def _fit(y: np.ndarray) -> Task:
    columns = y.reshape(len(y), -1).astype(np.float64)
    deviation = columns.std(0)
    return _standardized(columns.mean(0), np.where(deviation > 0, deviation, 1))


def _standardized(mean: np.ndarray, deviation: np.ndarray) -> Task:
    several = len(mean) > 1

    def standardize(y: jax.Array) -> jax.Array:
        return (y.reshape(len(y), -1) - mean[None]) / deviation[None]

    def errors(output: jax.Array, y: jax.Array) -> jax.Array:
        targets = standardize(y)
        return output.reshape(targets.shape) - targets

    def loss(
        output: Float[Array, "batch *targets"], y: Float[Array, "batch ..."]
    ) -> Float[Array, " batch"]:
        return jnp.square(errors(output, y)).mean(-1)

    # These stay on the standard scale, where squares neither overflow nor cancel in float32.
    def tally(output: Float[Array, "batch *targets"], y: Float[Array, "batch ..."]) -> Tallies:
        error, targets = errors(output, y), standardize(y)
        return {
            "squared_error": jnp.square(error),
            "absolute_error": jnp.abs(error),
            "target": targets,
            "squared_target": jnp.square(targets),
            "examples": jnp.ones(len(y)),
        }

    def score(totals: Totals) -> Scores:
        means = {name: base.ratio(total, totals["examples"]) for name, total in totals.items()}
        variance = means["squared_target"] - np.square(means["target"])
        # Of a constant target only rounding errors remain, and its R2 is not defined.
        variance = np.where(variance > 1e-5 * means["squared_target"], variance, 0)
        squared_error = means["squared_error"] * np.square(deviation)
        return {
            "rmse": np.sqrt(np.mean(squared_error)),
            "mae": np.mean(means["absolute_error"] * deviation),
            "r2": base.mean_of_defined(1 - base.ratio(means["squared_error"], variance)),
        } | ({_BY_TARGET.name: np.sqrt(squared_error)} if several else {})

    def predict(output: np.ndarray) -> np.ndarray:
        return mean + deviation * np.reshape(output, (len(output), -1))

    metrics = (*_METRICS, _BY_TARGET) if several else _METRICS
    summary = np.stack([mean - deviation, mean + deviation])  # They have these same moments.
    return Task(
        "numbers",
        loss,
        tally,
        score,
        metrics,
        strata=_by_decile,
        fit=_fit,
        predict=predict,
        summary=summary,
    )


def _by_decile(y: np.ndarray, names: Sequence[str]) -> Strata:
    """Ranges of the first target that hold about a tenth of the examples each."""

    def first(labels: np.ndarray) -> np.ndarray:
        return labels.reshape(len(labels), -1)[:, 0]

    starts = np.unique(np.quantile(first(y), np.arange(_RANGES) / _RANGES, method="higher"))
    return Strata(
        lambda labels: np.searchsorted(starts[1:], first(labels), side="right"),
        tuple(f"{start:.3g}" for start in starts),
        f"{names[0]}, from" if names else "target, from",
    )


methods.register("task.kind", "regression", regression)
