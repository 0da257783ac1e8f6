"""Count, mean and variance: of an array, across devices, and of a union of parts."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Inexact, Num

from normfed.ops import rows
from normfed.ops.arguments import (
    Axes,
    AxisName,
    Shape,
    as_axes,
    as_axis_name,
    as_mask,
    per_channel,
    widen,
)
from normfed.ops.reduction import Reduction, Spread, about_pivot, as_pivot, local_spread, square

_Pair = tuple[jax.Array, jax.Array]


class Moments(NamedTuple):
    """The statistics of a set of values. An empty set has all three at zero.

    Attributes:
      count: how many values there are, as a float.
      mean: their mean.
      var: their biased variance, `mean((x - mean)^2)`.
    """

    count: Float[Array, "*#channels"]  # type: ignore[assignment]  # hides tuple.count
    mean: Inexact[Array, "*channels"]
    var: Float[Array, "*channels"]


class Centered(NamedTuple):
    """An input minus its mean, in two parts: `x - mean == shifted - offset`.

    The caller folds `offset` into its bias instead of subtracting it from every value, which saves
    the backward pass an array of the input's size.

    Attributes:
      shifted: `x` minus the pivot (see `reduction.py`), and zero where `x` is masked.
      offset: the mean minus the pivot, which is small.
      moments: the moments of `x`, in which the reduced axes have size 1.
    """

    shifted: jax.Array
    offset: jax.Array
    moments: Moments


def moments(
    x: Num[ArrayLike, "*shape"],
    axes: Axes,
    *,
    mask: Bool[ArrayLike, "*#shape"] | None = None,
    axis_name: AxisName | None = None,
) -> Moments:
    """Returns the count, mean and biased variance of `x` along `axes`, which are dropped.

    >>> m = moments([1.0, 3.0, float("nan")], 0, mask=[True, True, False])
    >>> print(m.count, m.mean, m.var)
    2.0 2.0 1.0

    Args:
      x: the values.
      axes: the axis or axes to reduce.
      mask: true for the valid values, and broadcast against `x`. The others have no effect.
      axis_name: the mapped axis, or a tuple of them, to reduce too. Each device is weighted by
        its number of valid values.

    Returns:
      Three arrays of one shape, in at least float32.
    """
    x = widen(x)
    axes = as_axes("axes", axes, x.shape)
    over = Reduction(axes, as_mask(mask, x.shape), as_axis_name(axis_name))
    return drop_axes(center(x, over).moments, over.axes)


def pool_moments(stacked: Moments, axis: int = 0) -> Moments:
    """Returns the moments of the union of several parts, from the moments of each.

    With `p_k = count_k / sum(count)`:

        mean = sum(p_k * mean_k)
        var = sum(p_k * (var_k + (mean_k - mean)^2))

    >>> m = pool_moments(Moments(count=[1, 3], mean=[0.0, 4.0], var=[1.0, 1.0]))
    >>> print(m.count, m.mean, m.var)
    4.0 3.0 4.0

    Args:
      stacked: the parts' moments, stacked along `axis`. `count` may also be a vector with one
        weight per part. A part whose count is zero adds nothing, whatever else it holds.
      axis: the axis of the parts, which is dropped.
    """
    check_moments("stacked", stacked)
    count, mean, var = (widen(field) for field in stacked)
    axes = as_axes("axis", axis, mean.shape)
    given = f"count {count.shape}, mean {mean.shape} and var {var.shape}"
    if count.shape == (mean.shape[axes[0]],):
        count = jnp.expand_dims(count, [a for a in range(mean.ndim) if a not in axes])
    fits = count.ndim in (0, mean.ndim) and all(
        size in (1, full) for size, full in zip(count.shape, mean.shape, strict=False)
    )
    if var.shape != mean.shape or not fits:
        raise ValueError(
            f"stacked has shapes {given}. Give all three one shape, or give count one value for "
            f"each part along axis={axis}."
        )
    return _pool_along(axes, count, mean, var)


# The arithmetic is jitted here and elsewhere so that an eager call, such as a model's `init`,
# compiles one program and not one for each operation.
@functools.partial(jax.jit, static_argnums=0)
def _pool_along(axes: Shape, count: jax.Array, mean: jax.Array, var: jax.Array) -> Moments:
    count = jnp.broadcast_to(count, mean.shape)
    over = Reduction(axes, mask=count > 0)
    mean, var = over.valid(mean), over.valid(var)
    pivot = lax.stop_gradient(mean)
    total, pooled = _pool(
        count,
        Spread(pivot, mean - pivot, var),
        lambda tree: jax.tree.map(lambda leaf: leaf.sum(axes, keepdims=True), tree),
    )
    return drop_axes(Moments(total, pooled.pivot + pooled.offset, pooled.var), axes)


@jax.jit
def center(x: jax.Array, over: Reduction) -> Centered:
    """Takes the moments of `x`, on each device first and then pooled, and subtracts the mean."""
    count, spread = over.local_count(x), local_spread(x, over)
    if over.axis_name is not None:
        count, spread = _pool(count, spread, over.across_devices)
    pivot, offset, var = spread
    shifted = over.valid(x - rows.repeat(pivot, x.shape))
    return Centered(shifted, offset, Moments(count, pivot + offset, var))


@jax.jit
def about_zero(x: jax.Array, over: Reduction) -> Centered:
    """Works like `center` but takes the mean to be zero, so that `var` is the mean square."""
    x = over.valid(x)
    count, mean_square = over.local_count(x), over.local_mean(square(x))
    if over.axis_name is not None:
        count, total = over.across_devices((count, count * mean_square))
        mean_square = total / jnp.maximum(count, 1)
    zero = jnp.zeros_like(mean_square)
    return Centered(x, zero, Moments(count, zero, mean_square))


def _pool(
    count: jax.Array, parts: Spread, add: Callable[[_Pair], _Pair]
) -> tuple[jax.Array, Spread]:
    """Returns the total count and the spread of the union of several parts.

    `add` sums a tree of values over the parts, which lie along an axis or on several devices. It
    is called only twice, because across devices each call is a collective operation.
    """
    total, weighted = add((count, count * parts.pivot))
    divisor = jnp.where(total > 0, total, 1)
    pivot = as_pivot(weighted / divisor)
    distance = jnp.where(count > 0, parts.pivot - pivot, 0) + parts.offset
    share = count / divisor
    offset, mean_square = add((share * distance, share * (parts.var + square(distance))))
    return total, about_pivot(pivot, offset, mean_square)


def variance(statistics: Moments, ddof: int) -> jax.Array:
    """Returns the variance with divisor `count - ddof`, or the biased one if `count <= ddof`."""
    count, _, var = statistics
    if ddof == 0:
        return var
    return var * (1 + ddof / jnp.where(count > ddof, count - ddof, jnp.inf))


def check_moments(name: str, given: object) -> None:
    if not isinstance(given, Moments):
        raise TypeError(f"{name} is a {type(given).__name__}: pass Moments(count, mean, var).")


def per_channel_moments(name: str, given: Moments, channel_axes: Shape, shape: Shape) -> Moments:
    """Checks moments that a caller gave, and shapes them to broadcast against the input."""
    check_moments(name, given)
    return Moments(
        *(
            per_channel(f"{name}.{field}", value, channel_axes, shape)
            for field, value in zip(Moments._fields, given, strict=True)
        )
    )


@functools.partial(jax.jit, static_argnums=1)
def drop_axes(kept: Moments, axes: Shape) -> Moments:
    """Drops the reduced axes, and gives the count the shape of the other two."""
    return Moments(*(jnp.broadcast_to(field, kept.mean.shape).squeeze(axes) for field in kept))
