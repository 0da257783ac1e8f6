"""The loop over a device's clients, and the collectives that bring their results together."""

from collections.abc import Callable
from typing import Generic, NamedTuple, Protocol, TypeVar

import jax
import optax
from jax import lax
from jaxtyping import Array, Float

from normfed.adapters.variables import Tree, Variables
from normfed.federated.parallel.devices import DEVICE_AXIS
from normfed.federated.parallel.packing import Packed, pack
from normfed.federated.parallel.plan import Layout, Slot
from normfed.federated.state import ClientState
from normfed.federated.uploads.upload import Upload

Observed = TypeVar("Observed")
_Summed = tuple[Variables, Variables]  # The large parts of an upload: the update and the control.


class _InSlot(Protocol):
    @property
    def slot(self) -> Slot[Array]: ...


Client = TypeVar("Client", bound=_InSlot)


class ClientOutput(NamedTuple, Generic[Observed]):
    """What one client's turn gives.

    Attributes:
      upload: what it sends to the server.
      state: what it keeps.
      observation: what the diagnostics measured on it.
    """

    upload: Upload
    state: ClientState
    observation: Observed


class CohortOutput(NamedTuple, Generic[Observed]):
    """What all the clients' turns give.

    Attributes:
      uploads: those of the whole cohort, in the form that `Received.uploads` describes.
      weights: the weight of each slot of every device.
      states: the states of this device's clients, stacked.
      observations: those of the whole cohort, stacked.
    """

    uploads: Upload
    weights: Float[Array, " slots"]
    states: ClientState
    observations: Packed[Observed]


def for_each_client(
    function: Callable[[Client], ClientOutput[Observed]],
    clients: Client,
    layout: Layout,
    stack_uploads: bool,
) -> CohortOutput[Observed]:
    """Runs `function` on this device's stacked clients, and joins the results of all devices.

    Unless `stack_uploads` is set, the large parts of the uploads are summed as the clients finish,
    so that memory does not grow with the cohort.
    """

    def turn(client: Client) -> tuple[_Summed, tuple[_Summed, Packed, ClientState]]:
        upload, state, observation = function(client)
        large, weight = (upload.update, upload.control), client.slot.weight
        small = pack((weight, upload.statistics, pack(observation)))
        if stack_uploads:
            return ({}, {}), (large, small, state)
        return optax.tree.scale(weight, large), (({}, {}), small, state)

    sums, (large, small, states) = _sum_and_stack(turn, clients, layout)
    weights, statistics, observations = lax.all_gather(small, DEVICE_AXIS, tiled=True).unpack()
    if stack_uploads:
        update, control = lax.all_gather(large, DEVICE_AXIS, tiled=True)
    else:
        update, control = lax.psum(sums, DEVICE_AXIS)
    return CohortOutput(Upload(update, statistics, control), weights, states, observations)


def gather_slots(tree: Tree) -> Tree:
    """Joins every device's slots on the first axis. The small leaves travel as one array."""
    return lax.all_gather(jax.vmap(pack)(tree), DEVICE_AXIS, tiled=True).unpack()


def _sum_and_stack(
    turn: Callable[[Client], tuple[_Summed, Tree]], clients: Client, layout: Layout
) -> tuple[_Summed, Tree]:
    """Runs the clients wave by wave. Sums the first result of `turn`, and stacks the second."""
    # Even a vmap over one client would slow the step loops down, by batching their conditions.
    vectorized = layout.in_flight > 1
    if vectorized:
        clients = jax.tree.map(lambda x: x.reshape(layout.waves, -1, *x.shape[1:]), clients)

    @jax.jit  # So the clients' training is traced once, although its shapes are needed first.
    def wave(clients: Client) -> tuple[_Summed, Tree]:
        if not vectorized:
            return turn(clients)
        parts, results = jax.vmap(turn)(clients)
        return jax.tree.map(lambda x: x.sum(0), parts), results

    def add(total: _Summed, clients: Client) -> tuple[_Summed, Tree]:
        part, results = wave(clients)
        return optax.tree.add(total, part), results

    zeros = optax.tree.zeros_like(wave.eval_shape(jax.tree.map(lambda x: x[0], clients))[0])
    total, results = lax.scan(add, zeros, clients)
    if vectorized:
        results = jax.tree.map(lambda x: x.reshape(layout.slots, *x.shape[2:]), results)
    return total, results
