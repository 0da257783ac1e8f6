"""Standardization of a model's input features."""

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Inexact, Num

from normfed.ops.arguments import (
    Axes,
    as_axes,
    as_mask,
    check_not_negative,
    output_dtype,
    widen,
)
from normfed.ops.reduction import Reduction
from normfed.ops.statistics import Moments, check_moments, per_channel_moments, variance


def standardize(
    x: Num[ArrayLike, "*shape"],
    statistics: Moments,
    *,
    mask: Bool[ArrayLike, "*#shape"] | None = None,
    channel_axis: Axes | None = None,
    ddof: int = 0,
) -> Inexact[Array, "*shape"]:
    """Gives each input feature zero mean and unit variance: `(x - mean) / sqrt(var)`.

    There is no epsilon, so the result does not depend on a feature's unit. A feature that was
    constant is only centered. If the data is spread over clients, pool their moments:

    >>> from normfed import ops
    >>> clients = jnp.array([[[0.0], [0.0]], [[4.0], [4.0]]])  # client, example, feature
    >>> fitted = ops.pool_moments(ops.moments(clients, axes=1))
    >>> print(standardize(clients[0], fitted).ravel())
    [-1. -1.]

    Args:
      x: the features.
      statistics: their moments, from `moments` or `pool_moments`.
      mask: true for the valid values, and broadcast against `x`. The other values become 0.
      channel_axis: the axis or axes of `x` that the moments vary along. By default the last
        ones, so that moments per channel and per pixel both fit.
      ddof: the variance divides by `count - ddof`.
    """
    check_not_negative(ddof=ddof)
    check_moments("statistics", statistics)
    x = jnp.asarray(x)
    if channel_axis is None:
        channel_axis = tuple(range(-min(jnp.asarray(statistics.mean).ndim, x.ndim), 0))
    channel_axes = as_axes("channel_axis", channel_axis, x.shape)
    fitted = per_channel_moments("statistics", statistics, channel_axes, x.shape)
    var = variance(fitted, ddof)
    centered = Reduction((), as_mask(mask, x.shape)).valid(widen(x) - fitted.mean)
    return (centered * lax.rsqrt(jnp.where(var == 0, 1, var))).astype(output_dtype(x))
