"""Masked means, and a variance that stays accurate however large the mean is.

The usual formula `mean(x^2) - mean(x)^2` subtracts two nearly equal numbers if the mean is large.
So a first pass over the data takes a rough mean, called the pivot, and a second pass takes the
moments of `x - pivot`, which lies around zero. For a large array on CPU, the second pass is skipped
where the usual formula is accurate enough.
"""

import dataclasses
import functools
import math
from typing import NamedTuple, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from normfed.ops import rows
from normfed.ops.arguments import AxisName, Shape

# The usual formula magnifies rounding errors by `1 + mean^2 / var`. It is used while
# `mean^2 / var` is at most this limit, that is, while the mean lies within three standard
# deviations of zero. It then loses at most one decimal digit.
_ONE_PASS_LIMIT = 9.0

_Sums = TypeVar("_Sums")


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reduction:
    """Says which values share a statistic.

    Attributes:
      axes: the axes of the array that are reduced.
      mask: true for the valid values, or None if all are valid.
      axis_name: the mapped axis that is reduced too, if any.
      device_groups: the sets of devices along that axis that are reduced separately, if any.
    """

    axes: Shape = dataclasses.field(metadata={"static": True})
    mask: jax.Array | None = None
    axis_name: AxisName | None = dataclasses.field(default=None, metadata={"static": True})
    device_groups: tuple[Shape, ...] | None = dataclasses.field(
        default=None, metadata={"static": True}
    )

    def valid(self, x: jax.Array) -> jax.Array:
        """Sets the masked values to zero. Multiplying by the mask would let a NaN through."""
        return x if self.mask is None else jnp.where(self.mask, x, 0)

    def across_devices(self, values: _Sums) -> _Sums:
        """Sums a tree of values over the named devices, if any."""
        if self.axis_name is None:
            return values
        return lax.psum(values, self.axis_name, axis_index_groups=self.device_groups)

    def size(self, shape: Shape) -> int:
        """Returns how many values share a statistic on all devices, masked ones included."""
        return math.prod(shape[axis] for axis in self.axes) * self.across_devices(1)

    def local_count(self, x: jax.Array) -> jax.Array:
        """Returns how many valid values share each statistic on this device."""
        mask = jnp.ones((1,) * x.ndim, bool) if self.mask is None else self.mask
        # Counting the mask before it is broadcast saves a pass over the data.
        repeats = math.prod(x.shape[axis] for axis in self.axes if mask.shape[axis] == 1)
        dtype = jnp.finfo(x.dtype).dtype
        return mask.sum(self.axes, keepdims=True).astype(dtype) * jnp.asarray(repeats, dtype)

    def local_mean(self, x: jax.Array) -> jax.Array:
        """Returns the mean of the valid values on this device, or 0 if there are none."""
        count = jnp.maximum(self.local_count(x), 1)
        if not rows.on_cpu():
            return self.valid(x).sum(self.axes, keepdims=True) / count
        # XLA's CPU back end is slow when reduced and kept axes alternate, as in group norm, or when
        # few values follow the reduced axes. So whole rows are added up first, and the rest
        # afterwards. The division between the two sums keeps XLA from merging them again.
        last_kept = max(set(range(x.ndim)) - set(self.axes), default=0)
        spatial = tuple(axis for axis in self.axes if 0 < axis < last_kept)
        across_rows = tuple(axis for axis in spatial if axis < rows.first_axis(x.shape))
        spatial = across_rows or spatial or self.axes
        if self.mask is not None and any(self.mask.shape[axis] > 1 for axis in spatial):
            partial = self.valid(x).sum(spatial, keepdims=True)
        else:  # The mask is constant along these axes, so it can be applied to the smaller sum.
            partial = self.valid(x.sum(spatial, keepdims=True))
        return (partial / count).sum(self.axes, keepdims=True)


class Spread(NamedTuple):
    """A mean in two parts, `pivot + offset`, and a variance. The reduced axes have size 1.

    A float32 near 10,000 has a precision of only 0.001, so rounding the mean to a single number
    would spoil `x - mean`. In contrast, `x - pivot` is exact for values near the pivot, and the
    small `offset` holds the rest of the mean precisely. No gradient flows through the pivot.
    """

    pivot: jax.Array
    offset: jax.Array
    var: jax.Array


def local_spread(x: jax.Array, over: Reduction) -> Spread:
    """Returns the mean and variance of the valid values on this device."""
    pivot, offset, var = _spread(over.axes, x, over.mask)
    return Spread(lax.stop_gradient(pivot), offset, var)


def as_pivot(rough_mean: jax.Array) -> jax.Array:
    """Returns a rough mean as a pivot, which has the same value in every use and no gradient."""
    # Without the `where`, the compiler would fuse the mean's division into some of the subtractions
    # that follow, and each of those would round the pivot differently.
    return lax.stop_gradient(jnp.where(jnp.isnan(rough_mean), 0, rough_mean))


def about_pivot(pivot: jax.Array, offset: jax.Array, mean_square: jax.Array) -> Spread:
    """Returns the spread of `x`, given the mean (`offset`) and the mean square of `x - pivot`.

    That difference lies around zero, so the usual formula is accurate for it however large `x` is.
    """
    var = mean_square - square(offset)
    # A variance that is smaller than its own rounding error means that all values are equal. The
    # offset and the variance are then set to exactly zero, because dividing by a tiny epsilon would
    # magnify any error. Writing zero as `a - stop_gradient(a)` keeps the derivatives of `a`.
    equal = var <= 32 * jnp.finfo(var.dtype).eps * square(offset)
    return Spread(
        jnp.where(equal, pivot + lax.stop_gradient(offset), pivot),
        jnp.where(equal, offset - lax.stop_gradient(offset), offset),
        jnp.where(equal, var - lax.stop_gradient(var), var),
    )


def square(x: jax.Array) -> jax.Array:
    """Returns the squared magnitude, which is real for a complex `x` too."""
    if jnp.iscomplexobj(x):
        return jnp.square(x.real) + jnp.square(x.imag)
    return jnp.square(x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)  # so that its derivative reuses the trace
def _spread(axes: Shape, x: jax.Array, mask: jax.Array | None) -> Spread:
    over = Reduction(axes, mask)

    def two_pass(pivot: jax.Array) -> Spread:
        shifted = x - pivot
        return about_pivot(pivot, over.local_mean(shifted), over.local_mean(square(shifted)))

    def on_cpu() -> Spread:
        pivot = as_pivot(over.local_mean(x))
        if rows.is_small(x.shape):
            return two_pass(pivot)
        one_pass = Spread(pivot, jnp.zeros_like(pivot), over.local_mean(square(x)) - square(pivot))
        safe = jnp.isfinite(one_pass.var) & (square(pivot) <= _ONE_PASS_LIMIT * one_pass.var)

        # Only the unsafe statistics take the result of the second pass. Otherwise one example with
        # a large mean would change the rounding of the others in its batch.
        def redo_unsafe() -> Spread:
            return jax.tree.map(functools.partial(jnp.where, safe), one_pass, two_pass(pivot))

        return lax.cond(safe.all(), lambda: one_pass, redo_unsafe)

    def always_two_passes() -> Spread:
        # A GPU would launch one kernel to divide the sum, and `as_pivot` another. So the terms are
        # divided instead, and it is the barrier that gives the pivot one value in every use.
        terms = over.valid(x) * (1 / jnp.maximum(over.local_count(x), 1))
        return two_pass(lax.optimization_barrier(terms.sum(axes, keepdims=True)))

    # On a CPU the second pass is costly, because it writes `shifted` to memory, while a branch is
    # nearly free. An accelerator fuses the subtraction into the sums, but stalls at a branch.
    return lax.platform_dependent(cpu=on_cpu, default=always_two_passes)


@_spread.defjvp
def _spread_jvp(
    axes: Shape, primals: tuple[jax.Array, jax.Array | None], tangents: tuple[jax.Array, object]
) -> tuple[Spread, Spread]:
    """Uses `d mean = mean(dx)` and `d var = 2 mean((x - mean) dx)`, whichever branch ran."""
    (x, mask), (dx, _) = primals, tangents
    over = Reduction(axes, mask)
    spread = local_spread(x, over)
    shifted = x - rows.repeat(spread.pivot, x.shape)
    centered = over.valid(shifted - rows.repeat(spread.offset, x.shape))
    d_var = 2 * over.local_mean((centered.conj() * dx).real)
    return spread, Spread(jnp.zeros_like(spread.pivot), over.local_mean(dx), d_var)
