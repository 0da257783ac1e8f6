"""Recognizes the kinds of Linen layer that the adapter treats specially.

A layer of the user's own declares its kind with class attributes:

    is_norm = True          it is a normalization layer, so `fedbn` keeps it with the client
    mixes_examples = True   it is a norm over the batch, and takes the real examples as `mask=`
    scale_invariant = True  multiplying its input by a positive number does not change its output
"""

import inspect
from typing import Any

import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext

from normfed import linen


def _calls_of(*classes: type) -> set[Any]:
    return {inspect.unwrap(cls.__call__) for cls in classes}


_NORMS = (nn.BatchNorm, nn.LayerNorm, nn.InstanceNorm, nn.GroupNorm, nn.RMSNorm, linen.FeatureNorm)
# A subclass may do anything around its call to `super()`. Matching the method rather than the class
# finds that inner call, and only that.
_BATCH_NORM_CALLS = _calls_of(nn.BatchNorm, linen.BatchNorm, linen.BatchRenorm)
_NORM_CALLS = _BATCH_NORM_CALLS | _calls_of(
    *_NORMS, linen.LayerNorm, linen.InstanceNorm, linen.GroupNorm, linen.RMSNorm
)
_LINEAR_CALLS = _calls_of(
    nn.Dense, nn.DenseGeneral, nn.Conv, nn.ConvLocal, nn.ConvTranspose, nn.Einsum, nn.Embed
)


def is_layer_call(context: InterceptorContext) -> bool:
    return context.method_name == "__call__" and context.module.scope is not None


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, _NORMS) or mixes_examples(module) or getattr(module, "is_norm", False)


def mixes_examples(module: nn.Module) -> bool:
    return getattr(module, "mixes_examples", False)


def takes_mask(module: nn.Module) -> bool:
    parameters = inspect.signature(module.__call__).parameters.values()
    return any(each.name == "mask" or each.kind == each.VAR_KEYWORD for each in parameters)


def is_batch_norm(context: InterceptorContext) -> bool:
    return _method(context) in _BATCH_NORM_CALLS


def is_scale_invariant(context: InterceptorContext) -> bool:
    """For a batch norm, this holds only while it normalizes with the batch's own moments."""
    return _method(context) in _NORM_CALLS or getattr(context.module, "scale_invariant", False)


def is_linear(context: InterceptorContext) -> bool:
    """Whether scaling all of the layer's parameters alike only scales its output."""
    layer = context.module
    # Standardizing undoes a factor on the kernel, so without a learned gain only the bias grows.
    is_standardized = isinstance(layer, linen.StandardizedConv | linen.StandardizedDense)
    if is_standardized and layer.rho is not None and layer.use_bias:
        return False
    return _method(context) in _LINEAR_CALLS


def batch_norm_arguments(
    module: Any, x: jax.Array, use_running_average: bool | None = None, *, mask: Any = None
) -> tuple[jax.Array, bool, Any]:
    """Returns a batch norm's input, whether it is in inference mode, and the model's own mask."""
    given = module.use_running_average, use_running_average
    return x, nn.merge_param("use_running_average", *given), mask


def _method(context: InterceptorContext) -> Any:
    return getattr(context.orig_method, "func", None)
