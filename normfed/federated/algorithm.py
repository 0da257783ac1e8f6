"""What defines federated training, and the state that it carries between rounds."""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import optax
from jax.typing import ArrayLike

from normfed.federated.corrections import Correction
from normfed.federated.policies import Policy, average
from normfed.federated.variables import Variables


class Context(NamedTuple):
    """What a transform knows of the batch it gets.

    Attributes:
      train: whether the batch is trained on; a Python bool.
      seed: the run's seed.
      client: the id of the batch's owner, or -1 for data that is nobody's.
      key: a random key for this batch.
    """

    train: bool
    seed: jax.Array
    client: jax.Array
    key: jax.Array


@dataclasses.dataclass(frozen=True, eq=False)
class Algorithm:
    """The independent switches of federated training. The defaults are FedAvg.

    Attributes:
      learning_rate: the clients', as a number or a function of the number of finished rounds.
      client_optimizer: makes an optimizer from a learning rate. It starts afresh every round.
      server_optimizer: gets minus the clients' mean update as its gradient.
      policy: handles batch norm's statistics, which pass through neither optimizer.
      correction: changes each local gradient.
      loss: gives one value for each example, from the model's output and the labels.
      transform: turns a batch of stored examples into the model's input, on the device.
    """

    learning_rate: float | Callable[[jax.Array], ArrayLike]
    client_optimizer: Callable[[Any], optax.GradientTransformation] = optax.sgd
    server_optimizer: optax.GradientTransformation = optax.sgd(1.0)  # noqa: RUF009
    policy: Policy = average()  # noqa: RUF009
    correction: Correction = Correction()  # noqa: RUF009
    loss: Callable[[jax.Array, jax.Array], jax.Array] = (
        optax.softmax_cross_entropy_with_integer_labels
    )
    transform: Callable[[jax.Array, Context], jax.Array] = lambda x, context: x


class ServerState(NamedTuple):
    """The same on every device.

    Attributes:
      variables: the global model. Where clients keep their own values, the last cohort's mean.
      initial: the parameters before the first round.
      optimizer: the server optimizer's state.
      policy: the policy's state.
      control: the weighted mean of all clients' controls.
    """

    variables: Variables
    initial: Variables
    optimizer: optax.OptState
    policy: Any
    control: Variables


class ClientState(NamedTuple):
    """What a client keeps between rounds. Both parts are empty under FedAvg.

    Attributes:
      variables: those that the policy calls private.
      control: the correction's memory.
    """

    variables: Variables
    control: Variables
