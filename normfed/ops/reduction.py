"""The passes over the data: masked means, and a variance that survives any offset."""

import dataclasses
import functools
import math
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from normfed.ops.arguments import AxisName, Shape

# `mean(x^2) - mean(x)^2` magnifies rounding errors by `1 + mean^2 / var`. Up to this ratio, a
# mean three standard deviations from zero, it is trusted: that costs one decimal digit at most.
_ONE_PASS_LIMIT = 9.0


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Reduction:
    """Which values share a statistic: those along `axes`, under `mask`, on the named devices."""

    axes: Shape = dataclasses.field(metadata={"static": True})
    mask: jax.Array | None = None
    axis_name: AxisName | None = dataclasses.field(default=None, metadata={"static": True})
    groups: tuple[Shape, ...] | None = dataclasses.field(default=None, metadata={"static": True})

    def valid(self, x: jax.Array) -> jax.Array:
        """Zeroes the masked values by selection, since a product would let a NaN through."""
        return x if self.mask is None else jnp.where(self.mask, x, 0)

    def across_devices(self, values: Any) -> Any:
        """Sums a tree of values over the named devices, if any."""
        if self.axis_name is None:
            return values
        return lax.psum(values, self.axis_name, axis_index_groups=self.groups)

    def size(self, shape: Shape) -> int:
        """How many values share a statistic on all devices, masked ones included."""
        return math.prod(shape[axis] for axis in self.axes) * self.across_devices(1)

    def local_count(self, x: jax.Array) -> jax.Array:
        """How many valid values share each statistic on this device."""
        mask = jnp.ones((1,) * x.ndim, bool) if self.mask is None else self.mask
        # Counting the mask before it is broadcast saves a pass over the data.
        repeats = math.prod(x.shape[axis] for axis in self.axes if mask.shape[axis] == 1)
        dtype = jnp.finfo(x.dtype).dtype
        return mask.sum(self.axes, keepdims=True).astype(dtype) * jnp.asarray(repeats, dtype)

    def local_mean(self, x: jax.Array) -> jax.Array:
        """The mean of the valid values on this device, or 0 if there are none."""
        count = jnp.maximum(self.local_count(x), 1)
        # XLA's CPU back end is slow when reduced and kept axes alternate, as in group norm. So
        # the spatial axes go first, and dividing in between keeps it from merging the two sums.
        last_kept = max(set(range(x.ndim)) - set(self.axes), default=0)
        first = tuple(axis for axis in self.axes if 0 < axis < last_kept) or self.axes
        if self.mask is not None and any(self.mask.shape[axis] > 1 for axis in first):
            partial = self.valid(x).sum(first, keepdims=True)
        else:  # a mask of whole examples can wait until they are summed
            partial = self.valid(x.sum(first, keepdims=True))
        return (partial / count).sum(self.axes, keepdims=True)


class Spread(NamedTuple):
    """A mean in two parts, `pivot + offset`, and the variance. The reduced axes are kept.

    One float32 near 10,000 is only good to 0.001, so the mean is not rounded to one: `x - pivot`
    is exact there, and `offset` is what remains. The pivot is a constant to differentiation.
    """

    pivot: jax.Array
    offset: jax.Array
    var: jax.Array


def local_spread(x: jax.Array, over: Reduction) -> Spread:
    """The mean and variance of the valid values on this device."""
    pivot, offset, var = _spread(over.axes, x, over.mask)
    return Spread(lax.stop_gradient(pivot), offset, var)


def as_pivot(rough_mean: jax.Array) -> jax.Array:
    """Fixes a rough mean as one number, which is a constant to differentiation."""
    # The selection keeps the compiler from fusing the mean's division into some of the
    # subtractions that follow, which would round the pivot differently in each.
    return lax.stop_gradient(jnp.where(jnp.isnan(rough_mean), 0, rough_mean))


def about_pivot(pivot: jax.Array, offset: jax.Array, mean_square: jax.Array) -> Spread:
    """The spread of `x`, from the mean and the mean square of `x - pivot`.

    That difference lies around zero, so little cancels here however large `x` is.
    """
    var = mean_square - square(offset)
    # A variance within its own rounding error means equal values. They get their exact moments,
    # or a tiny epsilon would magnify the error. Subtracting a constant keeps the derivatives.
    equal = var <= 32 * jnp.finfo(var.dtype).eps * square(offset)
    return Spread(
        jnp.where(equal, pivot + lax.stop_gradient(offset), pivot),
        jnp.where(equal, offset - lax.stop_gradient(offset), offset),
        jnp.where(equal, var - lax.stop_gradient(var), var),
    )


def square(x: jax.Array) -> jax.Array:
    """The squared magnitude, which is real for a complex `x` too."""
    if jnp.iscomplexobj(x):
        return jnp.square(x.real) + jnp.square(x.imag)
    return jnp.square(x)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
@functools.partial(jax.jit, static_argnums=0)  # traced once, though its derivative calls it too
def _spread(axes: Shape, x: jax.Array, mask: jax.Array | None) -> Spread:
    over = Reduction(axes, mask)
    pivot = as_pivot(over.local_mean(x))

    def two_pass() -> Spread:
        shifted = x - pivot
        return about_pivot(pivot, over.local_mean(shifted), over.local_mean(square(shifted)))

    def one_pass_if_safe() -> Spread:
        quick = Spread(pivot, jnp.zeros_like(pivot), over.local_mean(square(x)) - square(pivot))
        safe = jnp.isfinite(quick.var) & (square(pivot) <= _ONE_PASS_LIMIT * quick.var)

        # Each statistic makes its own choice, so that no example changes another's rounding.
        def mend() -> Spread:
            return jax.tree.map(functools.partial(jnp.where, safe), quick, two_pass())

        return lax.cond(safe.all(), lambda: quick, mend)

    # On a CPU the second pass writes `shifted` to memory, and a branch is nearly free. An
    # accelerator can fuse the subtraction into the sums, and would have to wait for a branch.
    return lax.platform_dependent(cpu=one_pass_if_safe, default=two_pass)


@_spread.defjvp
def _spread_jvp(axes: Shape, primals: Any, tangents: Any) -> tuple[Spread, Spread]:
    """`d mean = mean(dx)` and `d var = 2 mean((x - mean) dx)`, whichever branch ran."""
    (x, mask), (dx, _) = primals, tangents
    over = Reduction(axes, mask)
    spread = local_spread(x, over)
    centered = over.valid(x - spread.pivot - spread.offset)
    d_var = 2 * over.local_mean((centered.conj() * dx).real)
    return spread, Spread(jnp.zeros_like(spread.pivot), over.local_mean(dx), d_var)
