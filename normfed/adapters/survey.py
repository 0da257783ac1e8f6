"""Finds a model's layers by role, and refuses what the adapter could not handle exactly."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
from jax.extend.core import Jaxpr
from jaxtyping import Array, PyTree

from normfed.adapters import folds, kinds
from normfed.adapters.base import Example, Inputs
from normfed.adapters.calls import Call, Forward
from normfed.adapters.dataflow import Marks
from normfed.adapters.layers import Layers
from normfed.adapters.masks import Rows
from normfed.adapters.samples import batch_like
from normfed.adapters.variables import Path, Variables, layer_name, select, without_kept
from normfed.config.rules import Rules
from normfed.errors import InputError

# No other axis is likely to be a multiple of this prime, so an axis that is one holds the batch.
_BATCH = 131


class Activations(NamedTuple):
    """What the interceptor must know about the layers' inputs and outputs.

    Attributes:
      rows: where a layer has the examples, if that is not simply on the first axis.
      channels: the number of output channels of each layer whose output can be recorded.
    """

    rows: Mapping[Path, Rows] = {}
    channels: Mapping[Path, int] = {}


def survey(
    forward: Forward,
    variables: Variables,
    example: Example,
    aliases: Mapping[Path, tuple[Path, ...]],
    rules: Rules,
) -> tuple[Layers, tuple[int, ...], Activations]:
    """Returns the layers, the shape of one example's output, and how the activations are laid out.

    It only traces the model, unless that folds the batch with another axis.
    """
    seen, again = _Watcher(), _Watcher()
    jaxpr, output = _trace(forward, variables, example, seen)
    _trace(forward, variables, example, again)
    for path in seen.frozen.keys() - again.frozen.keys():
        raise _refuse(path, "is a batch norm under nn.jit inside a transform. Remove nn.jit")
    spectral = [path for path, layer in seen.calls.items() if kinds.is_spectral_norm(layer)]
    iterated = tuple(
        key
        for key in select(variables, "batch_stats")
        if key[1:-1] in spectral or (key[-2] == "batch_stats" and key[1:-2] in spectral)
    )
    for key in select(without_kept(variables), "batch_stats"):
        if key[1:-1] in seen.calls and key[1:-1] not in seen.frozen and key not in iterated:
            raise _refuse(
                key[1:-1],
                f"keeps {key[-1]!r} in batch_stats, but is no BatchNorm of Flax or normfed",
            )

    norms = tuple(path for path in seen.calls if path in seen.norms)
    owners = dict.fromkeys(key[1:-1] for key in select(variables, "params"))
    weights = tuple(path for path in seen.calls | owners if path in owners and path not in norms)
    updating = {path: seen.calls[path] for path, frozen in seen.frozen.items() if not frozen}
    followed, runs = seen.marks.normalized_by(jaxpr), seen.marks.runs(jaxpr)
    for path in updating:
        if any(("batch_stats", *path, name) not in variables for name in ("mean", "var")):
            raise _refuse(path, "shares its running statistics with another. Share the whole layer")
    # Scaling a kernel that two layers share also changes the other one.
    sharing = _layers_that_share(seen, aliases)
    linear = [path for path in weights if path not in seen.nonlinear | sharing]
    batch_only = {path for path in norms if kinds.mixes_examples(seen.calls[path])}
    head = tuple(path for path in weights if path in seen.calls)[-1:]
    if rules.adapter_follows_model:
        head = _head(seen, {*weights, *sharing} - seen.norms)
        if updating:
            batch_only |= _using_the_batch(forward, variables, example) & updating.keys()
    times = {path: runs["input", path].times for path in updating}
    stacked = {p: variables["batch_stats", *p, "mean"].size // seen.sizes[p] for p in updating}
    layers = Layers(
        weights=weights,
        norms=norms,
        momentum={path: layer.momentum for path, layer in updating.items()},
        renormalized=tuple(path for path, layer in updating.items() if kinds.is_renorm(layer)),
        normalized_by={path: followed[path] for path in linear if path in followed},
        batch_only=tuple(path for path in norms if path in batch_only),
        one_value_per_example=tuple(dict.fromkeys(seen.one_value_per_example)),
        head=head,
        stacked={path: count for path, count in stacked.items() if count > 1},
        reused={p: times[p] // stacked[p] for p in updating if times[p] > stacked[p]},
        iterated=iterated,
        aliases=aliases,
    )

    recorded = {
        path: shape
        for path, shape in seen.outputs.items()
        if path in weights + norms and runs["output", path].is_plain and shape[0] % _BATCH == 0
    }
    rows = {path: Rows(inner=shape[0] // _BATCH) for path, shape in recorded.items()} | seen.rows
    if folded := {path: each for path, each in rows.items() if each.inner > 1}:
        rows = {path: each for path, each in rows.items() if path not in folded}
        rows |= folds.unfold(forward, variables, example, folded)
    for path in seen.rows.keys() - rows.keys():
        raise _refuse(path, "gets the batch folded into rows that do not each follow one example")
    channels = {
        path: shape[-1] for path, shape in recorded.items() if path in rows and rows[path].axis == 0
    }
    return layers, output.shape[1:], Activations(rows, channels)


@dataclasses.dataclass
class _Watcher:
    """An interceptor that notes what the model calls.

    Attributes:
      calls: each module that was called, in order.
      order: the same, with each of a module's calls, and those of an embedding as the output layer.
      wrappers: for each layer inside a weight norm or a spectral norm, that wrapper.
      norms: those that are norms.
      nonlinear: those that ran any method besides that of a known linear layer.
      frozen: for each batch norm, whether the model keeps it in inference mode while training.
      sizes: for each batch norm, the size of the running mean that one call works with.
      rows: where each norm over the batch has the examples. Any fold is still taken to be inner.
      outputs: the shape of each module's last output.
      one_value_per_example: as in `Layers`.
      marks: on the outputs of linear layers, and on the inputs of scale-invariant norms.
    """

    calls: dict[Path, Any] = dataclasses.field(default_factory=dict)
    order: list[Path] = dataclasses.field(default_factory=list)
    wrappers: dict[Path, Path] = dataclasses.field(default_factory=dict)
    norms: set[Path] = dataclasses.field(default_factory=set)
    nonlinear: set[Path] = dataclasses.field(default_factory=set)
    frozen: dict[Path, bool] = dataclasses.field(default_factory=dict)
    sizes: dict[Path, int] = dataclasses.field(default_factory=dict)
    rows: dict[Path, Rows] = dataclasses.field(default_factory=dict)
    outputs: dict[Path, tuple[int, ...]] = dataclasses.field(default_factory=dict)
    one_value_per_example: list[Path] = dataclasses.field(default_factory=list)
    marks: Marks = dataclasses.field(default_factory=Marks)

    def __call__(self, call: Call) -> PyTree[Array]:
        layer, path, args = call.layer, call.path, call.args
        if call.is_main:
            self.calls[path] = layer
            if kinds.is_norm(layer):
                self.norms.add(path)
        if call.is_main or call.method.__name__ == "attend":
            self.order.append(path)
        if not kinds.is_linear(call):
            self.nonlinear.add(path)
        if not call.is_main:
            return call.unchanged()

        fields = {}
        if kinds.is_batch_norm(call):
            self._note_batch_norm(call)
            fields = {"axis_name": None, "axis_index_groups": None}
        elif kinds.mixes_examples(layer):
            if not kinds.takes_mask(layer):
                raise _refuse(path, "has mixes_examples = True, so it must take `mask=None` too")
            self._note_rows(call)
        if kinds.is_scale_invariant(call) and args and not self.frozen.get(path):
            args = self.marks.norm_input(path, args[0]), *args[1:]
        before = len(self.order)
        with call.fields(**fields):
            y = call.proceed(*args, **call.kwargs)
        if kinds.normalizes_weights(layer):
            self.wrappers |= dict.fromkeys(self.order[before:], path)
            self.nonlinear.update(self.order[before:])
        if isinstance(y, jax.Array) and y.ndim > 1 and y.size:
            self.outputs[path] = y.shape
            self.marks.count(("output", path), y)
        return self.marks.layer_output(path, y) if kinds.is_linear(call) else y

    def _note_batch_norm(self, call: Call) -> None:
        path, frozen = call.path, kinds.is_in_inference(call)
        if self.frozen.setdefault(path, frozen) != frozen:
            raise _refuse(
                path, "is one batch norm called in both modes. Give each call its own layer"
            )
        if frozen:
            return
        if call.get("mean") is None:
            raise _refuse(path, "is a batch norm under a transform that leaves out batch_stats")
        if any(map(_is_bound, jax.tree.leaves(call.layer.axis_name))):
            raise _refuse(
                path,
                "has the axis_name of a vmap inside the model. Give it the whole array instead",
            )
        self._note_rows(call)
        self.sizes[path] = call.get("mean").size
        self.marks.count(("input", path), call.x)

    def _note_rows(self, call: Call) -> None:
        path, shape, channels = call.path, call.x.shape, kinds.channel_axes(call)
        axes = [a for a, size in enumerate(shape) if size % _BATCH == 0 and a not in channels]
        if not axes:
            raise _refuse(path, "normalizes over the batch, but no axis of its input is the batch")
        rows = Rows(axes[0], inner=shape[axes[0]] // _BATCH)
        if self.rows.setdefault(path, rows) != rows:
            raise _refuse(
                path, "is called on batches that are laid out differently. Give each its own layer"
            )
        if math.prod(shape) == _BATCH * math.prod(shape[axis] for axis in channels):
            self.one_value_per_example.append(path)


def _layers_that_share(seen: _Watcher, aliases: Mapping[Path, tuple[Path, ...]]) -> set[Path]:
    """The layers that hold a variable of another. A layer with two names is called by its first."""
    holders = ({p[:-1] for p in (path, *others)} for path, others in aliases.items())
    called = (paths & set(seen.order) for paths in holders)
    return {path for paths in called if len(paths) > 1 for path in paths}


def _head(seen: _Watcher, weights: set[Path]) -> tuple[Path, ...]:
    last = [path for path in seen.order if path in weights][-1:]
    return (*last, *(seen.wrappers[path] for path in last if seen.wrappers.get(path) in weights))


def _using_the_batch(forward: Forward, variables: Variables, example: Example) -> set[Path]:
    """The batch norms that the model asks for the batch's moments even in evaluation."""
    found = set()

    def watch(call: Call) -> PyTree[Array]:
        if kinds.is_batch_norm(call) and not kinds.is_in_inference(call):
            found.add(call.path)
        return call.x if kinds.is_batch_norm(call) else call.unchanged()

    def run(variables: Variables, x: Inputs) -> Array:
        return forward(variables, x, False, jax.random.key(0), watch)[0]

    jax.eval_shape(run, variables, batch_like(example, _BATCH))
    return found


def _trace(
    forward: Forward, variables: Variables, example: Example, watcher: _Watcher
) -> tuple[Jaxpr, jax.ShapeDtypeStruct]:
    """Returns the jaxpr of one call in training mode, and the shape of its output."""

    def run(variables: Variables, x: Inputs) -> Array:
        return forward(variables, x, True, jax.random.key(0), watcher)[0]

    x = batch_like(example, _BATCH)
    traced, output = jax.make_jaxpr(run, return_shape=True)(variables, x)
    if getattr(output, "shape", ())[:1] != (_BATCH,):
        raise InputError("The model must return one array with a row for each example.")
    return traced.jaxpr, output


def _is_bound(axis_name: str) -> bool:
    try:
        jax.lax.axis_size(axis_name)
    except NameError:
        return False
    return True


def _refuse(path: Path, reason: str) -> InputError:
    return InputError(f"The model's layer {layer_name(path)} {reason}.")
