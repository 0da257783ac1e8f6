"""Refuses a Linen model in which a batch's padding would reach its real examples."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from flax.linen.module import InterceptorContext

from normfed.errors import InputError
from normfed.federated.adapters import linen_kinds as kinds
from normfed.federated.adapters.samples import sample_inputs, sample_variables
from normfed.federated.variables import Variables, layer_name

_REAL, _PADDED = 3, 7  # The examples in the test batch, without and with its padding.


def refuse_mixing(apply: Callable, variables: Variables, example: jax.ShapeDtypeStruct) -> None:
    """Calls `Model.apply` on two batches that differ only in their padding, and compares."""
    variables = sample_variables(variables)
    x, other = (sample_inputs(example, _PADDED, name) for name in ("x", "other"))
    if jnp.issubdtype(x.dtype, jnp.floating):
        other = (3 * other + 2).astype(x.dtype)
    batches = x, np.concatenate([x[:_REAL], other[_REAL:]])

    def run(variables: Variables, x: jax.Array) -> Any:
        mask = jnp.arange(_PADDED) < _REAL
        outputs = [apply(variables, x, mask, train=train) for train in (True, False)]
        return [(output.logits[:_REAL], output.batch_stats) for output in outputs]

    # The program runs twice and never again, so optimizing it would take longer than it saves.
    compiled = jax.jit(run, compiler_options={"xla_backend_optimization_level": 0})
    if not _same(*(compiled(variables, batch) for batch in batches)):
        layer = _find_culprit(run, variables, batches)
        name = "The model" if layer is None else type(layer).__name__
        if layer is not None and layer.path:
            name = f"The layer {layer_name(layer.path)} ({name})"
        cure = "Move that into a layer with `mixes_examples = True` and a `mask` argument."
        if layer is not None and kinds.mixes_examples(layer):
            cure = "It must leave out the examples whose `mask` is false."
        raise InputError(
            f"{name} mixes the examples of a batch outside a BatchNorm, so padding would change "
            f"its results. {cure}"
        )


def _find_culprit(run: Callable, variables: Variables, batches: tuple[np.ndarray, ...]) -> Any:
    """Returns the innermost module that turns equal real examples into unequal ones."""

    def calls(x: np.ndarray) -> list[tuple[nn.Module, Any, Any]]:
        found = []

        def note(call: Callable, args: tuple, kwargs: dict, context: InterceptorContext) -> Any:
            y = call(*args, **kwargs)
            # This interceptor wraps the adapter's, so batch norms are masked here as in training.
            if kinds.is_layer_call(context):
                found.append((context.module, _real_rows((args, kwargs)), _real_rows(y)))
            return y

        with nn.intercept_methods(note):
            run(variables, jnp.asarray(x))
        return found

    for (layer, inputs, outputs), (_, other_inputs, other_outputs) in zip(
        *map(calls, batches), strict=True
    ):
        if _same(inputs, other_inputs) and not _same(outputs, other_outputs):
            return layer
    return None


def _real_rows(tree: Any) -> list[jax.Array]:
    return [
        leaf[:_REAL]
        for leaf in jax.tree.leaves(tree)
        if getattr(leaf, "shape", ())[:1] == (_PADDED,) and not isinstance(leaf, jax.core.Tracer)
    ]


def _same(a: Any, b: Any) -> bool:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(
        np.allclose(np.asarray(x, float), np.asarray(y, float), 1e-4, 1e-5, equal_nan=True)
        for x, y in pairs
    )
