"""Measures the moments of a model's activations over many batches."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from normfed import ops
from normfed.adapters.variables import Statistics, Variables, read_statistics, write_statistics
from normfed.federated import client as client_side
from normfed.federated.inputs import Client, RoundInputs
from normfed.federated.parallel.cohort import gather_slots
from normfed.federated.parallel.plan import Slot
from normfed.federated.state import ClientState


def true_statistics(
    inputs: RoundInputs, variables: Variables, wanted: jax.Array | bool = True
) -> Statistics:
    """What one training-mode pass over all the cohort's examples together would normalize with.

    A batch norm's input is right once the batch norms before it have their true statistics, so the
    i-th pass over the data settles the i-th layer. Unlike one joint pass, this needs only the
    memory of a single batch. If `wanted` is false, no pass is made and the result is meaningless.

    A batch norm that is called several times gets the pooled moments of all its calls. If one call
    feeds the next, each pass only moves it closer to statistics that agree with themselves.
    """
    layers = inputs.model.layers
    paths = layers.momentum
    if not paths:
        return {}
    batches = inputs.layout.fixed_steps[1] if inputs.layout.fixed_steps else None

    def one_pass(_: jax.Array, variables: Variables) -> Variables:
        def of_client(slot: Slot) -> Statistics:
            rows = slot.client, slot.start, slot.epoch_stop
            return over_rows(inputs, "inputs", variables, *rows, most_rows=batches)

        by_client = gather_slots(lax.map(of_client, inputs.plan.slots))
        return write_statistics(variables, _pool(by_client))

    calls = sum(layers.stacked.get(path, 1) * layers.reused.get(path, 1) for path in paths)
    passes = calls if wanted is True else jnp.where(wanted, calls, 0)
    return read_statistics(lax.fori_loop(0, passes, one_pass, variables), paths)


def after_first_step(
    inputs: RoundInputs, states: ClientState, variables: Variables, policy_state: Any
) -> Statistics:
    """The running statistics that each client would upload after one step from `variables`."""
    server = inputs.server._replace(variables=variables, policy=policy_state)
    inputs = dataclasses.replace(inputs, server=server)

    def of_client(client: Client) -> Statistics:
        start, slot = client_side.begin(inputs, client), client.slot
        # The gradient is not used, so the compiler leaves the backward pass out.
        step = client_side.compute_gradient(
            inputs, client, start, slot.start, inputs.layout.widths[0]
        )
        statistics = read_statistics(step.batch_stats, inputs.roles.uploaded_layers)
        return {path: each._replace(count=slot.weight) for path, each in statistics.items()}

    return gather_slots(lax.map(of_client, Client(inputs.plan.slots, states)))


def over_rows(
    inputs: RoundInputs,
    side: str,
    variables: Variables,
    client: jax.Array,
    start: jax.Array,
    stop: jax.Array,
    most_rows: int | None = None,
) -> Statistics:
    """The moments that the model records in inference mode, pooled over rows of the plan's table.

    `side` is "inputs" for those of each batch norm's input, or "outputs" for each layer's output.
    With `most_rows`, the loop has that known length, and masks the rows from `stop` on.
    """

    @jax.jit  # So the model is traced once, although both its shapes and its values are needed.
    def of_row(row: jax.Array) -> Statistics:
        batch, _ = inputs.batches.read(client, start, row, None, train=False)
        mask = inputs.algorithm.real_positions(batch.mask & (row < stop), batch.y)
        return getattr(inputs.model.apply(variables, batch.x, mask, record=True), side)

    def add(i: jax.Array, total: Statistics) -> Statistics:
        return _pool(jax.tree.map(lambda a, b: jnp.stack([a, b]), total, of_row(start + i)))

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_row, start))
    return lax.fori_loop(0, most_rows or stop - start, add, empty)


def _pool(stacked: Statistics) -> Statistics:
    """Pools over the first axis. Joining all layers into one array makes this compile faster."""
    if not stacked:
        return {}
    layers = [jax.tree.map(lambda x: x.reshape(len(x), -1), each) for each in stacked.values()]
    pooled = ops.pool_moments(jax.tree.map(lambda *x: jnp.concatenate(x, 1), *layers))
    channels = [layer.mean.shape[1] for layer in layers]
    parts = zip(*(lax.split(x, channels) for x in pooled), strict=True)
    return {
        path: jax.tree.map(
            lambda x, like: x.reshape(like.shape[1:]).astype(like.dtype), ops.Moments(*part), each
        )
        for (path, each), part in zip(stacked.items(), parts, strict=True)
    }
