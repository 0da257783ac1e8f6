"""One round, as the program that pmap runs on each device."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from normfed.federated.algorithm import Algorithm, ClientState, ServerState
from normfed.federated.batches import Examples, Reader, pool
from normfed.federated.client import Client, Gradient
from normfed.federated.devices import AXIS, SLOTS
from normfed.federated.measurements import Diagnostics, measure_client, measure_cohort
from normfed.federated.model import Model
from normfed.federated.plan import Layout, Plan, Slot
from normfed.federated.policies import Cohort
from normfed.federated.variables import (
    Statistics,
    Variables,
    read_statistics,
    select,
    write_statistics,
)


class Summary(NamedTuple):
    """A round's measurements, the same on every device. A first axis runs over all the slots."""

    losses: jax.Array
    finite: jax.Array
    server_finite: jax.Array
    always: Diagnostics
    costly: Diagnostics


def run_round(
    model: Model,
    algorithm: Algorithm,
    layout: Layout,
    server: ServerState,
    states: ClientState,
    examples: Examples,
    plan: Plan,
) -> tuple[ServerState, ClientState, Summary]:
    """Trains this device's clients, whose `states` are stacked, and updates the server."""
    reader = Reader(model, algorithm, examples, plan)
    rate = algorithm.learning_rate
    learning_rate = jnp.float32(rate(plan.round - 1) if callable(rate) else rate)
    client = functools.partial(Client, reader, server, learning_rate=learning_rate)

    def train(state: ClientState, slot: Slot, first: Gradient | None) -> tuple[Any, Any]:
        local = client(state, slot)
        progress = local.train(layout.widths, first)
        kept = local.kept(progress)
        sent = select(server.variables, "params", "batch_stats")
        update = {key: progress.variables[key] - value for key, value in sent.items()}
        weighted = optax.tree.scale(
            slot.weight, (update, optax.tree.sub(kept.control, state.control))
        )
        statistics = read_statistics(progress.variables, model.layers.momentum)
        statistics = {path: each._replace(count=slot.weight) for path, each in statistics.items()}
        loss = progress.loss / jnp.maximum(progress.examples, 1)
        finite = _finite((loss, update)) | (slot.weight == 0)
        return weighted, (
            kept,
            (statistics, loss, finite, measure_client(local, progress, layout.probe_rows)),
        )

    first = None
    if algorithm.policy.joint_first_step:
        # A collective in the loop below would join only the clients in flight.
        def joint(state: ClientState, slot: Slot) -> Gradient:
            return client(state, slot).joint_gradient(layout.widths[0])

        first = jax.vmap(joint, axis_name=SLOTS)(states, plan.slots)

    zeros = optax.tree.zeros_like(
        (select(server.variables, "params", "batch_stats"), server.control)
    )
    totals, (kept, reports) = _sum_over_slots(train, zeros, (states, plan.slots, first), layout)
    mean_update, control_change = lax.psum(totals, AXIS)
    weights, (statistics, losses, finite, measured) = _all_gather((plan.slots.weight, reports))

    updated = _update_server(reader, server, states, mean_update, statistics)
    control = optax.tree.add_scale(server.control, plan.participation, control_change)
    # A cohort without examples leaves everything as it was, the optimizer's momentum included.
    server = optax.tree.where(weights.sum() > 0, updated._replace(control=control), server)

    aggregated = read_statistics(server.variables, model.layers.momentum)
    true = _true_statistics(reader, server.variables, plan.diagnose) if layout.probe_rows else {}
    always, costly = measure_cohort(measured, weights, aggregated, true)
    return server, kept, Summary(losses, finite, _finite(server.variables), always, costly)


def _update_server(
    reader: Reader,
    server: ServerState,
    states: ClientState,
    mean_update: Variables,
    statistics: Statistics,
) -> ServerState:
    """The optimizer steps the shared parameters, and the policy sets the statistics."""
    algorithm, momentum = reader.algorithm, reader.model.layers.momentum
    params = {
        k: v for k, v in select(server.variables, "params").items() if k not in states.variables
    }
    gradient = {key: -mean_update[key] for key in params}
    updates, optimizer = algorithm.server_optimizer.update(gradient, server.optimizer, params)
    variables = server.variables | {
        key: (server.variables[key] + update).astype(server.variables[key].dtype)
        for key, update in (mean_update | updates).items()
    }
    cohort = Cohort(
        round=reader.plan.round,
        clients=statistics,
        previous=read_statistics(server.variables, momentum),
        momentum=momentum,
        old_variables=server.variables,
        new_variables=variables,
        measure=functools.partial(_true_statistics, reader),
    )
    aggregated, policy = algorithm.policy.aggregate(cohort, server.policy)
    variables = write_statistics(variables, aggregated)
    return server._replace(variables=variables, optimizer=optimizer, policy=policy)


def _true_statistics(reader: Reader, variables: Variables, wanted: Any = True) -> Statistics:
    """What one training-mode pass over the union of the cohort's examples would normalize with.

    A layer's input is right once the layers before it have their true statistics, so pass i
    settles layer i. Unlike one joint pass, this needs the memory of a single batch.
    """
    paths, slots = reader.model.layers.momentum, reader.plan.slots
    if not paths:
        return {}

    def one_pass(_: jax.Array, variables: Variables) -> Variables:
        def measure(slot: Slot) -> Statistics:
            return reader.measure("inputs", variables, slot.client, slot.start, slot.epoch_stop)

        return write_statistics(variables, pool(_all_gather(lax.map(measure, slots))))

    passes = jnp.where(wanted, len(paths), 0)
    return read_statistics(lax.fori_loop(0, passes, one_pass, variables), paths)


def _sum_over_slots(function: Callable, zeros: Any, slots: Any, layout: Layout) -> tuple[Any, Any]:
    """Sums the first result of `function` over the slots, and stacks the second."""
    if layout.in_flight == 1:  # even a vmap of size one would batch every loop's condition

        def wave(*slot: Any) -> Any:
            return function(*slot)
    else:
        slots = jax.tree.map(lambda x: x.reshape(layout.waves, -1, *x.shape[1:]), slots)

        def wave(*slot: Any) -> Any:
            parts, results = jax.vmap(function)(*slot)
            return jax.tree.map(lambda x: x.sum(0), parts), results

    def add(total: Any, slot: Any) -> tuple[Any, Any]:
        part, results = wave(*slot)
        return optax.tree.add(total, part), results

    total, results = lax.scan(add, zeros, slots)
    if layout.in_flight > 1:
        results = jax.tree.map(lambda x: x.reshape(layout.slots, *x.shape[2:]), results)
    return total, results


def _all_gather(tree: Any) -> Any:
    """Joins every device's slots. The leaves are small, so they travel as one array."""
    leaves, structure = jax.tree.flatten(tree)
    rows = [leaf.reshape(len(leaf), -1).astype(jnp.float32) for leaf in leaves]
    joined = lax.all_gather(jnp.concatenate(rows, 1), AXIS, tiled=True)
    parts = lax.split(joined, [row.shape[1] for row in rows], 1)
    pairs = zip(parts, leaves, strict=True)
    return jax.tree.unflatten(
        structure, [part.reshape(-1, *leaf.shape[1:]).astype(leaf.dtype) for part, leaf in pairs]
    )


def _finite(tree: Any) -> jax.Array:
    return jnp.isfinite(optax.tree.sum(tree))
