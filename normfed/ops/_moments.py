"""Count, mean and variance: of an array, across devices, and of a union of parts."""

import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from normfed.ops._arguments import (
    Axes,
    AxisName,
    IndexGroups,
    Shape,
    as_axes,
    as_mask,
    per_channel,
    widen,
)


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


class Reduction(NamedTuple):
    """Which values share a statistic: those along `axes`, under `mask`, on the named devices."""

    axes: Shape
    mask: jax.Array | None = None
    axis_name: AxisName | None = None
    axis_index_groups: IndexGroups | None = None

    def valid(self, x: jax.Array) -> jax.Array:
        """Zeroes the masked values by selection, since a product would let a NaN through."""
        return x if self.mask is None else jnp.where(self.mask, x, 0)

    def across_devices(self, values: Any) -> Any:
        if self.axis_name is None:
            return values
        return lax.psum(values, self.axis_name, axis_index_groups=self.axis_index_groups)

    def local_sum(self, x: jax.Array) -> jax.Array:
        return jnp.sum(x, self.axes, keepdims=True)

    def size(self, shape: Shape) -> int:
        """How many values share a statistic, masked ones included."""
        return math.prod(shape[axis] for axis in self.axes) * self.across_devices(1)

    def count(self, x: jax.Array) -> jax.Array:  # type: ignore[override]
        """How many valid values share each statistic."""
        dtype = jnp.finfo(x.dtype).dtype
        if self.mask is None:
            return jnp.full((1,) * x.ndim, float(self.size(x.shape)), dtype)
        # Counting the mask before it is broadcast saves a pass over the data.
        repeats = math.prod(x.shape[axis] for axis in self.axes if self.mask.shape[axis] == 1)
        return self.across_devices(self.local_sum(self.mask).astype(dtype) * float(repeats))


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
    over = Reduction(as_axes("axes", axes, x.shape), as_mask(mask, x.shape), axis_name)
    return drop_axes(center(x, over)[1], over.axes)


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
    count = jnp.broadcast_to(count, mean.shape)
    over = Reduction(axes, mask=count > 0)
    total = over.local_sum(count)
    share = count / jnp.where(total > 0, total, 1)

    # As in `center`: a second pass takes the rounding error out of the mean.
    rough = lax.stop_gradient(over.local_sum(share * over.valid(mean)))
    shifted = over.valid(mean - rough)
    error = over.local_sum(share * shifted)
    pooled_var = over.local_sum(share * (over.valid(var) + square(shifted - error)))
    return drop_axes(Moments(total, rough + error, pooled_var), axes)


def center(x: jax.Array, over: Reduction) -> tuple[jax.Array, Moments]:
    """`x` less its mean, zero where masked, and its moments with the reduced axes kept.

    This is the corrected two-pass algorithm. The first pass finds a rough mean. The second takes
    the moments of what is left, which lies around zero, so nothing cancels however large the
    offset, and its mean is the first pass's rounding error. The result does not depend on the
    rough mean, so no derivative of any order needs to pass through it.
    """
    count = over.count(x)
    divisor = jnp.maximum(count, 1)
    rough = over.across_devices(over.local_sum(over.valid(lax.stop_gradient(x)))) / divisor
    shifted = over.valid(x - rough)
    first, second = over.across_devices((over.local_sum(shifted), over.local_sum(square(shifted))))
    error = first / divisor
    var = second / divisor - square(error)
    var = jnp.where(var < 0, 0, var)  # not `maximum`, which halves the derivative at 0
    return over.valid(shifted - error), Moments(count, rough + error, var)


def about_zero(x: jax.Array, over: Reduction) -> tuple[jax.Array, Moments]:
    """Like `center` with the mean taken as zero, so that `var` is the mean square."""
    count = over.count(x)
    x = over.valid(x)
    mean_square = over.across_devices(over.local_sum(square(x))) / jnp.maximum(count, 1)
    return x, Moments(count, jnp.zeros_like(mean_square), mean_square)


def variance(statistics: Moments, ddof: int) -> jax.Array:
    """The variance with divisor `count - ddof`; the biased one where that is not positive."""
    count, _, var = statistics
    if ddof == 0:
        return var
    return var * (1 + ddof / jnp.where(count > ddof, count - ddof, jnp.inf))


def per_channel_moments(name: str, given: Moments, channel_axes: Shape, shape: Shape) -> Moments:
    """Checks moments that a caller gave, and shapes them to broadcast against the input."""
    if not isinstance(given, tuple) or len(given) != len(Moments._fields):
        raise TypeError(f"{name} is a {type(given).__name__}: pass Moments(count, mean, var).")
    return Moments(
        *(
            per_channel(f"{name}.{field}", value, channel_axes, shape)
            for field, value in zip(Moments._fields, given, strict=True)
        )
    )


def drop_axes(kept: Moments, axes: Shape) -> Moments:
    """Drops the reduced axes, and gives the count the shape of the other two."""
    return Moments(*(jnp.broadcast_to(field, kept.mean.shape).squeeze(axes) for field in kept))


def square(x: jax.Array) -> jax.Array:
    """The squared magnitude, which is real for a complex `x` too."""
    if jnp.iscomplexobj(x):
        return jnp.square(x.real) + jnp.square(x.imag)
    return jnp.square(x)
