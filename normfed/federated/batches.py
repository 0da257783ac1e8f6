"""Reads batches from the examples on a device, and measures a model on them."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from normfed import ops
from normfed.federated.algorithm import Algorithm, Context
from normfed.federated.model import Model
from normfed.federated.plan import Plan
from normfed.federated.variables import Statistics, Variables


class Examples(NamedTuple):
    """Inputs and labels in their stored type."""

    x: Any
    y: Any


class Batch(NamedTuple):
    x: jax.Array
    y: jax.Array
    mask: jax.Array


def gather(examples: Examples, indices: jax.Array, algorithm: Algorithm, context: Context) -> Batch:
    """The batch at these indices. Padding, marked by -1, repeats its first example."""
    mask = indices >= 0
    indices = jnp.where(mask, indices, jnp.maximum(indices[0], 0))
    x, y = (array.at[indices].get(mode="promise_in_bounds") for array in examples)
    return Batch(algorithm.transform(x, context), y, mask)


def fold(seed: ArrayLike, *counters: ArrayLike) -> jax.Array:
    """The random key for this seed and these counters."""
    key = jax.random.key(seed)
    for counter in counters:
        key = jax.random.fold_in(key, counter)
    return key


def pool(stacked: Statistics) -> Statistics:
    """Pools over the first axis. All layers go as one array, which compiles far faster."""
    if not stacked:
        return {}
    rows = [jax.tree.map(lambda x: x.reshape(len(x), -1), each) for each in stacked.values()]
    pooled = ops.pool_moments(jax.tree.map(lambda *x: jnp.concatenate(x, 1), *rows))
    parts = zip(*(lax.split(x, [row.mean.shape[1] for row in rows]) for x in pooled), strict=True)
    return {
        path: ops.Moments(*(x.reshape(each.mean.shape[1:]) for x in part))
        for (path, each), part in zip(stacked.items(), parts, strict=True)
    }


@dataclasses.dataclass(frozen=True)
class Reader:
    """One device's view of a round's data."""

    model: Model
    algorithm: Algorithm
    examples: Examples
    plan: Plan

    def batch(
        self, client: jax.Array, start: jax.Array, row: jax.Array, width: int | None, train: bool
    ) -> tuple[Batch, jax.Array]:
        """A row of the table, and a key for the model. Neither depends on the client's place."""
        data_key, model_key = jax.random.split(
            fold(self.plan.seed, self.plan.round, client, row - start)
        )
        context = Context(train, self.plan.seed, client, data_key)
        indices = self.plan.table[row, :width]
        return gather(self.examples, indices, self.algorithm, context), model_key

    def measure(
        self, side: str, variables: Variables, client: jax.Array, start: jax.Array, stop: jax.Array
    ) -> Statistics:
        """The `inputs` or `outputs` that the model records in inference mode, over these rows."""

        def moments(row: jax.Array) -> Statistics:
            batch, _ = self.batch(client, start, row, None, train=False)
            return getattr(self.model.apply(variables, batch.x, batch.mask, record=True), side)

        def add(row: jax.Array, total: Statistics) -> Statistics:
            return pool(jax.tree.map(lambda a, b: jnp.stack([a, b]), total, moments(row)))

        moments = jax.jit(moments)  # traced once for its shapes and its values
        empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(moments, start))
        return lax.fori_loop(start, stop, add, empty)
