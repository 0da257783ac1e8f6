"""The norms of weights."""

import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Inexact, Num

from normfed.ops.arguments import (
    as_axes,
    as_mask,
    check_not_negative,
    other_axes,
    output_dtype,
    per_channel,
    widen,
)
from normfed.ops.reduction import Reduction
from normfed.ops.statistics import center, variance


def weight_standardization(
    kernel: Num[ArrayLike, "*shape"],
    gain: Num[ArrayLike, " channels"] | None = None,
    *,
    rho: float | None = None,
    mask: Bool[ArrayLike, "*#shape"] | None = None,
    channel_axis: int = -1,
    epsilon: float | None = None,
    ddof: int = 0,
) -> Inexact[Array, "*shape"]:
    """Gives the `F` weights of each output channel zero mean and a fixed size.

    Without `rho`, the scaled form of FedWon (Zhuang and Lyu 2024), which preserves the variance
    of the layer's input and so needs no activation norm:

        gain * (W - mean) / sqrt(max(F * var, epsilon))

    With `rho`, the form of FedWS (arXiv 2506.23516), which goes in front of group norm:

        gain * rho * (W - mean) / sqrt(max(var, epsilon))

    Args:
      kernel: the raw weights `W` of a convolution or a dense layer.
      gain: one factor per output channel.
      rho: the standard deviation of the result. FedWS uses 0.001.
      mask: true for the weights that exist, and broadcast against `kernel`. The others become 0.
      channel_axis: the axis of the output channels: -1 in Flax, 0 in PyTorch.
      epsilon: the smallest value under the square root. The default is FedWon's 1e-4. With `rho`
        it is 1e-12, which only keeps the result finite for a constant filter.
      ddof: the variance divides by `F - ddof`.
    """
    if epsilon is None:
        epsilon = 1e-4 if rho is None else 1e-12
    check_not_negative(rho=rho, epsilon=epsilon, ddof=ddof)
    kernel = jnp.asarray(kernel)
    channel_axes = as_axes("channel_axis", channel_axis, kernel.shape)
    over = Reduction(other_axes(channel_axes, kernel.shape), as_mask(mask, kernel.shape))
    if over.size(kernel.shape) == 1:
        raise ValueError(
            f"kernel has shape {kernel.shape}: with channel_axis={channel_axis} each output has a "
            "single element, which standardizing would erase. Use a fan-in of 2 or more."
        )
    shifted, offset, statistics = center(widen(kernel), over)
    var = jnp.where(statistics.count > 0, variance(statistics, ddof), 1)
    if rho is None:
        factor = lax.rsqrt(jnp.maximum(jnp.maximum(statistics.count, 1) * var, epsilon))
    else:
        factor = rho * lax.rsqrt(jnp.maximum(var, epsilon))
    if gain is not None:
        factor = factor * per_channel("gain", gain, channel_axes, kernel.shape)
    return (over.valid(shifted - offset) * factor).astype(output_dtype(kernel))
