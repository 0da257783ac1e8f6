"""The adapter for Linen models.

It intercepts the calls of an unedited model's layers, and gives them the mask of real examples, the
statistics that a policy chooses, the compute dtype and fast convolutions.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.linen.module import InterceptorContext
from jax.typing import DTypeLike

from normfed import convolution, linen, ops
from normfed.federated.adapters import linen_kinds as kinds
from normfed.federated.adapters.linen_padding import refuse_mixing
from normfed.federated.adapters.linen_survey import survey
from normfed.federated.layers import Layers
from normfed.federated.variables import (
    Path,
    Statistics,
    Variables,
    flatten,
    select,
    unflatten,
    widen,
)

# Gets a batch norm's path, the batch's moments and the running statistics. Returns the moments to
# normalize with, and the new running statistics.
Chooser = Callable[[Path, ops.Moments, ops.Moments], tuple[ops.Moments, ops.Moments]]

# Recorded moments go into a Flax collection, which unlike a closure can carry them out of nn.remat.
_RECORD = "normfed_record"


class Output(NamedTuple):
    """What one call of the model gives.

    Attributes:
      logits: the model's output.
      batch_stats: that collection after the call.
      inputs: if recorded, the moments of each batch norm's input.
      outputs: if recorded, the per-channel moments of each weight layer's and norm's output.
    """

    logits: jax.Array
    batch_stats: Variables
    inputs: Statistics
    outputs: Statistics


@dataclasses.dataclass(frozen=True, eq=False)
class Model:
    """A Linen module, with what is known about its layers. Make one with `adapt`.

    Attributes:
      module: the user's module.
      layers: its layers by role.
      example: the shape and type of one input.
      shapes: the shapes and types of its variables.
      dtype: the type that layers without one of their own compute in.
      fast_convolutions: whether `nn.Conv` runs as `normfed.convolution`.
      output_shape: the shape of one example's output.
      precision: the precision of its products, or None for JAX's setting.
    """

    module: nn.Module
    layers: Layers
    example: jax.ShapeDtypeStruct
    shapes: dict[Path, Any]
    dtype: DTypeLike | None
    fast_convolutions: bool
    output_shape: tuple[int, ...] = ()
    precision: str | None = None

    def apply(
        self,
        variables: Variables,
        x: jax.Array,
        mask: jax.Array,
        *,
        train: bool = False,
        key: jax.Array | None = None,
        choose: Chooser | None = None,
        axis_name: tuple[str, ...] | None = None,
        record: bool = False,
    ) -> Output:
        """Calls the module on a padded batch, whose real examples are those under `mask`.

        For padded sequences, the mask has the shape (batch, time).

        `choose` decides what each batch norm normalizes with, and its new running statistics.
        Without it, the model's mode decides and they stay as they are. The batch's moments also
        span the mapped axes in `axis_name`. With `record`, the output holds the layers' moments.
        """
        interceptor = _Interceptor(self, mask, train, choose, axis_name)
        precision = self.precision or jax.config.values["jax_default_matmul_precision"]
        with nn.intercept_methods(interceptor), jax.default_matmul_precision(precision):
            logits, changed = self.module.apply(
                unflatten(variables),
                x,
                train=train,
                # Flax derives every stream that the model asks for from this one key.
                rngs=jax.random.key(0) if key is None else key,
                mutable=["batch_stats", _RECORD] if record else ["batch_stats"],
            )
        flat: dict[Path, Any] = flatten(changed)
        inputs, outputs = (
            {
                key[1:-1]: value
                for key, value in flat.items()
                if (key[0], key[-1]) == (_RECORD, side)
            }
            for side in ("<input>", "<output>")
        )
        logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        return Output(logits, select(flat, "batch_stats"), inputs, outputs)


def adapt(
    module: nn.Module,
    variables: Mapping[str, Any],
    example_shape: tuple[int, ...],
    *,
    input_dtype: DTypeLike = jnp.float32,
    dtype: DTypeLike | None = None,
    fast_convolutions: bool | None = None,
    check_padding: bool = True,
    precision: str | None = None,
) -> Model:
    """Prepares a module that is called as `module(x, train=...)` for federated training.

    Args:
      module: made of Flax's layers or normfed's.
      variables: what `module.init` gives. Of parameters and statistics, only the shapes are read.
      example_shape: the shape of one input, without the batch axis.
      input_dtype: the dtype of the inputs that reach the module.
      dtype: what layers that have no `dtype` of their own compute in, such as `jnp.bfloat16`.
        Weights and statistics keep theirs.
      fast_convolutions: whether `nn.Conv` runs as `normfed.convolution`; by default on CPU.
      check_padding: whether to test that no layer mixes the examples of a batch unnoticed, which
        takes one small compilation.
      precision: a value of `jax.default_matmul_precision`, such as "highest", for the products of
        layers that have no precision of their own. By default JAX's setting applies.

    Raises:
      InputError: naming a layer that cannot be masked or aggregated exactly.
    """
    example = jax.ShapeDtypeStruct(example_shape, input_dtype)
    if fast_convolutions is None:
        fast_convolutions = jax.default_backend() == "cpu"
    shapes = jax.eval_shape(lambda variables: variables, flatten(variables))
    layers, output_shape = survey(module, shapes, example)
    model = Model(
        module, layers, example, shapes, dtype, fast_convolutions, output_shape, precision
    )
    if check_padding:
        refuse_mixing(model.apply, flatten(variables), example)
    return model


@dataclasses.dataclass(frozen=True)
class _Interceptor:
    """Stands between the model and each of its layers, for one call of `Model.apply`."""

    model: Model
    mask: jax.Array
    train: bool
    choose: Chooser | None
    axis_name: tuple[str, ...] | None

    def __call__(
        self, call: Callable, args: tuple, kwargs: dict, context: InterceptorContext
    ) -> Any:
        layer = context.module
        if not kinds.is_layer_call(context):
            return call(*args, **kwargs)
        with _fields(layer, **self._overrides(layer)):
            if kinds.is_batch_norm(context):
                y = self._batch_norm(
                    layer, call, *kinds.batch_norm_arguments(layer, *args, **kwargs)
                )
            elif kinds.mixes_examples(layer):
                y = call(*args, **kwargs | {"mask": self._mask(args[0], kwargs.get("mask"))})
            else:
                y = call(*args, **kwargs)
        watched = layer.path in self.model.layers.weights + self.model.layers.norms
        batched = isinstance(y, jax.Array) and y.ndim > 1 and len(y) == len(self.mask)
        if watched and batched and layer.is_mutable_collection(_RECORD):
            moments = ops.moments(y, tuple(range(y.ndim - 1)), mask=self._mask(y))
            layer.put_variable(_RECORD, "<output>", moments)
        return y

    def _overrides(self, layer: nn.Module) -> dict[str, Any]:
        fields: dict[str, Any] = {}
        if self.model.dtype is not None and getattr(layer, "dtype", "its own") is None:
            fields["dtype"] = self.model.dtype
        if self.model.fast_convolutions and isinstance(layer, nn.Conv):
            fields["conv_general_dilated"] = (
                layer.conv_general_dilated or convolution.conv_general_dilated
            )
        return fields

    def _mask(self, x: jax.Array, own: Any = None) -> jax.Array:
        mask = self.mask
        if x.shape[:-1][: mask.ndim] != mask.shape:  # The model has pooled over time.
            mask = mask.reshape(len(mask), -1).any(1)
        mask = mask.reshape(*mask.shape, *(1,) * (x.ndim - mask.ndim))
        return mask if own is None else mask & jnp.broadcast_to(own, x.shape).astype(bool)

    def _batch_norm(
        self, layer: Any, call: Callable, x: jax.Array, inference: bool, own_mask: Any
    ) -> jax.Array:
        if layer.path not in self.model.layers.momentum:  # The model keeps it frozen.
            with _fields(layer, use_running_average=True):
                return call(x)
        mask = self._mask(x, own_mask)
        if isinstance(layer, linen.BatchRenorm) and not inference:
            with _fields(layer, use_running_average=False):
                return call(x, mask=mask)

        channel_axes = [axis % x.ndim for axis in jax.tree.leaves(layer.axis)]
        axes = tuple(axis for axis in range(x.ndim) if axis not in channel_axes)
        batch = ops.moments(x, axes, mask=mask, axis_name=self.axis_name)
        if layer.is_mutable_collection(_RECORD):
            layer.put_variable(_RECORD, "<input>", batch)
        mean, var = (layer.get_variable("batch_stats", name) for name in ("mean", "var"))
        running = widen(ops.Moments(jnp.ones(()), mean, var))
        # A model may ask for the batch's moments even in evaluation, and then it gets them.
        if self.choose is None or not (self.train or inference):
            used = running if inference else batch
        else:
            used, running = self.choose(layer.path, batch, running)

        # The layer itself does the normalizing, in inference mode and with the chosen moments as
        # its running statistics. So all its options apply, and gradients flow through the moments.
        _put_statistics(layer, used.mean, used.var)
        with _fields(layer, use_running_average=True):
            y = call(x)
        _put_statistics(layer, running.mean.astype(mean.dtype), running.var.astype(var.dtype))
        return y


def _put_statistics(layer: nn.Module, mean: jax.Array, var: jax.Array) -> None:
    layer.put_variable("batch_stats", "mean", mean)
    layer.put_variable("batch_stats", "var", var)


@contextlib.contextmanager
def _fields(layer: nn.Module, **values: Any) -> Iterator[None]:
    """Sets a layer's fields for one call. The layer is Flax's bound copy, not the user's."""
    before = {name: getattr(layer, name) for name in values}
    vars(layer).update(values)
    try:
        yield
    finally:
        vars(layer).update(before)
