"""Makes a `Model` of a Linen or an NNX module.

normfed intercepts the calls of a model's layers. A batch norm that

- has an `axis_name` for `pmap` trains on the client's whole batch, since only the policy shares
  statistics between clients;
- is under Flax's `scan`, `vmap`, `remat` or `jit` has statistics for each layer of a stack;
- is called several times trains as in Flax, and a policy that measures statistics pools the calls;
- gets the batch folded with time, or time first, trains on the real examples' rows;
- the model keeps in inference mode keeps its statistics frozen.

What could not be done exactly is refused by the layer's name:

- one batch norm called in both modes, or on different layouts: use a layer for each call;
- a batch norm with the `axis_name` of a `vmap` inside the model: give it the whole array;
- a batch norm under one of JAX's own transforms, which loses its statistics: use Flax's;
- any changing variable but a batch norm's or `SpectralNorm`'s: subclass Flax's `BatchNorm`;
- two batch norms that share their running statistics: share the whole layer;
- random numbers in evaluation, other than dropout's: draw them only in training;
- anything else that mixes a batch's examples: set `mixes_examples = True`, and take `mask=`.

Other layers and variables:

- `WeightNorm` and `SpectralNorm` train their raw kernels, and the server averages the latter's `u`.
- A variable that NNX layers share is one variable, which any of its paths names.
- Constants stay as they are, and what the model passes to `sow` in training is not kept.
- Half-precision parameters keep their type, and within a round are stepped and summed in float32.
  If bfloat16 would change the type of a loop's carry, the layers hand on float32.
- Layers under `scan` or `vmap` have no diagnostics of their outputs.
- `ConvTranspose` works, but has no fast form on CPU.
"""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax.nnx import Module as NNXModule
from jax.typing import DTypeLike
from jaxtyping import Array, PyTree

from normfed.adapters import linen, nnx, padding
from normfed.adapters.base import Chooser, Example, Inputs, Mask, Output
from normfed.adapters.calls import Around, Framework
from normfed.adapters.interceptor import Pass
from normfed.adapters.layers import Layers
from normfed.adapters.samples import batch_like
from normfed.adapters.survey import Activations, survey
from normfed.adapters.variables import Nested, Shapes, Variables, select
from normfed.config.rules import CURRENT, Rules
from normfed.errors import InputError

Module = nn.Module | NNXModule | linen.Wrapper


@dataclasses.dataclass(frozen=True, eq=False)
class AdaptedModel:
    """A Flax module, with what is known about its layers. Make one with `adapt`.

    Attributes:
      module: the user's module.
      layers: its layers by role.
      example: the shape and type of one input, or a dict of them.
      shapes: the shapes and types of its variables.
      dtype: the type that layers without one of their own compute in.
      fast_convolutions: whether Flax's `Conv` runs as `normfed.convolution`.
      output_shape: the shape of one example's output.
      precision: the precision of its products, or None for JAX's setting.
      activations: where its layers have the examples and the channels.
      rules: those that it was adapted by.
      keeps_types: whether a layer that computes in `dtype` gives its output in the type that it
        would have had without.
    """

    module: Module
    layers: Layers
    example: Example
    shapes: Shapes
    dtype: DTypeLike | None
    fast_convolutions: bool
    output_shape: tuple[int, ...] = ()
    precision: str | None = None
    activations: Activations = Activations()  # noqa: RUF009
    rules: Rules = CURRENT
    keeps_types: bool = False

    def apply(
        self,
        variables: Variables,
        x: Inputs,
        mask: Mask,
        *,
        train: bool = False,
        key: jax.Array | None = None,
        choose: Chooser | None = None,
        axis_name: tuple[str, ...] | None = None,
        record: bool = False,
    ) -> Output:
        """Calls the module on a padded batch. `base.Model.apply` explains the arguments."""
        return self.forward(variables, x, mask, train, key, choose, axis_name, record)[0]

    def forward(
        self,
        variables: Variables,
        x: Inputs,
        mask: Mask,
        train: bool,
        key: jax.Array | None = None,
        choose: Chooser | None = None,
        axis_name: tuple[str, ...] | None = None,
        record: bool = False,
        around: Around | None = None,
    ) -> tuple[Output, Variables]:
        """`apply`, which also returns the variables after the call. `around` wraps each layer."""
        settings = (
            self.layers,
            self.activations,
            self.dtype,
            self.keeps_types,
            self.fast_convolutions,
        )
        this_pass = Pass(*settings, variables, mask, train, choose, axis_name, record)
        interceptor = functools.partial(around, this_pass) if around else this_pass
        key = jax.random.key(0) if key is None else key
        precision = self.precision or jax.config.values["jax_default_matmul_precision"]
        with jax.default_matmul_precision(precision):
            logits, after = _framework_of(self.module).forward(
                self.module, self.rules, variables | this_pass.notes(), x, train, key, interceptor
            )
        logits = logits.astype(jnp.promote_types(logits.dtype, jnp.float32))
        inputs, outputs = (this_pass.records(side, after) for side in ("input", "output"))
        after = {name: value for name, value in after.items() if name in variables}
        return Output(logits, select(after, "batch_stats"), inputs, outputs), after

    def flatten(self, variables: PyTree[Array]) -> Variables:
        """The flat form of Linen's variables, or of an NNX module or its state."""
        return _framework_of(self.module).flatten(self.module, variables)

    def unflatten(self, variables: Variables | Shapes) -> Nested:
        """Linen's variables, or for NNX the dict that `nnx.update` takes."""
        return _framework_of(self.module).unflatten(self.module, variables)

    def for_evaluation(self, variables: PyTree[Array]) -> Module:
        """A new NNX module that holds these variables, or the Linen module to apply to them."""
        if isinstance(self.module, NNXModule):
            return nnx.for_evaluation(self.module, self.rules, variables)
        x = batch_like(self.example, 2)
        return linen.for_evaluation(self.module, self.rules, self.unflatten(self.shapes), x)


def adapt(
    module: Module,
    variables: PyTree[Array],
    example_shape: tuple[int, ...] | Mapping[str, tuple[int, ...]],
    *,
    input_dtype: DTypeLike | Mapping[str, DTypeLike] = jnp.float32,
    dtype: DTypeLike | None = None,
    fast_convolutions: bool | None = None,
    check_padding: bool = True,
    precision: str | None = None,
    rules: Rules = CURRENT,
) -> AdaptedModel:
    """Prepares a module for federated training.

    Args:
      module: made of Flax's layers or normfed's. A Linen module is called as
        `module(x, train=...)`. An NNX module is called as `module(x)`, after `train()` or `eval()`.
      variables: what `module.init` gives, or `nnx.state(module)`. Of parameters and statistics,
        only the shapes are read.
      example_shape: the shape of one input, without the batch axis. If the module takes a dict of
        arrays, it is a dict of their shapes.
      input_dtype: the dtype of the inputs that reach the module. For a dict it may be a dict, in
        which float32 can be left out.
      dtype: what layers that have no `dtype` of their own compute in, such as `jnp.bfloat16`.
        Weights and statistics keep theirs.
      fast_convolutions: whether Flax's `Conv` runs as `normfed.convolution`; by default on CPU.
      check_padding: whether to test that no layer mixes the examples of a batch unnoticed, which
        takes one small compilation.
      precision: a value of `jax.default_matmul_precision`, such as "highest", for the products of
        layers that have no precision of their own. By default JAX's setting applies.
      rules: leave them as they are, unless you rebuild the model of a stored run.

    Raises:
      InputError: naming a layer that cannot be masked or aggregated exactly.
    """
    framework, example = _framework_of(module), _as_example(example_shape, input_dtype)
    if fast_convolutions is None:
        fast_convolutions = jax.default_backend() == "cpu"
    flat = framework.flatten(module, variables)
    if isinstance(module, NNXModule):
        for key in sorted(flat.keys() ^ nnx.flatten(module, module).keys()):
            raise InputError(f"The variables and the module's state differ at {'/'.join(key[1:])}.")
    shapes = jax.eval_shape(lambda variables: variables, flat)
    forward = functools.partial(framework.forward, module, rules)
    aliases = framework.aliases(module) if rules.adapter_follows_model else {}
    layers, output_shape, activations = survey(forward, flat, example, aliases, rules)
    settings = dtype, fast_convolutions, output_shape, precision, activations, rules
    model = AdaptedModel(module, layers, example, shapes, *settings)
    on_the_batch = [path for path in layers.batch_only if path in layers.momentum]
    if on_the_batch and isinstance(module, nn.Module):
        x = batch_like(example, 2)
        linen.check_uses_batch(module, on_the_batch[0], model.unflatten(shapes), x)
    if dtype is not None and not _types_agree(model):
        model = dataclasses.replace(model, keeps_types=True)
    if check_padding:
        padding.check(model.forward, layers, flat, example, rules)
    return model


def _types_agree(model: AdaptedModel) -> bool:
    """A `scan` or a `cond` raises if a layer's narrower output changes the type of its own."""
    x, mask = batch_like(model.example, 2), jax.ShapeDtypeStruct((2,), bool)
    try:
        for train in True, False:
            jax.eval_shape(functools.partial(model.apply, train=train), model.shapes, x, mask)
    except TypeError:
        return False
    return True


def _framework_of(module: object) -> Framework[Any]:
    if isinstance(module, NNXModule):
        return nnx
    if isinstance(module, nn.Module | linen.Wrapper):
        return linen
    raise InputError(f"model must be an instance of a Linen module or an NNX module: {module!r}.")


def _as_example(
    shape: tuple[int, ...] | Mapping[str, tuple[int, ...]],
    dtype: DTypeLike | Mapping[str, DTypeLike],
) -> Example:
    dtypes = dtype if isinstance(dtype, Mapping) else None
    if dtypes is not None and not (isinstance(shape, Mapping) and dtypes.keys() <= shape.keys()):
        raise InputError(f"input_dtype has the keys {list(dtypes)}, so example_shape needs them.")
    if not isinstance(shape, Mapping):
        return jax.ShapeDtypeStruct(shape, dtype)
    return {
        name: _as_example(each, dtype if dtypes is None else dtypes.get(name, jnp.float32))
        for name, each in shape.items()
    }
