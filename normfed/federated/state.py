"""The state that federated training carries from one round to the next, and its saved form.

A checkpoint's keys are the attribute names of `ServerState`, `ClientState` and what they hold, so
renaming one changes the format.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import numpy as np
import optax
from jaxtyping import Array, Float, PyTree

from normfed.adapters.variables import Tree, Variables
from normfed.errors import InputError
from normfed.federated.parallel.devices import Devices, one_copy

_BLOCK_BYTES = 16 * 2**20


class Average(NamedTuple):
    """The weighted mean of the global models so far, in which each round weighs less by the decay.

    Attributes:
      variables: that mean, in at least float32.
      weight: the sum of the weights. It rises from 0 to 1, so the initial model has no part.
    """

    variables: Variables
    weight: Float[Array, ""]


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
    policy: PyTree[Array]
    control: Variables
    aggregator: PyTree[Array] = ()
    average: Average | tuple[()] = ()


class ClientState(NamedTuple):
    """What a client keeps between rounds. Under FedAvg every part is empty.

    Attributes:
      variables: those that the policy keeps private.
      control: the correction's control variate.
      transform: the state of the transform of its uploads.
    """

    variables: Variables
    control: Variables
    transform: PyTree[Array] = ()


class State(NamedTuple):
    """Everything that training carries from one round to the next.

    Attributes:
      round: the number of finished rounds.
      server: the server's state, on the devices.
      clients: on the host and by id, the states of the clients that have trained and keep anything.
      initial_client: the state that a client has when it trains for the first time.
    """

    round: int
    server: ServerState
    clients: dict[int, ClientState]
    initial_client: ClientState


@dataclasses.dataclass(frozen=True)
class _Stack:
    """Arrays that are stacked only when NumPy comes to write them."""

    arrays: Sequence[np.ndarray]

    def __array__(self, dtype: object = None, copy: object = None) -> np.ndarray:
        return np.stack(self.arrays)


def save_state(state: State) -> dict[str, np.ndarray]:
    """The named arrays of a checkpoint.

    The clients' states can be most of a run's memory. So they are stacked in blocks of a few, in
    the order of that block's `client_ids`, and neither saving nor restoring holds a second copy of
    more than one block.
    """
    arrays = _by_name("server", one_copy(state.server))
    client_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state.initial_client))
    ids, size = sorted(state.clients), max(_BLOCK_BYTES // max(client_bytes, 1), 1)
    for number, start in enumerate(range(0, len(ids), size)):
        block = ids[start : start + size]
        stacked = jax.tree.map(lambda *x: _Stack(x), *(state.clients[i] for i in block))
        ids_name, prefix = _block_names(number)
        arrays |= {ids_name: np.array(block), **_by_name(prefix, stacked)}
    return arrays


def restore_state(
    round: int, arrays: dict[str, np.ndarray], fresh: State, devices: Devices
) -> State:
    """The saved state, in the structure and the types of a fresh one. It empties `arrays`."""
    server = one_copy(fresh.server)
    expected = _by_name("server", server)
    saved = {name: value.shape for name, value in arrays.items() if name.startswith("server")}
    if saved != {name: value.shape for name, value in expected.items()}:
        raise InputError("The checkpoint is of a model with other layers. Use another workdir.")

    def take(prefix: str, like: Tree) -> Tree:
        named = _by_name(prefix, like)
        leaves = [_as_type(arrays.pop(name), leaf.dtype) for name, leaf in named.items()]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    clients = {}
    for ids_name, prefix in map(_block_names, itertools.count()):
        if ids_name not in arrays:
            break
        stacked = take(prefix, fresh.initial_client)
        for row, client in enumerate(arrays.pop(ids_name).tolist()):
            clients[client] = jax.tree.map(lambda x, row=row: x[row, ...].copy(), stacked)
    on_devices = devices.replicate(take("server", server))
    return fresh._replace(round=round, server=on_devices, clients=clients)


def _block_names(number: int) -> tuple[str, str]:
    """The name of a block's ids, and the prefix of its arrays."""
    suffix = f"_{number}" if number else ""
    return f"client_ids{suffix}", f"clients{suffix}"


def _as_type(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """NumPy's files hold a type that it lacks, such as bfloat16, as raw bytes."""
    return array.view(dtype) if array.dtype.kind == "V" else array.astype(dtype, copy=False)


def _by_name(prefix: str, tree: PyTree[np.ndarray]) -> dict[str, np.ndarray]:
    return {prefix + jax.tree_util.keystr(p): leaf for p, leaf in jax.tree.leaves_with_path(tree)}
