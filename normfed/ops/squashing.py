"""Dynamic tanh, which takes the place of a norm without taking any statistic."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Inexact, Num, Real

from normfed.ops.arguments import as_axes, as_mask, output_dtype, per_channel, widen
from normfed.ops.reduction import Reduction


def dynamic_tanh(
    x: Num[ArrayLike, "*shape"],
    scale: Num[ArrayLike, " channels"] | None = None,
    bias: Num[ArrayLike, " channels"] | None = None,
    *,
    alpha: Real[ArrayLike, ""] = 0.5,
    mask: Bool[ArrayLike, "*#shape"] | None = None,
    channel_axis: int = -1,
) -> Inexact[Array, "*shape"]:
    """Dynamic tanh (Zhu et al. 2025): squashes each value alone, with one learned `alpha`.

        y = scale * tanh(alpha * x) + bias

    The other arguments are as in `batch_norm`.
    """
    x = jnp.asarray(x)
    channels = as_axes("channel_axis", channel_axis, x.shape)
    valid = Reduction((), as_mask(mask, x.shape)).valid
    y = jnp.tanh(per_channel("alpha", alpha, channels, x.shape) * valid(widen(x)))
    if scale is not None:
        y *= per_channel("scale", scale, channels, x.shape)
    if bias is not None:
        y += per_channel("bias", bias, channels, x.shape)
    return valid(y).astype(output_dtype(x))
