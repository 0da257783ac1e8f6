"""The norms of activations. Each one only chooses its axes, and `normalize` does the arithmetic."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Inexact, Num, Real

from normfed.ops.arguments import (
    Axes,
    AxisName,
    Shape,
    as_axes,
    check_divides,
    check_limits,
    other_axes,
)
from normfed.ops.normalization import NormSpec, Renorm, normalize
from normfed.ops.statistics import Moments


def batch_norm(
    x: Num[ArrayLike, "*shape"],
    scale: Num[ArrayLike, " channels"] | None = None,
    bias: Num[ArrayLike, " channels"] | None = None,
    *,
    statistics: Moments | None = None,
    axis_name: AxisName | None = None,
    mask: Bool[ArrayLike, "*#shape"] | None = None,
    channel_axis: int = -1,
    epsilon: float = 1e-5,
    ddof: int = 0,
) -> tuple[Inexact[Array, "*shape"], Moments]:
    """Batch norm (Ioffe and Szegedy 2015): one mean and variance per channel.

        y = scale * (x - mean) / sqrt(var + epsilon) + bias

    Args:
      x: the input, of any rank. A floating type is kept, and integers become float32.
      scale: one factor per channel.
      bias: one offset per channel.
      statistics: per-channel moments to use instead of the batch's, as in inference. Gradients
        flow through them. Their count matters only if `ddof` is not 0.
      axis_name: the mapped axis, or a tuple of them, whose batches count as one.
      mask: true for the valid values, and broadcast against `x`. The other values affect nothing,
        and their outputs are finite but unspecified.
      channel_axis: -1 for channels last, 1 for channels first.
      epsilon: added to the variance.
      ddof: the variance divides by `count - ddof`. The returned one is always biased.

    Returns:
      The output, and the moments it was normalized with.
    """
    x = jnp.asarray(x)
    return normalize(
        x,
        scale,
        bias,
        batch_norm_spec("channel_axis", channel_axis, x.shape),
        statistics=statistics,
        axis_name=axis_name,
        mask=mask,
        epsilon=epsilon,
        ddof=ddof,
    )


def batch_renorm(
    x: Num[ArrayLike, "*shape"],
    scale: Num[ArrayLike, " channels"] | None = None,
    bias: Num[ArrayLike, " channels"] | None = None,
    *,
    running: Moments,
    r_max: Real[ArrayLike, ""] = 3.0,
    d_max: Real[ArrayLike, ""] = 5.0,
    axis_name: AxisName | None = None,
    mask: Bool[ArrayLike, "*#shape"] | None = None,
    channel_axis: int = -1,
    epsilon: float = 1e-5,
    ddof: int = 0,
) -> tuple[Inexact[Array, "*shape"], Moments]:
    """Batch renormalization (Ioffe 2017): batch norm, corrected towards the running moments.

    With `std = sqrt(var + epsilon)`, and no gradient through `r` and `d`:

        r = clip(std / running_std, 1 / r_max, r_max)
        d = clip((mean - running_mean) / running_std, -d_max, d_max)
        y = scale * (r * (x - mean) / std + d) + bias

    At `r_max=1, d_max=0` this is batch norm. As long as neither `r` nor `d` is clipped, the output
    equals that of inference, `batch_norm(x, statistics=running)`. The other arguments are as in
    `batch_norm`.

    Returns:
      The output, and the batch's moments.
    """
    check_limits(r_max, d_max)
    x = jnp.asarray(x)
    return normalize(
        x,
        scale,
        bias,
        batch_norm_spec("channel_axis", channel_axis, x.shape),
        renorm=Renorm(running, r_max, d_max),
        axis_name=axis_name,
        mask=mask,
        epsilon=epsilon,
        ddof=ddof,
    )


def layer_norm(
    x: Num[ArrayLike, "*shape"],
    scale: Num[ArrayLike, " channels"] | None = None,
    bias: Num[ArrayLike, " channels"] | None = None,
    *,
    axes: Axes | None = None,
    mask: Bool[ArrayLike, "*#shape"] | None = None,
    channel_axis: int = -1,
    epsilon: float = 1e-5,
    ddof: int = 0,
) -> Inexact[Array, "*shape"]:
    """Layer norm (Ba et al. 2016): one mean and variance per example.

        y = scale * (x - mean) / sqrt(var + epsilon) + bias

    `axes` defaults to every axis but the first. At rank 3 it is required, because the default
    would mix the time steps of a sequence. Other arguments are as in `batch_norm`.
    """
    x = jnp.asarray(x)
    spec = NormSpec(_example_axes(axes, x.shape), as_axes("channel_axis", channel_axis, x.shape))
    return normalize(x, scale, bias, spec, mask=mask, epsilon=epsilon, ddof=ddof)[0]


def instance_norm(
    x: Num[ArrayLike, "batch *rest"],
    scale: Num[ArrayLike, " channels"] | None = None,
    bias: Num[ArrayLike, " channels"] | None = None,
    *,
    mask: Bool[ArrayLike, "#batch *#rest"] | None = None,
    channel_axis: int = -1,
    epsilon: float = 1e-5,
    ddof: int = 0,
) -> Inexact[Array, "batch *rest"]:
    """Instance norm (Ulyanov et al. 2016): one mean and variance per example and channel.

        y = scale * (x - mean) / sqrt(var + epsilon) + bias

    The first axis is the batch. The arguments are as in `batch_norm`.
    """
    x = jnp.asarray(x)
    spec = instance_norm_spec("channel_axis", channel_axis, x.shape)
    return normalize(x, scale, bias, spec, mask=mask, epsilon=epsilon, ddof=ddof)[0]


def group_norm(
    x: Num[ArrayLike, "batch *rest"],
    scale: Num[ArrayLike, " channels"] | None = None,
    bias: Num[ArrayLike, " channels"] | None = None,
    *,
    num_groups: int,
    mask: Bool[ArrayLike, "#batch *#rest"] | None = None,
    channel_axis: int = -1,
    epsilon: float = 1e-5,
    ddof: int = 0,
) -> Inexact[Array, "batch *rest"]:
    """Group norm (Wu and He 2018): one mean and variance per example and group of channels.

        y = scale * (x - mean) / sqrt(var + epsilon) + bias

    The first axis is the batch, and a group consists of neighbouring channels. With one group this
    is layer norm, and with one channel in each group it is instance norm. The other arguments are
    as in `batch_norm`.
    """
    x = jnp.asarray(x)
    channel_axes = _channels_after_batch("channel_axis", channel_axis, x.shape)
    check_divides("num_groups", num_groups, x.shape[channel_axis])
    spec = NormSpec(other_axes([0], x.shape), channel_axes, num_groups)
    return normalize(x, scale, bias, spec, mask=mask, epsilon=epsilon, ddof=ddof)[0]


def rms_norm(
    x: Num[ArrayLike, "*shape"],
    scale: Num[ArrayLike, " channels"] | None = None,
    *,
    axes: Axes | None = None,
    mask: Bool[ArrayLike, "*#shape"] | None = None,
    channel_axis: int = -1,
    epsilon: float = 1e-5,
) -> Inexact[Array, "*shape"]:
    """RMS norm (Zhang and Sennrich 2019): layer norm that does not subtract the mean.

        y = scale * x / sqrt(mean(x^2) + epsilon)

    The arguments are as in `layer_norm`.
    """
    x = jnp.asarray(x)
    channel_axes = as_axes("channel_axis", channel_axis, x.shape)
    spec = NormSpec(_example_axes(axes, x.shape), channel_axes, subtract_mean=False)
    return normalize(x, scale, None, spec, mask=mask, epsilon=epsilon)[0]


def feature_norm(
    x: Num[ArrayLike, "*shape"],
    *,
    mask: Bool[ArrayLike, "*#shape"] | None = None,
    channel_axis: int = -1,
    epsilon: float = 1e-5,
) -> Inexact[Array, "*shape"]:
    """Feature norm (Zhang et al. 2024): gives each vector of `d` channels the length `sqrt(d)`.

        y = sqrt(d) * x / sqrt(|x|^2 + d * epsilon)

    It has no parameters. A model applies it once, to the input of its classifier.
    """
    axes = as_axes("channel_axis", channel_axis, jnp.asarray(x).shape)
    return rms_norm(x, axes=axes, mask=mask, channel_axis=channel_axis, epsilon=epsilon)


def batch_norm_spec(name: str, channel_axes: Axes, shape: Shape) -> NormSpec:
    """Returns the spec that reduces every axis but the channels.

    Error messages call the channel axes `name`, which is the user's argument that gave them.
    """
    channels = as_axes(name, channel_axes, shape)
    return NormSpec(other_axes(channels, shape), channels, per_example=False)


def instance_norm_spec(name: str, channel_axes: Axes, shape: Shape) -> NormSpec:
    """Returns the spec that reduces every axis but the batch and the channels."""
    channels = _channels_after_batch(name, channel_axes, shape)
    return NormSpec(other_axes([0, *channels], shape), channels)


def _channels_after_batch(name: str, channel_axes: Axes, shape: Shape) -> Shape:
    channels = as_axes(name, channel_axes, shape)
    if 0 in channels:
        raise ValueError(
            f"{name}={channel_axes} takes in axis 0 of shape {shape}, which is the batch. Name "
            "another axis, or give a single example a batch axis with x[None]."
        )
    return channels


def _example_axes(axes: Axes | None, shape: Shape) -> Shape:
    if axes is not None:
        return as_axes("axes", axes, shape)
    if len(shape) == 3:
        raise ValueError(
            f"axes=None is ambiguous for shape {shape}. Pass axes=-1 to normalize each step of "
            "(batch, time, features) alone, or axes=(1, 2) to normalize each example as a whole."
        )
    if len(shape) < 2:
        raise ValueError(
            f"axes=None means every axis but the batch, and shape {shape} has no other. Pass "
            "axes=0 to normalize a single vector."
        )
    return other_axes([0], shape)
