"""Takes batches from the examples on a device."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from normfed.federated.algorithm import Context
from normfed.federated.parallel.feed import Examples
from normfed.federated.parallel.plan import Plan

InputTransform = Callable[[Any, Context], Any]


class Batch(NamedTuple):
    """The model's inputs, their labels, and a mask that is false for padding."""

    x: Any
    y: jax.Array
    mask: jax.Array


def take_batch(
    examples: Examples, indices: jax.Array, transform: InputTransform, context: Context
) -> Batch:
    """The batch at these indices. Padding, marked by -1, repeats the batch's first example."""
    mask = indices >= 0
    indices = jnp.where(mask, indices, jnp.maximum(indices[0], 0))
    x, y = jax.tree.map(lambda array: array.at[indices].get(mode="promise_in_bounds"), examples)
    return Batch(transform(x, context), y, mask)


def derive_key(seed: ArrayLike, *counters: ArrayLike) -> jax.Array:
    """The random key for this seed and these counters, such as a round, a client and a step."""
    key = jax.random.key(seed)
    for counter in counters:
        key = jax.random.fold_in(key, counter)
    return key


@dataclasses.dataclass(frozen=True)
class Batches:
    """The batches of one device in one round."""

    examples: Examples
    plan: Plan
    transform: InputTransform

    def read(
        self, client: jax.Array, start: jax.Array, row: jax.Array, width: int | None, train: bool
    ) -> tuple[Batch, jax.Array]:
        """Returns the batch in a row of the plan's table, and a random key for the model.

        The client's rows begin at `start`. Keys depend on the step, `row - start`, and so not on
        where the client was placed. The batch is cut to `width` examples, if that is given.
        """
        plan = self.plan
        data_key, model_key = jax.random.split(
            derive_key(plan.seed, plan.round, client, row - start)
        )
        context = Context(train, plan.seed, client, data_key)
        batch = take_batch(self.examples, plan.table[row, :width], self.transform, context)
        return batch, model_key
