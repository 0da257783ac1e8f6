"""The code that the Linen and NNX layers share.

A `layer` argument may be of either kind, because Flax gives both the same attribute names.
"""

from typing import Protocol, TypedDict

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from normfed.ops.arguments import (
    Axes,
    Shape,
    as_axes,
    check_divides,
    check_limits,
    check_not_negative,
    other_axes,
)
from normfed.ops.normalization import NormSpec, Renorm
from normfed.ops.statistics import Moments


class Running(TypedDict, total=False):
    """The arguments by which a batch norm's running statistics reach `normalize`."""

    statistics: Moments
    renorm: Renorm | None


class _HasAxes(Protocol):
    @property
    def reduction_axes(self) -> Axes: ...
    @property
    def feature_axes(self) -> Axes: ...


class _HasLimits(Protocol):
    r_max: float
    d_max: float
    ramp_steps: int


def layer_norm_spec(layer: _HasAxes, shape: Shape, *, subtract_mean: bool = True) -> NormSpec:
    """Returns the spec of a `LayerNorm` or an `RMSNorm`."""
    return NormSpec(
        as_axes("reduction_axes", layer.reduction_axes, shape),
        as_axes("feature_axes", layer.feature_axes, shape),
        subtract_mean=subtract_mean,
    )


def group_norm_spec(reduction_axes: Axes | None, num_groups: int, shape: Shape) -> NormSpec:
    """Returns the spec of a `GroupNorm`, whose channels are last."""
    channel_axes = (len(shape) - 1,)
    if reduction_axes is None:
        return NormSpec(other_axes([0], shape) or channel_axes, channel_axes, num_groups)
    axes = as_axes("reduction_axes", reduction_axes, shape)
    if axes[-1:] != channel_axes:
        raise ValueError(
            f"reduction_axes={reduction_axes} leaves out the channels, the last axis of shape "
            f"{shape}: add -1."
        )
    return NormSpec(axes, channel_axes, num_groups)


def count_groups(num_groups: int | None, group_size: int | None, channels: int) -> int:
    """Returns the number of groups, from whichever of Flax's two arguments is set."""
    if num_groups is not None and group_size is None:
        check_divides("num_groups", num_groups, channels)
        return num_groups
    if num_groups is None and group_size is not None:
        check_divides("group_size", group_size, channels)
        return channels // group_size
    raise ValueError(
        f"num_groups={num_groups} and group_size={group_size}: set exactly one. To use "
        "group_size, pass num_groups=None, since it defaults to 32."
    )


def running_moments(mean: jax.Array, var: jax.Array) -> Moments:
    """Wraps running statistics as `Moments`. The count is a dummy, which `ddof=0` never reads."""
    return Moments(jnp.ones(()), mean, var)


def moving_average(running: Moments, batch: Moments, momentum: float) -> Moments:
    """Returns `momentum * running + (1 - momentum) * batch`, or `running` for an empty batch."""
    if isinstance(momentum, int | float) and not 0 <= momentum <= 1:
        raise ValueError(f"momentum={momentum} is the share that is kept: use a value from 0 to 1.")

    def move(old: jax.Array, new: jax.Array) -> jax.Array:
        return jnp.where(batch.count > 0, momentum * old + (1 - momentum) * new, old)

    return running_moments(move(running.mean, batch.mean), move(running.var, batch.var))


def ramped_renorm(layer: _HasLimits, running: Moments, steps: ArrayLike) -> Renorm:
    """Returns a `BatchRenorm`'s current limits, which grow linearly from `r_max=1, d_max=0`."""
    check_not_negative(ramp_steps=layer.ramp_steps)
    check_limits(layer.r_max, layer.d_max)
    progress = jnp.minimum(steps / layer.ramp_steps, 1) if layer.ramp_steps else 1.0
    return Renorm(running, 1 + progress * (layer.r_max - 1), progress * layer.d_max)


def count_step(steps: jax.Array, batch: Moments) -> jax.Array:
    """Counts a batch as a step unless it was fully masked."""
    return steps + jnp.any(batch.count > 0).astype(steps.dtype)
