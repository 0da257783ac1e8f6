"""How far one layer's per-channel statistics lie apart.

Distances are root mean squares over the channels, in units of the reference's own deviation, so
layers and norms of different scale can be compared.
"""

import jax
import jax.numpy as jnp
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
    deviations = jnp.sqrt(clients.var)
    mean, deviation, var = (
        jnp.tensordot(weights, value, 1, precision="highest")
        for value in (clients.mean, deviations, clients.var)
    )
    distance = jax.vmap(_distance, (0, None, None))
    return distance(clients.mean, mean, var), distance(deviations, deviation, var)


def statistics_gap(aggregated: Moments, true: Moments) -> tuple[Float[Array, ""], Float[Array, ""]]:
    """The distance of a batch norm's statistics from the true ones: in means, and in deviations."""
    return (
        _distance(aggregated.mean, true.mean, true.var),
        _distance(jnp.sqrt(aggregated.var), jnp.sqrt(true.var), true.var),
    )


def _distance(value: Array, reference: Array, var: Array) -> Array:
    unit = var.mean()
    return jnp.sqrt(jnp.square(value - reference).mean() / jnp.where(unit > 0, unit, 1))
