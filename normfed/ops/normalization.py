"""The general normalizing function, which every activation norm and every layer calls."""

import functools
from typing import NamedTuple, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from normfed.ops import rows
from normfed.ops.arguments import (
    AxisName,
    IndexGroups,
    Shape,
    as_axis_name,
    as_mask,
    check_divides,
    check_not_negative,
    output_dtype,
    per_channel,
    widen,
)
from normfed.ops.reduction import Reduction
from normfed.ops.statistics import (
    Moments,
    about_zero,
    center,
    drop_axes,
    per_channel_moments,
    variance,
)


class NormSpec(NamedTuple):
    """The choices that distinguish one norm from another. All axes are sorted and not negative.

    Attributes:
      axes: the axes that a statistic is taken over.
      channel_axes: the axes that scale and bias vary along.
      num_groups: if set, the channels are divided into this many groups, each with its own
        statistics. There must then be one channel axis, and it must be among `axes`.
      subtract_mean: false for RMS norm.
      per_example: whether each example has its own statistics. If so, a statistic over a single
        value is refused. Batch norm must accept one, since a last batch may hold one example.
    """

    axes: Shape
    channel_axes: Shape
    num_groups: int | None = None
    subtract_mean: bool = True
    per_example: bool = True


class Renorm(NamedTuple):
    """The running moments that batch renormalization corrects towards, and its limits."""

    running: Moments
    r_max: ArrayLike
    d_max: ArrayLike


def normalize(
    x: jax.Array,
    scale: ArrayLike | None,
    bias: ArrayLike | None,
    spec: NormSpec,
    *,
    epsilon: float,
    ddof: int = 0,
    mask: ArrayLike | None = None,
    axis_name: AxisName | None = None,
    axis_index_groups: IndexGroups | None = None,
    statistics: Moments | None = None,
    renorm: Renorm | None = None,
    dtype: DTypeLike | None = None,
) -> tuple[jax.Array, Moments]:
    """Returns `scale * (x - mean) / sqrt(var + epsilon) + bias` and the moments it used.

    The moments are `statistics`, one per channel, if given, and those of `x` otherwise. The
    arithmetic is in at least float32, and only the result is rounded to `dtype`.
    """
    check_not_negative(epsilon=epsilon, ddof=ddof)
    shape, dtype = x.shape, output_dtype(x) if dtype is None else dtype
    if scale is not None:
        scale = per_channel("scale", scale, spec.channel_axes, shape)
    if bias is not None:
        bias = per_channel("bias", bias, spec.channel_axes, shape)
    x, mask, axes = widen(x), as_mask(mask, shape), spec.axes

    if spec.num_groups is not None:
        (channel,) = spec.channel_axes
        check_divides("num_groups", spec.num_groups, shape[channel])
        x = _into_groups(x, channel, spec.num_groups)
        mask, scale, bias = (
            None if a is None else _into_groups(a, channel, spec.num_groups)
            for a in (mask, scale, bias)
        )
        axes = tuple(axis + (axis >= channel) for axis in axes)

    device_groups = None if axis_index_groups is None else tuple(map(tuple, axis_index_groups))
    over = Reduction(axes, mask, as_axis_name(axis_name), device_groups)
    if spec.per_example and over.size(x.shape) == 1:
        raise _single_value_error(shape, spec)
    if statistics is not None:
        statistics = per_channel_moments("statistics", statistics, spec.channel_axes, shape)
    if renorm is not None:
        running = per_channel_moments("running", renorm.running, spec.channel_axes, shape)
        renorm = renorm._replace(running=running)

    y, used = _compute(x, scale, bias, over, statistics, renorm, epsilon, ddof, spec.subtract_mean)
    return y.reshape(shape).astype(dtype), used


@functools.partial(jax.jit, static_argnames=["ddof", "subtract_mean"])
def _compute(
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    over: Reduction,
    statistics: Moments | None,
    renorm: Renorm | None,
    epsilon: float,
    ddof: int,
    subtract_mean: bool,
) -> tuple[jax.Array, Moments]:
    """Does the arithmetic of `normalize`, on arrays that all have the rank of `x`."""
    if statistics is None:
        shifted, offset, used = center(x, over) if subtract_mean else about_zero(x, over)
        # Where all values are masked, a variance of 1 keeps the factor finite even at epsilon=0.
        var = jnp.where(used.count > 0, variance(used, ddof), 1)
    else:
        # The mean's gradient goes through the small `offset`, which saves a sum over the data.
        pivot, used = lax.stop_gradient(statistics.mean), statistics
        shifted = over.valid(x - rows.repeat(pivot, x.shape))
        offset, var = used.mean - pivot, variance(used, ddof)

    if renorm is not None:
        running, r_max, d_max = renorm
        running_factor = lax.rsqrt(variance(running, ddof) + epsilon)
        r = jnp.clip(running_factor / lax.rsqrt(var + epsilon), 1 / r_max, r_max)
        d = jnp.clip((used.mean - running.mean) * running_factor, jnp.negative(d_max), d_max)
        r, d = lax.stop_gradient((r, d))
        scale, bias = _affine(r, scale, None), _affine(d, scale, bias)

    y = _rescale(shifted, -offset if subtract_mean else None, var + epsilon, scale, bias)
    return over.valid(y), drop_axes(used, over.axes)


def _rescale(
    x: jax.Array,
    shift: jax.Array | None,
    var: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
) -> jax.Array:
    """Returns `(x + shift) / sqrt(var) * scale + bias`, in the order that compiles best."""
    gain_shape = var.shape if scale is None else jnp.broadcast_shapes(var.shape, scale.shape)
    if not rows.on_cpu():
        # XLA still takes each root only once. But the backward pass now applies the root's
        # derivative within a sum, where it would otherwise need a kernel of its own after it.
        var = jnp.broadcast_to(var, gain_shape)
        if bias is not None and gain_shape != x.shape:
            # This changes no result. It keeps XLA from summing the bias's gradient over the data
            # anew, when the sums for each statistic are at hand.
            bias = jnp.where(jnp.isnan(var), 0, bias)
    elif gain_shape == x.shape:
        # A CPU would write a gain of the data's size to memory, so the scale is applied afterwards.
        factor = lax.rsqrt(var)
        return _affine(_affine(x, factor, _affine(shift, factor, None)), scale, bias)
    # Composing the two affine maps leaves one pass over the data, in the backward pass too.
    gain = _affine(lax.rsqrt(var), scale, None)
    return _affine(x, gain, _affine(shift, gain, bias))


@overload
def _affine(x: jax.Array, scale: jax.Array | None, bias: jax.Array | None) -> jax.Array: ...
@overload
def _affine(x: None, scale: jax.Array | None, bias: jax.Array | None) -> jax.Array | None: ...
def _affine(
    x: jax.Array | None, scale: jax.Array | None, bias: jax.Array | None
) -> jax.Array | None:
    """Returns `x * scale + bias`, where a missing `x` or `bias` is 0 and a missing `scale` is 1."""
    if x is None:
        return bias
    x = x if scale is None else x * rows.repeat(scale, x.shape)
    return x if bias is None else x + rows.repeat(bias, x.shape)


def _into_groups(a: jax.Array, axis: int, num_groups: int) -> jax.Array:
    """Reshapes `axis` into (group, channel in the group), or into (1, 1) if it has size 1."""
    size = a.shape[axis]
    parts = (1, 1) if size == 1 else (num_groups, size // num_groups)
    return a.reshape(*a.shape[:axis], *parts, *a.shape[axis + 1 :])


def _single_value_error(shape: Shape, spec: NormSpec) -> ValueError:
    if spec.num_groups is None:
        cause, cure = "", "Reduce over more values (layer norm takes all the channels)"
    else:
        cause, cure = f" with num_groups={spec.num_groups}", "Use fewer groups"
    return ValueError(
        f"Normalizing shape {shape} over axes {spec.axes}{cause} takes each statistic from a "
        f"single element, which erases the input. {cure}, or leave this norm out."
    )
