"""Flax Linen layers over `normfed.ops`.

`BatchNorm`, `LayerNorm`, `InstanceNorm`, `GroupNorm` and `RMSNorm` subclass Flax's layers and
replace only the computation, so arguments, defaults, variables and dtypes are Flax's.
`use_fast_variance` is accepted and ignored, and statistics are always taken in at least float32.
"""

from typing import Any, Unpack

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.dtypes import canonicalize_dtype
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Inexact, Num

from normfed import layer_support, ops
from normfed.ops.activations import batch_norm_spec, instance_norm_spec
from normfed.ops.arguments import AxisName, wide_dtype, widen
from normfed.ops.normalization import NormSpec, normalize

__all__ = [
    "BatchNorm",
    "BatchRenorm",
    "DynamicTanh",
    "FeatureNorm",
    "FilterResponseNorm",
    "GroupNorm",
    "InstanceNorm",
    "LayerNorm",
    "RMSNorm",
    "StandardizedConv",
    "StandardizedDense",
    "WhitenedConv",
]


class BatchNorm(nn.BatchNorm):
    """`flax.linen.BatchNorm`, with exact masks.

    Under `axis_name`, each device is weighted by its number of valid values. A fully masked batch
    leaves the running statistics as they are.
    """

    @nn.compact
    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        use_running_average: bool | None = None,
        *,
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        return _batch_norm(self, jnp.asarray(x), use_running_average, mask)


class BatchRenorm(nn.BatchNorm):
    """`ops.batch_renorm` as a layer, with the arguments and variables of `BatchNorm`.

    It starts as batch norm, and its limits grow linearly with the number of training steps. That
    number is the variable `steps` in `batch_stats`. It is a float32 scalar, so that it can be
    averaged over clients with the other statistics.

    Attributes:
      r_max: the final limit on the correction of the standard deviation.
      d_max: the final limit on the correction of the mean.
      ramp_steps: the number of training steps until the limits are final. At 0 they start so.
    """

    r_max: float = 3.0
    d_max: float = 5.0
    ramp_steps: int = 1000

    @nn.compact
    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        use_running_average: bool | None = None,
        *,
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        steps = self.variable("batch_stats", "steps", jnp.zeros, (), jnp.float32)
        return _batch_norm(self, jnp.asarray(x), use_running_average, mask, steps)


class LayerNorm(nn.LayerNorm):
    """`flax.linen.LayerNorm`. Unlike `ops.layer_norm`, it reduces only the last axis by default."""

    @nn.compact
    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        *,
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        x = jnp.asarray(x)
        spec = layer_support.layer_norm_spec(self, x.shape)
        return _normalize(self, x, spec, mask, self.axis_name)[0]


class RMSNorm(nn.RMSNorm):
    """`flax.linen.RMSNorm`. Unlike `ops.rms_norm`, it reduces only the last axis by default."""

    @nn.compact
    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        *,
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        x = jnp.asarray(x)
        spec = layer_support.layer_norm_spec(self, x.shape, subtract_mean=False)
        return _normalize(self, x, spec, mask, self.axis_name)[0]


class InstanceNorm(nn.InstanceNorm):
    """`flax.linen.InstanceNorm`. It raises on 1x1 maps, where it would erase its input."""

    @nn.compact
    def __call__(
        self,
        x: Num[ArrayLike, "batch *positions channels"],
        *,
        mask: Bool[ArrayLike, "#batch *#positions #channels"] | None = None,
    ) -> Inexact[Array, "batch *positions channels"]:
        x = jnp.asarray(x)
        spec = instance_norm_spec("feature_axes", self.feature_axes, x.shape)
        return _normalize(self, x, spec, mask, self.axis_name)[0]


class GroupNorm(nn.GroupNorm):
    """`flax.linen.GroupNorm`, for a mask of any shape that broadcasts."""

    @nn.compact
    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        *,
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        x = jnp.asarray(x)
        num_groups = layer_support.count_groups(self.num_groups, self.group_size, x.shape[-1])
        spec = layer_support.group_norm_spec(self.reduction_axes, num_groups, x.shape)
        return _normalize(self, x, spec, mask, self.axis_name)[0]


class FeatureNorm(nn.Module):
    """`ops.feature_norm` over the last axis. It has no variables."""

    epsilon: float = 1e-6

    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        *,
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        return ops.feature_norm(x, mask=mask, epsilon=self.epsilon)


class DynamicTanh(nn.Module):
    """`ops.dynamic_tanh` over the last axis, with the parameters `alpha`, `scale` and `bias`.

    Attributes:
      initial_alpha: the value that `alpha` starts from.
      dtype: the type of the output; by default that of the input and the parameters together.
      param_dtype: the type of the parameters.
    """

    initial_alpha: float = 0.5
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    is_norm = True

    @nn.compact
    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        *,
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        x = jnp.asarray(x)
        alpha = _constant(self, "alpha", self.initial_alpha, ())
        scale = _constant(self, "scale", 1, x.shape[-1:])
        bias = _constant(self, "bias", 0, x.shape[-1:])
        y = ops.dynamic_tanh(widen(x), scale, bias, alpha=alpha, mask=mask)
        return y.astype(canonicalize_dtype(x, scale, dtype=self.dtype))


class FilterResponseNorm(nn.Module):
    """`ops.filter_response_norm`, with the parameters `scale`, `bias` and `threshold`.

    Attributes:
      epsilon: added to the mean square.
      use_threshold: whether it ends in the learned threshold, which takes the place of ReLU.
      dtype: the type of the output; by default that of the input and the parameters together.
      param_dtype: the type of the parameters.
    """

    epsilon: float = 1e-6
    use_threshold: bool = True
    dtype: DTypeLike | None = None
    param_dtype: DTypeLike = jnp.float32
    is_norm = True
    scale_invariant = True

    @nn.compact
    def __call__(
        self,
        x: Num[ArrayLike, "batch *positions channels"],
        *,
        mask: Bool[ArrayLike, "#batch *#positions #channels"] | None = None,
    ) -> Inexact[Array, "batch *positions channels"]:
        x = jnp.asarray(x)
        scale = _constant(self, "scale", 1, x.shape[-1:])
        bias = _constant(self, "bias", 0, x.shape[-1:])
        threshold = _constant(self, "threshold", 0, x.shape[-1:]) if self.use_threshold else None
        y = ops.filter_response_norm(
            widen(x), scale, bias, threshold=threshold, mask=mask, epsilon=self.epsilon
        )
        return y.astype(canonicalize_dtype(x, scale, dtype=self.dtype))


class StandardizedConv(nn.Conv):
    """`flax.linen.Conv` with `ops.weight_standardization`. The stored `kernel` stays raw.

    Attributes:
      rho: None gives FedWon's form, with a learned `gain` per output channel. A number gives
        FedWS's form, whose kernel has that standard deviation. With a small `rho`, set
        `use_bias=False`, because a bias would be far larger than the rest of the output.
    """

    rho: float | None = None

    # Flax's `__call__` fetches its kernel through this method, and does all the rest unchanged.
    @nn.nowrap
    def param(self, name: str, *args: Any, **kwargs: Any) -> Any:
        value = super().param(name, *args, **kwargs)
        return _standardize(self, value, self.mask) if name == "kernel" else value


class WhitenedConv(StandardizedConv):
    """`StandardizedConv` on whitened patches, by `ops.patch_whitening`: a network's first layer.

    It whitens along any number of dimensions, and across the channels if there are at most three.
    Where that leaves nothing to whiten, as in a 1x1 kernel on more channels, it raises. Dilated
    taps count as neighbours, and the values that `mask` hides count as 0.
    """

    @nn.nowrap
    def param(self, name: str, *args: Any, **kwargs: Any) -> Any:
        value = super().param(name, *args, **kwargs)
        if name != "kernel":
            return value
        return ops.patch_whitening(value, groups=self.feature_group_count)


class StandardizedDense(nn.Dense):
    """`flax.linen.Dense` with a standardized kernel, as in `StandardizedConv`."""

    rho: float | None = None

    @nn.nowrap
    def param(self, name: str, *args: Any, **kwargs: Any) -> Any:
        value = super().param(name, *args, **kwargs)
        return _standardize(self, value) if name == "kernel" else value


def _constant(
    layer: DynamicTanh | FilterResponseNorm, name: str, value: float, shape: tuple[int, ...]
) -> jax.Array:
    """Declares a parameter that starts as `value` everywhere."""
    return layer.param(name, nn.initializers.constant(value), shape, layer.param_dtype)


def _normalize(
    layer: nn.BatchNorm | nn.LayerNorm | nn.RMSNorm | nn.InstanceNorm | nn.GroupNorm,
    x: jax.Array,
    spec: NormSpec,
    mask: ArrayLike | None,
    axis_name: AxisName | None,
    **options: Unpack[layer_support.Running],
) -> tuple[jax.Array, ops.Moments]:
    """Declares the layer's scale and bias, and normalizes with them."""
    shape = tuple(x.shape[axis] for axis in spec.channel_axes)
    scale = bias = None
    if layer.use_scale:
        scale = layer.param("scale", layer.scale_init, shape, layer.param_dtype)
    if not isinstance(layer, nn.RMSNorm) and layer.use_bias:
        bias = layer.param("bias", layer.bias_init, shape, layer.param_dtype)
    dtype = canonicalize_dtype(x, scale, bias, dtype=layer.dtype)
    if layer.dtype is not None:  # a float64 layer takes float64 statistics of a narrower input
        x = x.astype(jnp.promote_types(wide_dtype(x.dtype), wide_dtype(dtype)))
    return normalize(
        x,
        scale,
        bias,
        spec,
        epsilon=layer.epsilon,
        mask=mask,
        axis_name=axis_name,
        axis_index_groups=layer.axis_index_groups,
        dtype=dtype,
        **options,
    )


def _batch_norm(
    layer: nn.BatchNorm,
    x: jax.Array,
    use_running_average: bool | None,
    mask: ArrayLike | None,
    steps: nn.Variable | None = None,
) -> jax.Array:
    """Applies batch norm, or with `steps` batch renormalization, and updates the statistics."""
    inference = nn.merge_param(
        "use_running_average", layer.use_running_average, use_running_average
    )
    spec = batch_norm_spec("axis", layer.axis, x.shape)
    shape = tuple(x.shape[axis] for axis in spec.channel_axes)
    stored_dtype = jnp.float32 if layer.force_float32_reductions else layer.param_dtype
    mean = layer.variable("batch_stats", "mean", jnp.zeros, shape, stored_dtype)
    var = layer.variable("batch_stats", "var", jnp.ones, shape, stored_dtype)
    running = layer_support.running_moments(mean.value, var.value)
    if inference:
        return _normalize(layer, x, spec, mask, None, statistics=running)[0]

    renorm = None
    if isinstance(layer, BatchRenorm) and steps is not None:
        renorm = layer_support.ramped_renorm(layer, running, steps.value)
    # `init` may run outside the mapped axis, and must not count as a step.
    axis_name = None if layer.is_initializing() else layer.axis_name
    y, batch = _normalize(layer, x, spec, mask, axis_name, renorm=renorm)
    if not layer.is_initializing():
        _, new_mean, new_var = layer_support.moving_average(running, batch, layer.momentum)
        if not layer.force_float32_reductions:
            dtype = jnp.result_type(mean.value, layer.dtype or x.dtype)
            new_mean, new_var = new_mean.astype(dtype), new_var.astype(jnp.finfo(dtype).dtype)
        mean.value, var.value = new_mean, new_var
        if steps is not None:
            steps.value = layer_support.count_step(steps.value, batch)
    return y


def _standardize(
    layer: StandardizedConv | StandardizedDense, kernel: jax.Array, mask: ArrayLike | None = None
) -> jax.Array:
    gain = None
    if layer.rho is None:
        # Unlike `param`, `variable` draws no random key. So a seed gives this layer the same kernel
        # and bias as it gives Flax's.
        gain = layer.variable("params", "gain", jnp.ones, layer.features, layer.param_dtype).value
    return ops.weight_standardization(kernel, gain, rho=layer.rho, mask=mask)
