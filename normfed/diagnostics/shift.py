"""How far one layer's per-channel statistics lie apart.

Distances are root mean squares over the channels, in units of the reference's own deviation, so
layers and norms of different scale can be compared. Given NumPy arrays, these functions compute in
NumPy.
"""

from jaxtyping import Array, Float

from normfed.ops import Moments


def covariate_shift(
    clients: Moments, weights: Float[Array, " clients"]
) -> tuple[Float[Array, " clients"], Float[Array, " clients"]]:
    """Each client's distance from the cohort's weighted mean: in means, and in deviations.

    Args:
      clients: the moments of one layer's output, with the clients on the first axis.
      weights: each client's weight; they sum to one.
    """
    means, variances = (x.reshape(len(weights), -1) for x in (clients.mean, clients.var))
    deviations = variances**0.5
    mean, deviation, var = (
        (weights[:, None] * x).sum(0, keepdims=True) for x in (means, deviations, variances)
    )
    return _distance(means - mean, var), _distance(deviations - deviation, var)


def statistics_gap(aggregated: Moments, true: Moments) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The distance of a batch norm's statistics from the true ones: in means, and in deviations."""
    return (
        _distance((aggregated.mean - true.mean).ravel(), true.var),
        _distance((aggregated.var**0.5 - true.var**0.5).ravel(), true.var),
    )


def _distance(difference: Array, var: Array) -> Array:
    unit = var.mean()
    return ((difference**2).mean(-1) / (unit + (unit == 0))) ** 0.5
