"""What the stages of a round get to read."""

import dataclasses
from typing import NamedTuple

import jax

from normfed.adapters.base import Model
from normfed.adapters.variables import Variables
from normfed.federated.algorithm import Algorithm
from normfed.federated.batches import Batches
from normfed.federated.parallel.plan import Layout, Plan, Slot
from normfed.federated.roles import Roles
from normfed.federated.state import ClientState, ServerState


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
    plan: Plan
    batches: Batches
    server: ServerState
    learning_rate: jax.Array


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
    loss: jax.Array
    examples: jax.Array


class Client(NamedTuple):
    """The inputs of a round that are one client's own.

    Attributes:
      slot: its id, its weight, and where its batches are.
      state: what it kept from the last round that it trained in.
      first_gradient: the gradient of its first step, if the cohort has computed that jointly.
      faulty: whether it is faulty, if there is an attack.
    """

    slot: Slot
    state: ClientState
    first_gradient: Gradient | None = None
    faulty: jax.Array | None = None


def received_variables(inputs: RoundInputs, client: Client) -> Variables:
    """The model that a client starts the round with: the server's, and its own private part."""
    return inputs.server.variables | client.state.variables
