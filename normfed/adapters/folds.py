"""Finds out which rows belong to which example, where a model has folded the batch with time.

The shape cannot tell (batch * time) from (time * batch). So the model is run, and one example is
changed at a time to see which rows follow it.
"""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, PyTree

from normfed.adapters import kinds
from normfed.adapters.base import Example, Inputs
from normfed.adapters.calls import Call, Forward
from normfed.adapters.masks import Rows
from normfed.adapters.samples import (
    QUICK_COMPILATION,
    call_on_host,
    sample_inputs,
    sample_variables,
)
from normfed.adapters.variables import Path, Variables

_BATCH = 3


def unfold(
    forward: Forward,
    variables: Variables,
    example: Example,
    folded: Mapping[Path, Rows],
) -> dict[Path, Rows]:
    """Returns the rows of those layers for which exactly one way to unfold them fits.

    Of the rows in `folded`, only the axis and the product of `outer` and `inner` are known.
    """
    sums: dict[Path, np.ndarray] = {}

    def watch(call: Call) -> PyTree[Array]:
        def add(by_row: jax.Array) -> None:
            sums[call.path] = sums.get(call.path, 0) + np.asarray(by_row, np.float64)

        # The norms over the batch are skipped, since they would pass a change on to every row.
        mixes = call.is_main and (kinds.is_batch_norm(call) or kinds.mixes_examples(call.layer))
        y = call.x if mixes else call.unchanged()
        if call.is_main and call.path in folded:
            rows = jnp.moveaxis(y, folded[call.path].axis, 0)
            call_on_host(add, abs(rows.reshape(len(rows), -1)).sum(1, dtype=jnp.float32))
        return y

    def run(variables: Variables, x: Inputs) -> Array:
        return forward(variables, x, True, jax.random.key(0), watch)[0]

    compiled, values = jax.jit(run, compiler_options=QUICK_COMPILATION), sample_variables(variables)

    def sums_with_changed(number: int) -> dict[Path, np.ndarray]:
        sums.clear()
        compiled(values, jax.tree.map(lambda x: _change(x, number), sample_inputs(example, _BATCH)))
        jax.effects_barrier()
        return dict(sums)

    original, *others = map(sums_with_changed, range(-1, _BATCH))
    found = {}
    for path, (axis, outer, inner) in folded.items():
        moved = [np.flatnonzero(~np.isclose(original[path], s[path], 1e-9, 0)) for s in others]
        size = outer * inner
        fitting = [
            Rows(axis, size // step, step)
            for step in range(1, size + 1)
            if size % step == 0
            and all(np.all(r // step % _BATCH == i) for i, r in enumerate(moved))
        ]
        if len(fitting) == 1:
            found[path] = fitting[0]
    return found


def _change(x: np.ndarray, number: int) -> np.ndarray:
    """The batch with other values in one example. Zeros and ones trade places."""
    is_chosen = (np.arange(len(x)) == number).reshape(-1, *(1,) * (x.ndim - 1))
    return np.where(is_chosen, 1 - x.astype(float), x).astype(x.dtype)
