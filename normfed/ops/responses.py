"""Filter response norm, which is a norm and an activation in one."""

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Inexact, Num

from normfed.ops.activations import instance_norm_spec
from normfed.ops.arguments import as_mask, output_dtype, per_channel, widen
from normfed.ops.normalization import normalize
from normfed.ops.reduction import Reduction


def filter_response_norm(
    x: Num[ArrayLike, "batch *rest"],
    scale: Num[ArrayLike, " channels"] | None = None,
    bias: Num[ArrayLike, " channels"] | None = None,
    *,
    threshold: Num[ArrayLike, " channels"] | None = None,
    mask: Bool[ArrayLike, "#batch *#rest"] | None = None,
    channel_axis: int = -1,
    epsilon: float = 1e-6,
) -> Inexact[Array, "batch *rest"]:
    """Filter response norm (Singh and Krishnan 2020): one mean square per example and channel.

        y = max(scale * x / sqrt(mean(x^2) + epsilon) + bias, threshold)

    `threshold` has one value per channel and takes the place of ReLU. If it is None, no maximum is
    taken. The first axis is the batch, and the other arguments are as in `batch_norm`.
    """
    x = jnp.asarray(x)
    spec = instance_norm_spec("channel_axis", channel_axis, x.shape)._replace(subtract_mean=False)
    y, _ = normalize(widen(x), scale, bias, spec, mask=mask, epsilon=epsilon)
    if threshold is not None:
        y = jnp.maximum(y, per_channel("threshold", threshold, spec.channel_axes, x.shape))
        y = Reduction((), as_mask(mask, x.shape)).valid(y)
    return y.astype(output_dtype(x))
