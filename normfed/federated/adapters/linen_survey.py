"""Finds a Linen model's layers by role, and refuses what the adapter could not handle exactly."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import flax.errors
import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext

from normfed import linen
from normfed.errors import InputError
from normfed.federated.adapters import linen_kinds as kinds
from normfed.federated.adapters.dataflow import Marks
from normfed.federated.layers import Layers
from normfed.federated.variables import Path, Variables, layer_name, select, unflatten

_BATCH = 131  # No other axis is likely to have this size, so an axis that has it is the batch.


def survey(
    module: nn.Module, variables: Variables, example: jax.ShapeDtypeStruct
) -> tuple[Layers, tuple[int, ...]]:
    """Returns the layers and the shape of one example's output. It traces, and computes nothing."""
    x = jax.ShapeDtypeStruct((_BATCH, *example.shape), example.dtype)
    seen, again = _Watcher(variables), _Watcher(variables)
    jaxpr, output = _trace(module, variables, x, seen)
    # `nn.jit` traces its module once and then replays it, out of any interceptor's reach.
    _trace(module, variables, x, again)
    for path in seen.frozen.keys() - again.frozen.keys():
        raise _refuse(path, "is a batch norm under nn.jit. Remove nn.jit: the round is compiled")
    for key in select(variables, "batch_stats"):
        if key[1:-1] not in seen.frozen:
            raise _refuse(
                key[1:-1],
                f"keeps {key[-1]!r} in batch_stats, but is no BatchNorm of Flax or normfed that "
                "the model calls in training",
            )

    norms = tuple(path for path, layer in seen.calls.items() if kinds.is_norm(layer))
    owners = dict.fromkeys(key[1:-1] for key in select(variables, "params"))
    weights = tuple(path for path in seen.calls | owners if path in owners and path not in norms)
    updating = {path: seen.calls[path] for path, frozen in seen.frozen.items() if not frozen}
    followed = seen.marks.normalized_by(jaxpr)
    linear = [path for path in weights if path not in seen.nonlinear]
    layers = Layers(
        weights=weights,
        norms=norms,
        momentum={path: layer.momentum for path, layer in updating.items()},
        renormalized=tuple(p for p, m in updating.items() if isinstance(m, linen.BatchRenorm)),
        normalized_by={path: followed[path] for path in linear if path in followed},
        batch_only=tuple(path for path in norms if kinds.mixes_examples(seen.calls[path])),
        one_value_per_example=tuple(seen.one_value_per_example),
        head=tuple(path for path in weights if path in seen.calls)[-1:],
    )
    return layers, output.shape[1:]


@dataclasses.dataclass
class _Watcher:
    """An interceptor that notes what the model calls.

    Attributes:
      variables: the shapes of the model's variables.
      calls: each module that was called, in order.
      frozen: for each batch norm, whether the model keeps it in inference mode while training.
      nonlinear: the modules that ran any method besides that of a known linear layer.
      one_value_per_example: as in `Layers`.
      marks: on the outputs of linear layers, and on the inputs of scale-invariant norms.
    """

    variables: Variables
    calls: dict[Path, Any] = dataclasses.field(default_factory=dict)
    frozen: dict[Path, bool] = dataclasses.field(default_factory=dict)
    nonlinear: set[Path] = dataclasses.field(default_factory=set)
    one_value_per_example: list[Path] = dataclasses.field(default_factory=list)
    marks: Marks = dataclasses.field(default_factory=Marks)

    def __call__(
        self, call: Callable, args: tuple, kwargs: dict, context: InterceptorContext
    ) -> Any:
        layer = context.module
        if layer.scope is None or context.method_name == "setup":
            return call(*args, **kwargs)
        path = layer.path
        if not kinds.is_linear(context):
            self.nonlinear.add(path)
        if not kinds.is_layer_call(context):
            return call(*args, **kwargs)

        self.calls[path] = layer
        if kinds.is_batch_norm(context):
            x, frozen, _ = kinds.batch_norm_arguments(layer, *args, **kwargs)
            self._note_batch_norm(layer, x, frozen)
        elif kinds.mixes_examples(layer):
            if not kinds.takes_mask(layer):
                raise _refuse(path, "has mixes_examples = True, so it must take `mask=None` too")
            if args and args[0].ndim == 2:
                self.one_value_per_example.append(path)
        if kinds.is_scale_invariant(context) and args and not self.frozen.get(path):
            args = self.marks.norm_input(path, args[0]), *args[1:]
        y = call(*args, **kwargs)
        return self.marks.layer_output(path, y) if kinds.is_linear(context) else y

    def _note_batch_norm(self, layer: Any, x: jax.Array, frozen: bool) -> None:
        path = layer.path
        if path in self.frozen and not (frozen and self.frozen[path]):
            raise _refuse(path, "is one batch norm called twice. Give each call its own layer")
        self.frozen[path] = frozen
        if frozen:
            return
        if layer.axis_name is not None:
            raise _refuse(path, "has an axis_name. Unset it: the policy decides what is shared")
        channel_axes = [axis % x.ndim for axis in jax.tree.leaves(layer.axis)]
        if x.shape[0] != _BATCH or 0 in channel_axes:
            raise _refuse(path, "is a batch norm whose input's first axis is not the batch")
        stored = self.variables.get(("batch_stats", *path, "mean"))
        if stored is None or stored.ndim != len(channel_axes):
            raise _refuse(path, "is a batch norm under nn.scan or nn.vmap. Use a Python loop")
        if math.prod(x.shape[1:]) == math.prod(stored.shape):
            self.one_value_per_example.append(path)


def _trace(
    module: nn.Module, variables: Variables, x: jax.ShapeDtypeStruct, watcher: _Watcher
) -> tuple[Any, jax.ShapeDtypeStruct]:
    """Returns the jaxpr of one call in training mode, and the shape of its output."""

    def forward(variables: Variables, x: jax.Array) -> Any:
        with nn.intercept_methods(watcher):
            rngs = jax.random.key(0)
            return module.apply(
                unflatten(variables), x, train=True, rngs=rngs, mutable="batch_stats"
            )

    try:
        traced, (output, _) = jax.make_jaxpr(forward, return_shape=True)(variables, x)
    except flax.errors.ModifyScopeVariableError as error:
        raise InputError(f"The model changes state outside batch_stats: {error}") from error
    if getattr(output, "shape", ())[:1] != (_BATCH,):
        raise InputError("The model must return one array with a row for each example.")
    return traced.jaxpr, output


def _refuse(path: Path, reason: str) -> InputError:
    return InputError(f"The model's layer {layer_name(path)} {reason}.")
