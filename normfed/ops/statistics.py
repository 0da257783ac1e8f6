"""Count, mean and variance: of an array, across devices, and of a union of parts."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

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


class Moments(NamedTuple):
    """The statistics of a set of values. An empty set has all three at zero.

    Attributes:
      count: how many values there are, as a float.
      mean: their mean.
      var: their biased variance, `mean((x - mean)^2)`.
    """

    count: jax.Array  # type: ignore[assignment]  # hides tuple.count
    mean: jax.Array
    var: jax.Array


class Centered(NamedTuple):
    """`x - mean` as `shifted - offset`, and the moments with the reduced axes kept.

    `shifted` is zero where masked. The small `offset` is left for the caller to add to its bias,
    which spares the backward pass an array of the input's size.
    """

    shifted: jax.Array
    offset: jax.Array
    moments: Moments


def moments(
    x: ArrayLike,
    axes: Axes,
    *,
    mask: ArrayLike | None = None,
    axis_name: AxisName | None = None,
) -> Moments:
    """The count, mean and biased variance of `x` along `axes`, which are dropped.

    >>> m = moments([1.0, 3.0, float("nan")], 0, mask=[True, True, False])
    >>> print(m.count, m.mean, m.var)
    2.0 2.0 1.0

    Args:
      x: the values.
      axes: the axis or axes to reduce.
      mask: true where a value counts; broadcasts against `x`. What lies under it has no effect.
      axis_name: the mapped axis, or a tuple of them, to reduce too. Each device weighs as much
        as it has valid values.

    Returns:
      Three arrays of one shape, in at least float32.
    """
    x = widen(x)
    axes = as_axes("axes", axes, x.shape)
    over = Reduction(axes, as_mask(mask, x.shape), as_axis_name(axis_name))
    return drop_axes(center(x, over).moments, over.axes)


def pool_moments(stacked: Moments, axis: int = 0) -> Moments:
    """The moments of the union of several parts, from the moments of each.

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
    return Centered(over.valid(x - pivot), offset, Moments(count, pivot + offset, var))


@jax.jit
def about_zero(x: jax.Array, over: Reduction) -> Centered:
    """Like `center` with the mean taken as zero, so that `var` is the mean square."""
    x = over.valid(x)
    count, mean_square = over.local_count(x), over.local_mean(square(x))
    if over.axis_name is not None:
        count, total = over.across_devices((count, count * mean_square))
        mean_square = total / jnp.maximum(count, 1)
    zero = jnp.zeros_like(mean_square)
    return Centered(x, zero, Moments(count, zero, mean_square))


def _pool(count: jax.Array, parts: Spread, add: Callable[[Any], Any]) -> tuple[jax.Array, Spread]:
    """Pools parts, given the way to `add` a tree of values over them: two sums in all."""
    total, weighted = add((count, count * parts.pivot))
    divisor = jnp.where(total > 0, total, 1)
    pivot = as_pivot(weighted / divisor)
    distance = jnp.where(count > 0, parts.pivot - pivot, 0) + parts.offset
    share = count / divisor
    offset, mean_square = add((share * distance, share * (parts.var + square(distance))))
    return total, about_pivot(pivot, offset, mean_square)


def variance(statistics: Moments, ddof: int) -> jax.Array:
    """The variance with divisor `count - ddof`; the biased one where that is not positive."""
    count, _, var = statistics
    if ddof == 0:
        return var
    return var * (1 + ddof / jnp.where(count > ddof, count - ddof, jnp.inf))


def check_moments(name: str, given: Any) -> None:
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
