"""How batch norm's statistics reach the server, and what their counts mean.

There are five routes. A transform, an attack or an aggregator sees only the first, so a method
that must see all statistics rules the others out (`Algorithm.guards_statistics`).

1. The upload: a client's running statistics after its last step. The policy reads them as
   `Cohort.clients`.
2. `Cohort.measure`: passes over all the cohort's examples, by `true_statistics`.
3. `Cohort.first_step`: one more batch of each client, by `client.first_step_statistics`.
4. The joint first step of `sync`, in which batch norm spans the cohort: `client.join_first_step`.
5. `Federation.with_true_statistics`: the second route outside a round, for the averaged model.

`extra_passes` counts routes 2 to 4, and `set_statistics` turns what has arrived into the global
statistics.

A `Moments.count` is always the weight that these moments have when they are pooled with others of
their kind. Counts of different kinds must not be pooled, since their units differ:

- measured moments, as from `true_statistics`: the number of values;
- `Step.batch` and `Step.running`: the batch's examples, and those so far in the round (`chooser`);
- `Upload.statistics` and `Cohort.clients`: the client's share of the cohort (`with_weight`). An
  aggregator may give other rows, whose counts sum to one too;
- stored statistics, such as `Step.received` and `Cohort.previous`: one, as a model keeps no count.
  The model tells a `Chooser` of each further call of a layer by adding one to that.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, PyTree

from normfed import ops
from normfed.adapters.base import Chooser, Model
from normfed.adapters.variables import (
    LEARNED,
    Path,
    Statistics,
    Variables,
    of_layer,
    read_statistics,
    write_statistics,
)
from normfed.federated import contracts
from normfed.federated.inputs import Client, RoundInputs, received_variables
from normfed.federated.parallel.cohort import gather_slots
from normfed.federated.parallel.devices import DEVICE_AXIS
from normfed.federated.parallel.packing import Packed, pack
from normfed.federated.parallel.plan import Slot
from normfed.federated.policies import Cohort, Policy, Step, weighted_means
from normfed.ops import Moments


class Joined(NamedTuple):
    """The moments of several layers, end to end. Pooling them all at once compiles faster."""

    count: Packed[dict[Path, Array]]  # type: ignore[assignment]  # hides tuple.count
    mean: Packed[dict[Path, Array]]
    var: Packed[dict[Path, Array]]

    def by_layer(self) -> Statistics:
        count, mean, var = (field.unpack() for field in self)
        return {path: Moments(count[path], mean[path], var[path]) for path in mean}

    def pooled(self) -> "Joined":
        """Pools over the first axis."""
        moments = ops.pool_moments(Moments(*(field.values for field in self)))
        return jax.tree.unflatten(jax.tree.structure(self), moments)


def chooser(
    inputs: RoundInputs, client: Client, variables: Variables, examples: Array, seen: Array
) -> Chooser:
    """Lets the policy choose for a batch of so many `examples`, after `seen` in this round."""
    reused = inputs.model.layers.reused

    def choose(path: Path, batch: Moments, running: Moments) -> tuple[Moments, Moments]:
        count = seen
        if path in reused:  # Each call sees the examples once more.
            count = seen * reused[path] + (running.count - 1) * examples
        batch, running = batch._replace(count=examples), running._replace(count=count)
        step = _policy_step(inputs, client, variables, path, batch, running)
        return contracts.normalize(inputs.algorithm.policy, step, inputs.server.policy)

    return choose


def used_in_inference(
    inputs: RoundInputs, client: Client, variables: Variables, seen: Array
) -> Statistics:
    """What a client's model normalizes with, once it has trained on `seen` examples.

    Under a policy such as `freeze` those are not its running statistics, which it only reports.
    """
    policy, state, used = inputs.algorithm.policy, inputs.server.policy, {}
    for path, running in read_statistics(variables, inputs.model.layers.momentum).items():
        running = running._replace(count=seen)
        step = _policy_step(inputs, client, variables, path, running, running)
        used[path] = (
            policy.inference(step, state) if policy.inference else policy.normalize(step, state)[0]
        )
    return used


def with_weight(statistics: Statistics, weight: Array) -> Statistics:
    """A client's statistics as the server gets them, with its share of the cohort as the count."""
    return {path: each._replace(count=weight) for path, each in statistics.items()}


def set_statistics(
    inputs: RoundInputs,
    variables: Variables,
    uploaded: Statistics,
    first_step: Callable[[Variables, PyTree[Array]], Statistics],
) -> tuple[Variables, PyTree[Array]]:
    """Returns the server's new `variables` with the policy's statistics, and the policy's state."""
    server, momentum = inputs.server, inputs.model.layers.momentum
    cohort = Cohort(
        round=inputs.plan.round,
        clients=uploaded,
        previous=read_statistics(server.variables, momentum),
        momentum=momentum,
        old_variables=server.variables,
        new_variables=variables,
        measure=functools.partial(true_statistics, inputs),
        first_step=first_step,
    )
    # A layer for which the policy returns nothing gets the weighted means, as under FedAvg.
    variables = write_statistics(variables, weighted_means(cohort, ())[0])
    cohort = cohort._replace(new_variables=variables)
    statistics, state = contracts.aggregate_statistics(
        inputs.algorithm.policy, cohort, server.policy
    )
    return write_statistics(variables, statistics), state


def extra_passes(model: Model, policy: Policy) -> int:
    """How often in a round a client sends every batch norm's moments, outside its upload.

    The policy's `aggregate` is traced to see how often it asks. A joint step sends the moments in
    the forward pass, and their gradients in the backward pass.
    """
    calls, momentum = [], model.layers.momentum

    def trace(variables: Variables) -> None:
        def measure(variables: Variables) -> Statistics:
            calls.append(True)
            return read_statistics(variables, momentum)

        def first_step(variables: Variables, state: PyTree[Array]) -> Statistics:
            calls.append(True)
            return clients

        previous = read_statistics(variables, momentum)
        clients = jax.tree.map(lambda x: x[None], previous)
        cohort = Cohort(
            jnp.int32(1), clients, previous, momentum, variables, variables, measure, first_step
        )
        policy.aggregate(cohort, policy.init(previous))

    jax.eval_shape(trace, model.shapes)
    return len(calls) + 2 * policy.joint_first_step


def true_statistics(
    inputs: RoundInputs, variables: Variables, wanted: Array | bool = True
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

    def one_pass(_: Array, variables: Variables) -> Variables:
        def of_client(slot: Slot[Array]) -> Joined:
            rows = slot.client, slot.start, slot.epoch_stop
            return over_rows(inputs, "inputs", variables, rows, most_rows=batches)

        by_client = gather_slots(lax.map(of_client, inputs.plan.slots))
        return write_statistics(variables, by_client.pooled().by_layer())

    calls = sum(layers.stacked.get(path, 1) * layers.reused.get(path, 1) for path in paths)
    passes = calls if wanted is True else jnp.where(wanted, calls, 0)
    return read_statistics(lax.fori_loop(0, passes, one_pass, variables), paths)


def true_statistics_at_once(inputs: RoundInputs, variables: Variables, rows: int) -> Statistics:
    """`true_statistics` in one pass, for which each device holds all its clients' batches.

    `rows` is the most batches that a client has in an epoch. Each batch norm must be called once.
    """
    slots, axes = inputs.plan.slots, (DEVICE_AXIS, "batches")

    def of_batch(number: Array) -> Statistics:
        slot = jax.tree.map(lambda x: x[number // rows], slots)
        row = slot.start + number % rows
        batch, _ = inputs.batches.read(slot.client, slot.start, row, None, train=False)
        mask = inputs.algorithm.real_positions(batch.mask & (row < slot.epoch_stop), batch.y)
        output = inputs.model.apply(
            variables, batch.x, mask, choose=lambda path, joint, _: (joint, joint), axis_name=axes
        )
        return read_statistics(output.batch_stats, inputs.model.layers.momentum)

    alike = jax.vmap(of_batch, axis_name=axes[1])(jnp.arange(inputs.layout.slots * rows))
    return jax.tree.map(lambda x: x[0], alike)


def over_rows(
    inputs: RoundInputs,
    side: str,
    variables: Variables,
    rows: tuple[Array, Array, Array],
    most_rows: int | None = None,
) -> Joined:
    """The moments that the model records in inference mode, pooled over rows of the plan's table.

    `side` is "inputs" for those of each batch norm's input, or "outputs" for each layer's output.
    `rows` is their client, their start and their stop. With `most_rows`, the loop has that known
    length, and masks the rows from the stop on.
    """
    client, start, stop = rows

    @jax.jit  # So the model is traced once, although both its shapes and its values are needed.
    def of_row(row: Array) -> Joined:
        batch, _ = inputs.batches.read(client, start, row, None, train=False)
        mask = inputs.algorithm.real_positions(batch.mask & (row < stop), batch.y)
        found = getattr(inputs.model.apply(variables, batch.x, mask, record=True), side)
        return Joined(*(pack({path: found[path][i] for path in found}) for i in range(3)))

    def add(i: Array, total: Joined) -> Joined:
        return jax.tree.map(lambda a, b: jnp.stack([a, b]), total, of_row(start + i)).pooled()

    empty = jax.tree.map(jnp.zeros_like, jax.eval_shape(of_row, start))
    return lax.fori_loop(0, most_rows or stop - start, add, empty)


def _policy_step(
    inputs: RoundInputs,
    client: Client,
    variables: Variables,
    path: Path,
    batch: Moments,
    running: Moments,
) -> Step:
    """What the policy gets to see of the batch norm at `path`."""
    return Step(
        path=path,
        round=inputs.plan.round,
        batch=batch,
        running=running,
        received=read_statistics(received_variables(inputs, client), [path])[path],
        momentum=inputs.model.layers.momentum[path],
        learned=of_layer(variables, LEARNED, path),
    )
