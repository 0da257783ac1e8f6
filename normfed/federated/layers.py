"""Finds a model's layers by role, and refuses what the adapter could not handle exactly."""

import inspect
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.errors
import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext

from normfed import linen
from normfed.errors import InputError
from normfed.federated.variables import Path, Variables, layer_name, select, unflatten

_NORMS = (nn.BatchNorm, nn.LayerNorm, nn.InstanceNorm, nn.GroupNorm, nn.RMSNorm, linen.FeatureNorm)
# Matching the method, not the class, also finds a subclass's call to `super()`, and only that.
_BATCH_NORM_CALLS = {
    inspect.unwrap(cls.__call__) for cls in (nn.BatchNorm, linen.BatchNorm, linen.BatchRenorm)
}
_BATCH = 131  # unlike any other axis, so that an axis of this size is the batch


class Layers(NamedTuple):
    """The paths of a model's layers, in the order in which it calls them.

    Attributes:
      weights: the modules that own parameters, norms aside.
      norms: the normalization layers of any kind.
      momentum: for each batch norm that updates running statistics, the share it keeps.
      renormalized: those among them that are batch renormalization.
      normalized_by: for a weight layer whose output goes straight into a norm, that norm.
    """

    weights: tuple[Path, ...]
    norms: tuple[Path, ...]
    momentum: dict[Path, float]
    renormalized: tuple[Path, ...]
    normalized_by: dict[Path, Path]


def is_batch_norm(context: InterceptorContext) -> bool:
    return getattr(context.orig_method, "func", None) in _BATCH_NORM_CALLS


def mixes_examples(module: nn.Module) -> bool:
    """Whether a layer of another kind asks for the mask of real examples, as `mask=`."""
    return getattr(module, "mixes_examples", False)


def is_norm(module: nn.Module) -> bool:
    return isinstance(module, _NORMS) or mixes_examples(module)


def batch_norm_arguments(
    module: Any, x: jax.Array, use_running_average: bool | None = None, *, mask: Any = None
) -> tuple[jax.Array, bool, Any]:
    """A batch norm's input, whether it is in inference mode, and the model's own mask."""
    given = module.use_running_average, use_running_average
    return x, nn.merge_param("use_running_average", *given), mask


def survey(module: nn.Module, variables: Variables, example: jax.ShapeDtypeStruct) -> Layers:
    """Traces one training call, without computing anything."""
    x = jax.ShapeDtypeStruct((_BATCH, *example.shape), example.dtype)
    calls, normalized_by, batch_norms = _trace(module, variables, x)
    # `nn.jit` traces its module once and replays it, out of any interceptor's reach.
    for path in batch_norms.keys() - _trace(module, variables, x)[2].keys():
        raise _refuse(path, "is a batch norm under nn.jit. Remove nn.jit: the round is compiled")
    for key in select(variables, "batch_stats"):
        if key[1:-1] not in batch_norms:
            raise _refuse(
                key[1:-1],
                f"keeps {key[-1]!r} in batch_stats, but is no BatchNorm of Flax or normfed that "
                "the model calls in training",
            )
    norms = tuple(path for path, layer in calls.items() if is_norm(layer))
    owners = dict.fromkeys(key[1:-1] for key in select(variables, "params"))
    weights = tuple(path for path in calls | owners if path in owners and path not in norms)
    updating = {path: calls[path] for path, frozen in batch_norms.items() if not frozen}
    return Layers(
        weights=weights,
        norms=norms,
        momentum={path: layer.momentum for path, layer in updating.items()},
        renormalized=tuple(p for p, m in updating.items() if isinstance(m, linen.BatchRenorm)),
        normalized_by={path: normalized_by[path] for path in weights if path in normalized_by},
    )


def _trace(
    module: nn.Module, variables: Variables, x: jax.ShapeDtypeStruct
) -> tuple[dict[Path, Any], dict[Path, Path], dict[Path, bool]]:
    """Returns each module called, the norm that follows a module, and if a batch norm is frozen."""
    calls: dict[Path, Any] = {}
    outputs: list[tuple[Path, Any]] = []
    normalized_by: dict[Path, Path] = {}
    batch_norms: dict[Path, bool] = {}

    def watch(call: Callable, args: tuple, kwargs: dict, context: InterceptorContext) -> Any:
        layer = context.module
        if context.method_name != "__call__" or layer.scope is None:
            return call(*args, **kwargs)
        path = layer.path
        calls[path] = layer
        if is_batch_norm(context):
            inputs, frozen, _ = batch_norm_arguments(layer, *args, **kwargs)
            if not frozen:
                _check_batch_norm(layer, inputs, variables, again=path in batch_norms)
            batch_norms[path] = frozen
        if is_norm(layer) and args:
            normalized_by.update({source: path for source, y in outputs if y is args[0]})
        y = call(*args, **kwargs)
        outputs.append((path, y))
        return y

    def forward(variables: Variables, x: jax.Array) -> Any:
        with nn.intercept_methods(watch):
            rngs = jax.random.key(0)
            return module.apply(
                unflatten(variables), x, train=True, rngs=rngs, mutable="batch_stats"
            )

    try:
        logits, _ = jax.eval_shape(forward, variables, x)
    except flax.errors.ModifyScopeVariableError as error:
        raise InputError(f"The model changes state outside batch_stats: {error}") from error
    if getattr(logits, "shape", ())[:1] != (_BATCH,):
        raise InputError("The model must return one array with a row for each example.")
    return calls, normalized_by, batch_norms


def _check_batch_norm(layer: Any, x: jax.Array, variables: Variables, again: bool) -> None:
    if again:
        raise _refuse(layer.path, "is one batch norm called twice. Give each call its own layer")
    if layer.axis_name is not None:
        raise _refuse(layer.path, "has an axis_name. Unset it: the policy decides what is shared")
    channel_axes = [a % x.ndim for a in jax.tree.leaves(layer.axis)]
    if x.shape[0] != _BATCH or 0 in channel_axes:
        raise _refuse(layer.path, "is a batch norm whose input's first axis is not the batch")
    stored = variables.get(("batch_stats", *layer.path, "mean"))
    if stored is None or stored.ndim != len(channel_axes):
        raise _refuse(layer.path, "is a batch norm under nn.scan or nn.vmap. Use a Python loop")


def _refuse(path: Path, reason: str) -> InputError:
    return InputError(f"The model's layer {layer_name(path)} {reason}.")
