"""Flax NNX layers over `normfed.ops`.

`BatchNorm`, `LayerNorm`, `InstanceNorm`, `GroupNorm` and `RMSNorm` subclass Flax's layers and
replace only the computation, so arguments, defaults, variables and dtypes are Flax's.
`use_fast_variance` is accepted and ignored. A half-precision `dtype` rounds only the output:
`promote_dtype` is asked for float32 instead.
"""

import math
from typing import Any, TypeVar, Unpack

import jax
import jax.numpy as jnp
from flax import nnx
from flax.nnx.nn.dtypes import canonicalize_dtype
from jax import lax
from jax.typing import ArrayLike, DTypeLike
from jaxtyping import Array, Bool, Inexact, Num, PyTree

from normfed import layer_support, ops
from normfed.ops.activations import batch_norm_spec, instance_norm_spec
from normfed.ops.arguments import Shape, wide_dtype, widen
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
    "StandardizedLinear",
    "WhitenedConv",
]


class BatchNorm(nnx.BatchNorm):
    """`flax.nnx.BatchNorm`, with exact masks.

    Under `axis_name`, each device is weighted by its number of valid values. A fully masked batch
    leaves the running statistics as they are.
    """

    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        use_running_average: bool | None = None,
        *,
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        return _batch_norm(self, jnp.asarray(x), use_running_average, mask)


class BatchRenorm(nnx.BatchNorm):
    """`ops.batch_renorm` as a layer, with the arguments and variables of `BatchNorm`.

    It starts as batch norm, and its limits grow linearly with the number of training steps, which
    it counts in the `BatchStat` named `steps`.

    Args:
      r_max: the final limit on the correction of the standard deviation.
      d_max: the final limit on the correction of the mean.
      ramp_steps: the number of training steps until the limits are final. At 0 they start so.
    """

    def __init__(
        self,
        num_features: int,
        *,
        r_max: float = 3.0,
        d_max: float = 5.0,
        ramp_steps: int = 1000,
        **kwargs: Any,
    ) -> None:
        super().__init__(num_features, **kwargs)
        self.r_max, self.d_max, self.ramp_steps = r_max, d_max, ramp_steps
        self.steps = nnx.BatchStat(jnp.zeros((), jnp.float32))

    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        use_running_average: bool | None = None,
        *,
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        return _batch_norm(self, jnp.asarray(x), use_running_average, mask)


class LayerNorm(nnx.LayerNorm):
    """`flax.nnx.LayerNorm`. Unlike `ops.layer_norm`, it reduces only the last axis by default."""

    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        *,
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        x = jnp.asarray(x)
        return _normalize(self, x, layer_support.layer_norm_spec(self, x.shape), mask)[0]


class RMSNorm(nnx.RMSNorm):
    """`flax.nnx.RMSNorm`. Unlike `ops.rms_norm`, it reduces only the last axis by default."""

    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        x = jnp.asarray(x)
        spec = layer_support.layer_norm_spec(self, x.shape, subtract_mean=False)
        return _normalize(self, x, spec, mask)[0]


class InstanceNorm(nnx.InstanceNorm):
    """`flax.nnx.InstanceNorm`. It raises on 1x1 maps, where it would erase its input."""

    def __call__(
        self,
        x: Num[ArrayLike, "batch *positions channels"],
        *,
        mask: Bool[ArrayLike, "#batch *#positions #channels"] | None = None,
    ) -> Inexact[Array, "batch *positions channels"]:
        x = jnp.asarray(x)
        spec = instance_norm_spec("feature_axes", self.feature_axes, x.shape)
        return _normalize(self, x, spec, mask)[0]


class GroupNorm(nnx.GroupNorm):
    """`flax.nnx.GroupNorm`, for any `reduction_axes` and a mask of any shape that broadcasts."""

    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        *,
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        x = jnp.asarray(x)
        spec = layer_support.group_norm_spec(self.reduction_axes, self.num_groups, x.shape)
        return _normalize(self, x, spec, mask)[0]


class FeatureNorm(nnx.Module):
    """`ops.feature_norm` over the last axis. It has no variables."""

    def __init__(self, *, epsilon: float = 1e-6) -> None:
        self.epsilon = epsilon

    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        *,
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        return ops.feature_norm(x, mask=mask, epsilon=self.epsilon)


class DynamicTanh(nnx.Module):
    """`ops.dynamic_tanh` over the last axis, with the arguments of `linen.DynamicTanh`.

    It draws nothing, and takes `rngs` only so that it can stand where a Flax norm stood.
    """

    is_norm = True

    def __init__(
        self,
        num_features: int,
        *,
        initial_alpha: float = 0.5,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.num_features, self.dtype = num_features, dtype
        self.alpha = nnx.Param(jnp.full((), initial_alpha, param_dtype))
        self.scale = nnx.Param(jnp.ones(num_features, param_dtype))
        self.bias = nnx.Param(jnp.zeros(num_features, param_dtype))

    def __call__(
        self,
        x: Num[ArrayLike, "*batch features"],
        *,
        mask: Bool[ArrayLike, "*#batch #features"] | None = None,
    ) -> Inexact[Array, "*batch features"]:
        x, scale = jnp.asarray(x), self.scale[...]
        y = ops.dynamic_tanh(widen(x), scale, self.bias[...], alpha=self.alpha[...], mask=mask)
        return y.astype(canonicalize_dtype(x, scale, dtype=self.dtype))


class FilterResponseNorm(nnx.Module):
    """`ops.filter_response_norm`, with the arguments of `linen.FilterResponseNorm`.

    It draws nothing, and takes `rngs` only so that it can stand where a Flax norm stood.
    """

    is_norm = True
    scale_invariant = True

    def __init__(
        self,
        num_features: int,
        *,
        epsilon: float = 1e-6,
        use_threshold: bool = True,
        dtype: DTypeLike | None = None,
        param_dtype: DTypeLike = jnp.float32,
        rngs: nnx.Rngs | None = None,
    ) -> None:
        self.num_features, self.epsilon, self.dtype = num_features, epsilon, dtype
        self.scale = nnx.Param(jnp.ones(num_features, param_dtype))
        self.bias = nnx.Param(jnp.zeros(num_features, param_dtype))
        self.threshold = nnx.data(
            nnx.Param(jnp.zeros(num_features, param_dtype)) if use_threshold else None
        )

    def __call__(
        self,
        x: Num[ArrayLike, "batch *positions channels"],
        *,
        mask: Bool[ArrayLike, "#batch *#positions #channels"] | None = None,
    ) -> Inexact[Array, "batch *positions channels"]:
        x, scale, threshold = jnp.asarray(x), self.scale[...], _value(self.threshold)
        y = ops.filter_response_norm(
            widen(x), scale, self.bias[...], threshold=threshold, mask=mask, epsilon=self.epsilon
        )
        return y.astype(canonicalize_dtype(x, scale, dtype=self.dtype))


class StandardizedConv(nnx.Conv):
    """`flax.nnx.Conv` with `ops.weight_standardization`. The stored `kernel` stays raw.

    Args:
      rho: None gives FedWon's form, with a learned `gain` per output channel. A number gives
        FedWS's form, whose kernel has that standard deviation. With a small `rho`, set
        `use_bias=False`, because a bias would be far larger than the rest of the output.
    """

    def __init__(self, *args: Any, rho: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rho, self.gain = rho, _gain(self, rho)

    def __call__(
        self, inputs: Num[Array, "*positions in_features"], *args: Any, **kwargs: Any
    ) -> Inexact[Array, "*out_positions out_features"]:
        return nnx.Conv.__call__(_standardized(self, self.mask), inputs, *args, **kwargs)


class WhitenedConv(StandardizedConv):
    """`StandardizedConv` on whitened patches, with the arguments of `flax.nnx.Conv`.

    `linen.WhitenedConv` says what it does with many channels, dilation and a mask.
    """


class StandardizedLinear(nnx.Linear):
    """`flax.nnx.Linear` with a standardized kernel, as in `StandardizedConv`."""

    def __init__(self, *args: Any, rho: float | None = None, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.rho, self.gain = rho, _gain(self, rho)

    def __call__(
        self, inputs: Num[Array, "*batch in_features"], *args: Any, **kwargs: Any
    ) -> Inexact[Array, "*batch out_features"]:
        return nnx.Linear.__call__(_standardized(self), inputs, *args, **kwargs)


_Norm = nnx.BatchNorm | nnx.LayerNorm | nnx.RMSNorm | nnx.InstanceNorm | nnx.GroupNorm
_Standardized = TypeVar("_Standardized", StandardizedConv, StandardizedLinear)


def _value(variable: nnx.Variable | None) -> jax.Array | None:
    return None if variable is None else variable[...]


def _promote(layer: _Norm, *arrays: jax.Array | None) -> tuple[PyTree[Array], ...]:
    """Casts as Flax does, but never down to half precision, which would spoil the statistics."""
    dtype = None if layer.dtype is None else wide_dtype(layer.dtype)
    return layer.promote_dtype(arrays, dtype=dtype)


def _normalize(
    layer: _Norm, x: jax.Array, spec: NormSpec, mask: ArrayLike | None
) -> tuple[jax.Array, ops.Moments]:
    if isinstance(layer, nnx.RMSNorm):
        (x, scale), bias = _promote(layer, x, _value(layer.scale)), None
    else:
        x, scale, bias = _promote(layer, x, _value(layer.scale), _value(layer.bias))
    return _normalize_with(layer, x, scale, bias, spec, mask)


def _normalize_with(
    layer: _Norm,
    x: jax.Array,
    scale: jax.Array | None,
    bias: jax.Array | None,
    spec: NormSpec,
    mask: ArrayLike | None,
    **options: Unpack[layer_support.Running],
) -> tuple[jax.Array, ops.Moments]:
    # NNX stores scale and bias flat, even with several feature axes.
    channels = tuple(x.shape[axis] for axis in spec.channel_axes)
    scale, bias = (None if a is None else _as_channels(a, channels, x.shape) for a in (scale, bias))
    return normalize(
        x,
        scale,
        bias,
        spec,
        epsilon=layer.epsilon,
        mask=mask,
        axis_name=layer.axis_name,
        axis_index_groups=layer.axis_index_groups,
        dtype=canonicalize_dtype(x, scale, bias, dtype=layer.dtype),
        **options,
    )


def _as_channels(flat: jax.Array, channels: Shape, shape: Shape) -> jax.Array:
    if flat.size != math.prod(channels):
        raise ValueError(
            f"num_features={flat.size} does not fit an input of shape {shape}, which has "
            f"{math.prod(channels)} features. Pass that number, or name the axis that has them."
        )
    return flat.reshape(channels)


def _batch_norm(
    layer: nnx.BatchNorm,
    x: jax.Array,
    use_running_average: bool | None,
    mask: ArrayLike | None,
) -> jax.Array:
    """Applies batch norm, or batch renormalization, and updates the statistics."""
    inference = layer.use_running_average if use_running_average is None else use_running_average
    if inference is None:
        raise ValueError(
            "use_running_average=None in both the constructor and the call. Pass True or False to "
            "one of them, or call model.train() or model.eval()."
        )
    spec = batch_norm_spec("axis", layer.axis, x.shape)
    channels = tuple(x.shape[axis] for axis in spec.channel_axes)
    variables = (layer.mean, layer.var, layer.scale, layer.bias)
    x, mean, var, scale, bias = _promote(layer, x, *map(_value, variables))
    running = layer_support.running_moments(
        *(_as_channels(a, channels, x.shape) for a in (mean, var))
    )
    if inference:
        return _normalize_with(layer, x, scale, bias, spec, mask, statistics=running)[0]

    renorm = None
    if isinstance(layer, BatchRenorm):
        renorm = layer_support.ramped_renorm(layer, running, layer.steps[...])
    y, batch = _normalize_with(layer, x, scale, bias, spec, mask, renorm=renorm)
    batch = jax.tree.map(jnp.ravel, lax.stop_gradient(batch))
    stored = layer_support.running_moments(layer.mean[...], layer.var[...])
    _, layer.mean[...], layer.var[...] = layer_support.moving_average(stored, batch, layer.momentum)
    if isinstance(layer, BatchRenorm):
        layer.steps[...] = layer_support.count_step(layer.steps[...], batch)
    return y


def _gain(layer: nnx.Conv | nnx.Linear, rho: float | None) -> nnx.Param | None:
    if rho is not None:
        return nnx.data(None)
    return nnx.Param(jnp.ones(layer.out_features, layer.param_dtype))


def _standardized(layer: _Standardized, mask: ArrayLike | None = None) -> _Standardized:
    """Returns a copy of the layer that holds the standardized kernel, for Flax's own `__call__`."""
    gain = _value(layer.gain)
    kernel = ops.weight_standardization(layer.kernel[...], gain, rho=layer.rho, mask=mask)
    if isinstance(layer, WhitenedConv):
        kernel = ops.patch_whitening(kernel, groups=layer.feature_group_count)
    copy = nnx.clone(layer)
    copy.kernel = nnx.Param(kernel)
    return copy
