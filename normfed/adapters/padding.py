"""Runs a model on made-up values, to refuse what its trace does not show: padding that would reach
the real examples, state that would be lost, and predictions that depend on chance."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from normfed.adapters import kinds
from normfed.adapters.base import Example, Inputs
from normfed.adapters.calls import Around, Call, Interceptor
from normfed.adapters.layers import Layers
from normfed.adapters.samples import QUICK_COMPILATION, sample_inputs, sample_variables
from normfed.adapters.variables import Variables, layer_name
from normfed.config.rules import Rules
from normfed.errors import InputError

_REAL, _PADDED = 3, 7  # The examples in the test batch, without and with its padding.


def check(
    forward: Callable, layers: Layers, variables: Variables, example: Example, rules: Rules
) -> None:
    """Calls `AdaptedModel.forward` on two batches that differ only in their padding."""
    variables = sample_variables(variables)
    x, other = (sample_inputs(example, _PADDED, name) for name in ("x", "other"))
    batches = x, jax.tree.map(_with_other_padding, x, other)

    def run(
        variables: Variables, x: Inputs, seed: int | Array = 0, around: Around | None = None
    ) -> list[tuple[Array, Variables, Variables]]:
        mask, results = jnp.arange(_PADDED) < _REAL, []
        for train, choose in (True, lambda path, batch, running: (batch, batch)), (False, None):
            key = jax.random.key(0 if train else seed)
            output, after = forward(variables, x, mask, train, key, choose, around=around)
            kept = {k: jnp.array_equal(v, variables[k], equal_nan=True) for k, v in after.items()}
            results.append((output.logits[:_REAL], output.batch_stats, kept))
        return results

    compiled = jax.jit(run, compiler_options=QUICK_COMPILATION)
    first, second = jax.device_get([compiled(variables, batch, 0) for batch in batches])
    _check_state(layers, kept=first[0][2])
    if not _same(first, second):
        name, call = _find_culprit(run, variables, [(batch, 0) for batch in batches])
        cure = "Move that into a layer with `mixes_examples = True` and a `mask` argument."
        if call is not None and kinds.mixes_examples(call.layer):
            cure = "It must leave out the examples whose `mask` is false."
        raise InputError(
            f"{name} mixes the examples of a batch outside a BatchNorm, so padding would change "
            f"its results. {cure}"
        )
    if rules.adapter_follows_model and not _same(first, jax.device_get(compiled(variables, x, 1))):
        name, _ = _find_culprit(run, variables, [(x, 0), (x, 1)])
        raise InputError(
            f"{name} draws random numbers in evaluation, so a prediction would depend on its place "
            "in the batch. Give it an argument `train`, and draw only if that is true."
        )


def _with_other_padding(x: np.ndarray, other: np.ndarray) -> np.ndarray:
    if jnp.issubdtype(x.dtype, jnp.floating):
        other = (3 * other + 2).astype(x.dtype)
    return np.concatenate([x[:_REAL], other[_REAL:]])


def _check_state(layers: Layers, kept: Variables) -> None:
    """`kept` says of each variable whether a pass in training has left it as it was."""
    for key, is_kept in kept.items():
        name = layer_name(key[1:-1])
        if key[0] != "batch_stats" or key[1:-1] not in layers.momentum:
            if not is_kept and key not in layers.iterated:
                raise InputError(
                    f"The model changes {key[-1]!r} of its layer {name} while it runs. Only a "
                    "BatchNorm of Flax or normfed may have state."
                )
        elif key[-1] == "mean" and is_kept:
            raise InputError(
                f"The model's layer {name} is a batch norm whose new statistics never reach the "
                "model. Use Flax's transforms around it, such as nnx.scan for jax.lax.scan."
            )


def _find_culprit(run: Callable, variables: Variables, cases: list) -> tuple[str, Call | None]:
    """Names the innermost call that turns equal real examples into unequal ones.

    Each of the two cases is a batch and a seed.
    """

    def calls(x: Inputs, seed: int) -> list[tuple[Call, list[Array], list[Array]]]:
        found = []

        def note(adapter: Interceptor, call: Call) -> PyTree[Array]:
            y = adapter(call)
            if call.is_main:
                found.append((call, _real_rows((call.args, call.kwargs)), _real_rows(y)))
            return y

        run(variables, jax.tree.map(jnp.asarray, x), seed, note)
        return found

    for (call, inputs, outputs), (_, other_inputs, other_outputs) in zip(
        *(calls(*case) for case in cases), strict=True
    ):
        if _same(inputs, other_inputs) and not _same(outputs, other_outputs):
            name = type(call.layer).__name__
            return f"The layer {layer_name(call.path)} ({name})" if call.path else name, call
    return "The model", None


def _real_rows(tree: object) -> list[jax.Array]:
    return [
        leaf[:_REAL]
        for leaf in jax.tree.leaves(tree)
        if getattr(leaf, "shape", ())[:1] == (_PADDED,) and not isinstance(leaf, jax.core.Tracer)
    ]


def _same(a: PyTree[Array], b: PyTree[Array]) -> bool:
    pairs = zip(jax.tree.leaves(a), jax.tree.leaves(b), strict=True)
    return all(
        np.allclose(np.asarray(x, float), np.asarray(y, float), 1e-4, 1e-5, equal_nan=True)
        for x, y in pairs
    )
