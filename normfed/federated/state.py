"""The state that federated training carries from one round to the next."""

from typing import Any, NamedTuple

import optax

from normfed.adapters.variables import Variables


class ServerState(NamedTuple):
    """What the server holds. Every device has the same copy.

    Attributes:
      variables: the global model. A variable that clients keep private has no global value, and its
        entry here is not trained.
      initial: the trainable parameters at the start, which the diagnostics compare with.
      optimizer: the server optimizer's state.
      policy: the policy's state.
      control: the weighted mean of all clients' control variates.
      aggregator: the aggregator's state.
      average: the moving average of the global model, if the algorithm keeps one.
    """

    variables: Variables
    initial: Variables
    optimizer: optax.OptState
    policy: Any
    control: Variables
    aggregator: Any = ()
    average: Any = ()


class ClientState(NamedTuple):
    """What a client keeps between rounds. Under FedAvg every part is empty.

    Attributes:
      variables: those that the policy keeps private.
      control: the correction's control variate.
      transform: the state of the transform of its uploads.
    """

    variables: Variables
    control: Variables
    transform: Any = ()


class State(NamedTuple):
    """Everything that training carries from one round to the next.

    Attributes:
      round: the number of finished rounds.
      server: the server's state, on the devices.
      clients: on the host and by id, the states of the clients that have trained and keep anything.
      newcomer: the state that a client has when it trains for the first time.
    """

    round: int
    server: ServerState
    clients: dict[int, ClientState]
    newcomer: ClientState
