"""One round of federated training, as the program that pmap runs on each device."""

from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp

from normfed.adapters.base import Model
from normfed.adapters.variables import Statistics
from normfed.federated import client as client_side
from normfed.federated import server as server_side
from normfed.federated.algorithm import Algorithm
from normfed.federated.inputs import Batches, Client, RoundInputs
from normfed.federated.monitoring import monitor
from normfed.federated.parallel.cohort import ClientOutput, for_each_client
from normfed.federated.parallel.feed import Examples
from normfed.federated.parallel.packing import Packed
from normfed.federated.parallel.plan import Layout, Plan
from normfed.federated.roles import Roles
from normfed.federated.state import ClientState, ServerState
from normfed.federated.statistics import true_statistics, true_statistics_at_once
from normfed.federated.uploads import faults


def run_round(
    model: Model,
    make_algorithm: Callable[[Mapping[str, jax.Array]], Algorithm],
    roles: Roles,
    layout: Layout,
    server: ServerState,
    states: ClientState,
    examples: Examples,
    plan: Plan[jax.Array],
    numbers: Mapping[str, jax.Array],
) -> tuple[ServerState, ClientState, Packed[monitor.Measurements]]:
    """Returns the server's new state, the new states of this device's clients, and measurements."""
    algorithm = make_algorithm(numbers)
    batches = Batches(examples, plan, algorithm.transform)
    learning_rate = _learning_rate(algorithm, plan.round)
    inputs = RoundInputs(model, algorithm, roles, layout, plan, batches, server, learning_rate)
    clients = client_side.join_first_step(inputs, Client(plan.slots, states, faulty=plan.faulty))

    def on_client(client: Client) -> ClientOutput[monitor.Observation]:
        trained = client_side.train(inputs, client)
        upload, state = client_side.transform(inputs, client, trained)
        upload = server_side.receive(inputs, upload)
        return ClientOutput(upload, state, monitor.observe_client(inputs, client, trained))

    cohort = for_each_client(on_client, clients, layout, algorithm.stacks_uploads)
    cohort = faults.forge(inputs, cohort)
    aggregated, aggregator_state = server_side.aggregate(inputs, cohort)
    new_server = server_side.update(inputs, aggregated, aggregator_state, cohort.states)

    return new_server, cohort.states, monitor.observe_cohort(inputs, cohort, new_server)


def measure_statistics(
    model: Model,
    algorithm: Algorithm,
    roles: Roles,
    layout: Layout,
    rows_at_once: int,
    server: ServerState,
    examples: Examples,
    plan: Plan[jax.Array],
) -> Statistics:
    """The true statistics of the server's model on a round's cohort, as a program of its own.

    With `rows_at_once`, the most batches of a client, it makes one pass and not one for each layer.
    """
    batches = Batches(examples, plan, algorithm.transform)
    inputs = RoundInputs(model, algorithm, roles, layout, plan, batches, server, jnp.zeros(()))
    if rows_at_once:
        return true_statistics_at_once(inputs, server.variables, rows_at_once)
    return true_statistics(inputs, server.variables)


def _learning_rate(algorithm: Algorithm, round: jax.Array) -> jax.Array:
    rate = algorithm.learning_rate
    return jnp.float32(rate(round - 1) if callable(rate) else rate)
