"""What the stages of a round get to read: the batches, the random keys and the states."""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, Shaped

from normfed.adapters.base import Inputs, Model
from normfed.adapters.variables import Variables
from normfed.federated.algorithm import Algorithm, Context
from normfed.federated.parallel.feed import Examples
from normfed.federated.parallel.plan import Layout, Plan, Slot
from normfed.federated.roles import Roles
from normfed.federated.state import ClientState, ServerState

InputTransform = Callable[[Inputs, Context], Inputs]


class Batch(NamedTuple):
    """The model's inputs, their labels, and a mask that is false for padding."""

    x: Inputs
    y: Shaped[Array, "batch ..."]
    mask: Bool[Array, " batch"]


def take_batch(
    examples: Examples, indices: Int[Array, " batch"], transform: InputTransform, context: Context
) -> Batch:
    """The batch at these indices. Padding, marked by -1, repeats the batch's first example."""
    mask = indices >= 0
    indices = jnp.where(mask, indices, jnp.maximum(indices[0], 0))
    x, y = jax.tree.map(lambda array: array.at[indices].get(mode="promise_in_bounds"), examples)
    return Batch(transform(x, context), y, mask)


def derive_key(seed: ArrayLike, *counters: ArrayLike) -> PRNGKeyArray:
    """The random key for this seed and these counters, such as a round, a client and a step."""
    key = jax.random.key(seed)
    for counter in counters:
        key = jax.random.fold_in(key, counter)
    return key


@dataclasses.dataclass(frozen=True)
class Batches:
    """The batches of one device in one round."""

    examples: Examples
    plan: Plan[Array]
    transform: InputTransform

    def read(
        self, client: Array, start: Array, row: Array, width: int | None, train: bool
    ) -> tuple[Batch, PRNGKeyArray]:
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


@dataclasses.dataclass(frozen=True)
class RoundInputs:
    """The inputs of a round that all the clients of a device share. No stage changes them.

    Attributes:
      model: the adapted model.
      algorithm: how to train.
      roles: which variables are shared, private, statistics or frozen.
      layout: the round's static shapes.
      plan: this device's work in this round.
      batches: reads the batches that the plan lists.
      server: the server's state at the start of the round.
      learning_rate: the clients' learning rate in this round.
    """

    model: Model
    algorithm: Algorithm
    roles: Roles
    layout: Layout
    plan: Plan[Array]
    batches: Batches
    server: ServerState
    learning_rate: Float[Array, ""]


class Gradient(NamedTuple):
    """What the forward and backward pass over one batch give.

    Attributes:
      gradient: of the loss, for each trainable parameter.
      batch_stats: the client's new running statistics.
      loss: the mean over the batch's examples.
      examples: how many there are.
    """

    gradient: Variables
    batch_stats: Variables
    loss: Float[Array, ""]
    examples: Float[Array, ""]


class Client(NamedTuple):
    """The inputs of a round that are one client's own.

    Attributes:
      slot: its id, its weight, and where its batches are.
      state: what it kept from the last round that it trained in.
      first_gradient: the gradient of its first step, if the cohort has computed that jointly.
      faulty: whether it is faulty, if there is an attack.
    """

    slot: Slot[Array]
    state: ClientState
    first_gradient: Gradient | None = None
    faulty: Bool[Array, ""] | None = None


def received_variables(inputs: RoundInputs, client: Client) -> Variables:
    """The model that a client starts the round with: the server's, and its own private part."""
    return inputs.server.variables | client.state.variables
