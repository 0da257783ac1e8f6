"""Gives an unedited model's layers the mask of real examples, the statistics that a policy chooses,
the compute dtype and fast convolutions.

A closure cannot carry a value into one step of a `scan`, or out of a `remat`. So the interceptor
keeps *notes*: further variables in a layer's `batch_stats`, which go wherever its statistics go.
"""

import dataclasses
from collections.abc import Collection
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from normfed import convolution, ops
from normfed.adapters import kinds, masks
from normfed.adapters.base import Chooser
from normfed.adapters.calls import Call
from normfed.adapters.layers import Layers
from normfed.adapters.survey import Activations
from normfed.adapters.variables import Path, Statistics, Variables, layer_name, widen
from normfed.convolution import dense
from normfed.errors import InputError

_INDEX = "<index>"  # The position of each of a stacked layer's channels in the whole stack.
_CALLS = "<calls>"  # How often a reused layer has been called.
_RECORDS = {
    side: tuple(f"<{side} {field}>" for field in ops.Moments._fields)
    for side in ("input", "output")
}


@dataclasses.dataclass(frozen=True)
class Pass:
    """Stands between the model and each of its layers, for one call of `Model.apply`."""

    layers: Layers
    activations: Activations
    dtype: DTypeLike | None
    keeps_types: bool
    fast_convolutions: bool
    variables: Variables
    mask: jax.Array
    train: bool
    choose: Chooser | None
    axis_name: tuple[str, ...] | None
    record: bool
    recorded: dict[tuple[str, Path], None] = dataclasses.field(default_factory=dict)

    def notes(self) -> Variables:
        """The notes before the pass."""
        notes = {}
        for path in self.layers.momentum:
            like = widen(self._stored_mean(path))
            if path in self.layers.stacked:
                notes[*path, _INDEX] = jnp.arange(like.size).reshape(like.shape)
            names = [_CALLS] if path in self.layers.reused else []
            names += _RECORDS["input"] if self.record else ()
            notes |= {(*path, name): jnp.zeros_like(like) for name in names}
        for path, count in self.activations.channels.items() if self.record else ():
            notes |= {(*path, name): jnp.zeros(count) for name in _RECORDS["output"]}
        return {("batch_stats", *key): value for key, value in notes.items()}

    def records(self, side: str, after: Variables) -> Statistics:
        """The moments of the layers' "input" or "output", from the variables after the pass."""
        return {
            path: ops.Moments(*(after["batch_stats", *path, name] for name in _RECORDS[side]))
            for recorded_side, path in self.recorded
            if recorded_side == side
        }

    def __call__(self, call: Call) -> PyTree[Array]:
        if not call.is_main:
            return call.unchanged()
        overrides = self._overrides(call)
        with call.fields(**overrides):
            if kinds.is_batch_norm(call):
                y = self._batch_norm(call)
            elif kinds.mixes_examples(call.layer):
                y = call.proceed(*call.args, **call.kwargs | {"mask": self._input_mask(call)})
            else:
                y = call.unchanged()
        if self.keeps_types and "dtype" in overrides:
            inputs = jax.tree.leaves((call.args, call.kwargs))[0]
            y = y.astype(jnp.promote_types(inputs.dtype, call.layer.param_dtype))
        if self.record:
            self._record_output(call, y)
        return y

    def _overrides(self, call: Call) -> dict[str, object]:
        layer = call.layer
        fields: dict[str, object] = {}
        may_narrow = self.dtype is not None and (
            kinds.is_known(call.method) or not self.keeps_types
        )
        if may_narrow and getattr(layer, "dtype", "its own") is None:
            fields["dtype"] = self.dtype
        if self.fast_convolutions and isinstance(layer, nn.Conv | nnx.Conv):
            is_stock = layer.conv_general_dilated in (None, lax.conv_general_dilated)
            if is_stock and getattr(layer, "preferred_element_type", None) is None:
                fields["conv_general_dilated"] = _fast_convolution
        is_dense = self.fast_convolutions and isinstance(layer, nn.Dense | nnx.Linear)
        if is_dense and layer.dot_general in (None, lax.dot_general):
            fields["dot_general"] = dense.dot_general
        if isinstance(layer, nnx.BatchNorm):
            # In inference mode it would round the chosen moments to its dtype.
            fields["promote_dtype"] = lambda arrays, **_: arrays
        return fields

    def _batch_norm(self, call: Call) -> jax.Array:
        layer, path, x, inference = call.layer, call.path, call.x, kinds.is_in_inference(call)
        if path not in self.layers.momentum:  # The model keeps it frozen.
            with call.fields(use_running_average=True):
                return call.proceed(x)
        # The layer's own `axis_name` joins the devices that share a batch. A client has all of its
        # batch, and the policy decides what is shared between clients.
        mask = self._input_mask(call)
        if kinds.is_renorm(layer) and not inference:
            with call.fields(use_running_average=False, axis_name=None, axis_index_groups=None):
                return call.proceed(x, mask=mask)

        mean, var = call.get("mean"), call.get("var")
        axes = tuple(axis for axis in range(x.ndim) if axis not in kinds.channel_axes(call))
        batch = ops.moments(x, axes, mask=mask, axis_name=self.axis_name)
        batch = jax.tree.map(lambda values: values.reshape(mean.shape), batch)
        if self.record:
            self._record_input(call, batch)
        running = widen(ops.Moments(jnp.ones(()), mean, var))
        # A model may ask for the batch's moments even in evaluation, and then it gets them.
        if self.choose is None or not (self.train or inference):
            used = running if inference else batch
        else:
            used, running = self._ask(self.choose, call, batch, running)

        # The layer itself does the normalizing, in inference mode and with the chosen moments as
        # its running statistics. So all its options apply, and gradients flow through the moments.
        _put(call, ("mean", "var"), used[1:])
        with call.fields(use_running_average=True, axis_name=None, axis_index_groups=None):
            y = call.proceed(x)
        _put(
            call, ("mean", "var"), (running.mean.astype(mean.dtype), running.var.astype(var.dtype))
        )
        return y

    def _ask(
        self, choose: Chooser, call: Call, batch: ops.Moments, running: ops.Moments
    ) -> tuple[ops.Moments, ops.Moments]:
        if call.path in self.layers.reused:
            call.put(_CALLS, call.get(_CALLS) + 1)
            running = running._replace(count=call.get(_CALLS).ravel()[0])
        if call.path not in self.layers.stacked:
            return choose(call.path, batch, running)

        # The policy has its values for the whole stack. So it is shown this layer's moments at
        # their place in a stack, and only that place of its answer is used.
        index, stack = call.get(_INDEX), self._stored_mean(call.path)

        def in_stack(values: jax.Array) -> jax.Array:
            filled = jnp.full(stack.size, values.mean())
            return filled.at[index].set(values).reshape(stack.shape) if values.ndim else values

        def own(values: jax.Array) -> jax.Array:
            return jnp.broadcast_to(values, stack.shape).ravel()[index]

        return jax.tree.map(own, choose(call.path, *jax.tree.map(in_stack, (batch, running))))

    def _stored_mean(self, path: Path) -> jax.Array:
        return self.variables["batch_stats", *path, "mean"]

    def _input_mask(self, call: Call) -> jax.Array:
        """The real values of the input of a norm over the batch."""
        shape, own = call.x.shape, call.kwargs.get("mask")
        rows = self.activations.rows.get(call.path, masks.Rows())
        mask = masks.spread(self.mask, shape, rows, kinds.channel_axes(call))
        if mask is None and own is None:
            raise InputError(
                f"The model's layer {layer_name(call.path)} normalizes over the batch, but no axis "
                f"of its input {shape} has the {self.mask.shape[1]} time steps, so it is unknown "
                "which values are padding. Pass it a `mask`, or use a norm such as layer."
            )
        if mask is None:  # The model's own mask has the time steps, and ours only the examples.
            mask = masks.spread(self.mask.any(1), shape, rows, ())
        assert mask is not None
        return mask if own is None else mask & jnp.broadcast_to(own, shape).astype(bool)

    def _record_input(self, call: Call, moments: ops.Moments) -> None:
        if call.path in self.layers.reused:
            before = ops.Moments(*map(call.get, _RECORDS["input"]))
            pooled = ops.pool_moments(jax.tree.map(lambda *x: jnp.stack(x), before, moments))
            moments = jax.tree.map(lambda x, like: x.astype(like.dtype), pooled, before)
        self._write("input", call, moments)

    def _record_output(self, call: Call, y: object) -> None:
        """Of a layer that is called several times, the last output counts."""
        channels = self.activations.channels.get(call.path)
        if not isinstance(y, jax.Array) or y.ndim < 2 or y.shape[-1] != channels:
            return
        if len(y) % len(self.mask) == 0:
            mask = masks.spread(self.mask, y.shape, self.activations.rows[call.path], [y.ndim - 1])
            if mask is not None:
                self._write("output", call, ops.moments(y, tuple(range(y.ndim - 1)), mask=mask))

    def _write(self, side: str, call: Call, moments: ops.Moments) -> None:
        if call.get(_RECORDS[side][0]) is not None:
            _put(call, _RECORDS[side], moments)
            self.recorded[side, call.path] = None


def _put(call: Call, names: Collection[str], values: Collection[jax.Array]) -> None:
    for name, value in zip(names, values, strict=True):
        call.put(name, value)


def _fast_convolution(*args: Any, out_sharding: object = None, **kwargs: Any) -> jax.Array:
    """NNX also passes a sharding, which means nothing on a client's one device."""
    return convolution.conv_general_dilated(*args, **kwargs)
