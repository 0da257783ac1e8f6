"""Recognizes the kinds of layer that the adapter treats specially.

A layer of the user's own declares its kind with class attributes:

    is_norm = True          it is a normalization layer, so `fedbn` keeps it with the client
    mixes_examples = True   it is a norm over the batch, and takes the real examples as `mask=`
    scale_invariant = True  multiplying its input by a positive number does not change its output
"""

import inspect
from collections.abc import Callable

import flax.linen as nn
import jax
from flax import nnx
from flax.nnx.nn.dtypes import promote_dtype

from normfed import linen
from normfed import nnx as normfed_nnx
from normfed.adapters.calls import Call


def _classes(names: str) -> tuple[type, ...]:
    """The classes of these names, from Flax and from normfed, in Linen and in NNX."""
    libraries = nn, nnx, linen, normfed_nnx
    found = (getattr(library, name, None) for name in names.split() for library in libraries)
    return tuple(cls for cls in found if cls is not None)


def _calls_of(classes: tuple[type, ...]) -> set[Callable]:
    return {inspect.unwrap(cls.__call__) for cls in classes}


_BATCH_NORMS = _classes("BatchNorm BatchRenorm")
_NORMS = _BATCH_NORMS + _classes("LayerNorm InstanceNorm GroupNorm RMSNorm FeatureNorm")
_SPATIAL_NORMS = _classes("InstanceNorm FilterResponseNorm GroupNorm")
_RENORMS = _classes("BatchRenorm")
_SPECTRAL_NORMS = _classes("SpectralNorm")
_WEIGHT_NORMS = _SPECTRAL_NORMS + _classes("WeightNorm")
_CONVOLUTIONS = _classes("Conv ConvLocal ConvTranspose")
_STANDARDIZED = _classes("StandardizedConv StandardizedDense StandardizedLinear")
_LINEAR = _classes(
    "Dense DenseGeneral Linear LinearGeneral Conv ConvLocal ConvTranspose Einsum Embed"
)
_EMBEDDINGS = _classes("Embed")
# The values of `model.norm` by their classes. A subclass comes before its base.
_NAMES = {
    "batch_renorm": _RENORMS,
    "batch": _BATCH_NORMS,
    "layer": _classes("LayerNorm"),
    "instance": _classes("InstanceNorm"),
    "group": _classes("GroupNorm"),
    "rms": _classes("RMSNorm"),
    "feature": _classes("FeatureNorm"),
    "dynamic_tanh": _classes("DynamicTanh"),
    "filter_response": _classes("FilterResponseNorm"),
}
# A subclass may do anything around its call to `super()`. Matching the method rather than the class
# finds that inner call, and only that.
_BATCH_NORM_CALLS, _NORM_CALLS = _calls_of(_BATCH_NORMS), _calls_of(_NORMS)
_LINEAR_CALLS = _calls_of(_LINEAR + _STANDARDIZED)


def is_known(method: Callable | None) -> bool:
    """Whether this is the `__call__` of a norm or a linear layer of Flax or normfed."""
    return method is not None and inspect.unwrap(method) in _NORM_CALLS | _LINEAR_CALLS


def is_norm(layer: object) -> bool:
    return isinstance(layer, _NORMS) or mixes_examples(layer) or getattr(layer, "is_norm", False)


def is_own_norm(layer: object) -> bool:
    """Whether the layer is a norm only because it declares itself one."""
    return is_norm(layer) and not isinstance(layer, _NORMS)


def only_normalizes(call: Call) -> bool:
    """Whether the call is a norm's, and not that of a subclass which adds to a known norm."""
    return (call.is_main and is_own_norm(call.layer)) or call.method in _NORM_CALLS


def mixes_examples(layer: object) -> bool:
    return getattr(layer, "mixes_examples", False)


def takes_mask(layer: nn.Module | nnx.Module) -> bool:
    parameters = inspect.signature(layer.__call__).parameters.values()
    return any(each.name == "mask" or each.kind == each.VAR_KEYWORD for each in parameters)


def is_batch_norm(call: Call) -> bool:
    return call.method in _BATCH_NORM_CALLS


def is_renorm(layer: object) -> bool:
    return isinstance(layer, _RENORMS)


def normalizes_weights(layer: object) -> bool:
    """Whether it is one of Flax's wrappers that normalize the kernel of the layer inside."""
    return isinstance(layer, _WEIGHT_NORMS)


def is_spectral_norm(layer: object) -> bool:
    return isinstance(layer, _SPECTRAL_NORMS)


def is_convolution(layer: object) -> bool:
    return isinstance(layer, _CONVOLUTIONS)


def norm_name(layer: object) -> str:
    """The norm's name in `model.norm`, or else its class's."""
    names = (name for name, classes in _NAMES.items() if isinstance(layer, classes))
    return next(names, type(layer).__name__)


def weight_kind(layer: object) -> str:
    """Of a linear layer: "conv", "dense", or "" for an embedding."""
    return "conv" if is_convolution(layer) else "" if isinstance(layer, _EMBEDDINGS) else "dense"


def is_stock_layer(layer: object) -> bool:
    """Whether it computes exactly what Flax's own convolution or dense layer does."""
    if isinstance(layer, nnx.Conv | nnx.Linear):
        has_own_types = layer.promote_dtype is not promote_dtype or layer.preferred_element_type
        call = inspect.unwrap(type(layer).__call__)
        return call in _calls_of((nnx.Conv, nnx.Linear)) and not has_own_types
    return type(layer) in (nn.Conv, nn.Dense)


def is_scale_invariant(call: Call) -> bool:
    """For a batch norm, this holds only while it normalizes with the batch's own moments."""
    return call.method in _NORM_CALLS or getattr(call.layer, "scale_invariant", False)


def is_linear(call: Call) -> bool:
    """Whether scaling all of the layer's parameters alike only scales its output."""
    layer = call.layer
    # Standardizing undoes a factor on the kernel, so without a learned gain only the bias grows.
    has_no_gain = getattr(layer, "rho", None) is not None and isinstance(layer, _STANDARDIZED)
    return call.method in _LINEAR_CALLS and not (has_no_gain and layer.use_bias)


def takes_all_positions(call: Call) -> bool:
    """Whether a norm's statistics span the positions by its nature, without `reduction_axes`."""
    layer = call.layer
    return is_batch_norm(call) or mixes_examples(layer) or isinstance(layer, _SPATIAL_NORMS)


def is_in_inference(call: Call) -> bool:
    """Whether the model asks a batch norm to use its running statistics."""
    given = call.args[1] if call.args[1:] else call.kwargs.get("use_running_average")
    return bool(call.layer.use_running_average if given is None else given)


def channel_axes(call: Call) -> tuple[int, ...]:
    """The axes of a norm's input that hold the channels."""
    axes = call.layer.axis if is_batch_norm(call) else getattr(call.layer, "feature_axes", -1)
    return tuple(axis % call.x.ndim for axis in jax.tree.leaves(axes))
