"""The two stages of a round that run on a client: train, and transform what it uploads."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax

from normfed.adapters.variables import (
    LEARNED,
    Path,
    Variables,
    cast_like,
    from_optimizer_tree,
    of_layer,
    pick,
    read_statistics,
    to_optimizer_tree,
    widen,
)
from normfed.federated import contracts, step_monitor
from normfed.federated.batches import derive_key
from normfed.federated.corrections import Drift, controls
from normfed.federated.inputs import Client, Gradient, RoundInputs, received_variables
from normfed.federated.parallel.steps import for_each_batch
from normfed.federated.policies import Descent, Step
from normfed.federated.state import ClientState
from normfed.federated.transforms import Sender
from normfed.federated.upload import Upload
from normfed.ops import Moments

_AFTER_ALL_STEPS = 2**31 - 1  # The step number in the random key of a client's upload.


class Progress(NamedTuple):
    """A client's state in the course of a round.

    Attributes:
      variables: its model but for the frozen part, of which no client has a copy. The trainable
        parameters are held in at least float32.
      optimizer: the client optimizer's state.
      examples: the number of examples that it has trained on.
      loss: the sum of their losses.
      gradient_sum: the sum of its raw gradients, for the parameters with a control variate.
      step_sums: what the diagnostics have summed over its steps.
    """

    variables: Variables
    optimizer: optax.OptState
    examples: jax.Array
    loss: jax.Array
    gradient_sum: Variables
    step_sums: step_monitor.StepSums


def train(inputs: RoundInputs, client: Client) -> Progress:
    """Takes one optimizer step for each of the client's batches."""

    def step(progress: Progress, row: jax.Array, width: int) -> Progress:
        gradient = compute_gradient(inputs, client, progress, row, width)
        return _apply_gradient(inputs, client, progress, gradient)

    progress, steps_taken = begin(inputs, client), 0
    if client.first_gradient is not None:
        progress, steps_taken = _apply_gradient(inputs, client, progress, client.first_gradient), 1
    return for_each_batch(
        step, progress, inputs.layout, inputs.plan.table, client.slot, steps_taken
    )


def transform(inputs: RoundInputs, client: Client, trained: Progress) -> tuple[Upload, ClientState]:
    """Returns what the client sends to the server, and what it keeps for its next round."""
    roles, plan, slot = inputs.roles, inputs.plan, client.slot
    steps = slot.stop - slot.start
    control, control_change = controls.renew(client.state.control, trained.gradient_sum, steps)
    after = widen(pick(trained.variables, roles.uploaded_changes))
    before = widen(pick(inputs.server.variables, roles.uploaded_changes))
    upload = Upload(
        update=optax.tree.sub(after, before),
        statistics=read_statistics(trained.variables, roles.uploaded_layers),
        control=control_change,
    )
    upload = _with_weight(upload, slot.weight)

    key = derive_key(plan.seed, plan.round, slot.client, _AFTER_ALL_STEPS)
    sender = Sender(plan.round, slot.client, key)
    transformed, transform_state = contracts.transform(
        inputs.algorithm.upload_transform, upload, client.state.transform, sender
    )
    # A slot without a client has an update of zeros, which a transform might turn into NaN.
    upload = optax.tree.where(slot.weight > 0, _with_weight(transformed, slot.weight), upload)
    private = cast_like(pick(trained.variables, roles.private), client.state.variables)
    return upload, ClientState(private, control, transform_state)


def begin(inputs: RoundInputs, client: Client) -> Progress:
    """A client's state before its first step."""
    received = received_variables(inputs, client)
    params = widen(pick(received, inputs.roles.trainable))
    optimizer = inputs.algorithm.client_optimizer(inputs.learning_rate)
    return Progress(
        variables=pick(received, inputs.roles.changing) | params,
        optimizer=optimizer.init(to_optimizer_tree(params)),
        examples=jnp.zeros(()),
        loss=jnp.zeros(()),
        gradient_sum=optax.tree.zeros_like(client.state.control),
        step_sums=step_monitor.begin(inputs, params),
    )


def compute_gradient(
    inputs: RoundInputs,
    client: Client,
    progress: Progress,
    row: jax.Array,
    width: int,
    *,
    loss_scale: jax.Array | float = 1.0,
    axis_name: tuple[str, ...] | None = None,
) -> Gradient:
    """Runs the model forward and backward on the batch in one row of the plan's table.

    The gradient is that of `loss_scale` times the mean loss. Batch norm's moments also span the
    mapped axes in `axis_name`.
    """
    model, algorithm, slot = inputs.model, inputs.algorithm, client.slot
    batch, key = inputs.batches.read(slot.client, slot.start, row, width, train=True)
    if algorithm.attack.labels and client.faulty is not None:
        batch = batch._replace(
            y=jnp.where(client.faulty, algorithm.attack.labels(batch.y), batch.y)
        )
    mask = batch.mask & (row < slot.stop)  # A slot without a client has no row of its own.
    examples = mask.sum(dtype=jnp.float32)
    positions = algorithm.real_positions(mask, batch.y)

    def objective(params: Variables) -> tuple[jax.Array, Any]:
        variables = whole_model(inputs, client, progress.variables | params)

        def choose(path: Path, moments: Moments, running: Moments) -> tuple[Moments, Moments]:
            moments = moments._replace(count=examples)
            seen = progress.examples
            if path in model.layers.reused:  # Each call sees the examples once more.
                seen = seen * model.layers.reused[path] + (running.count - 1) * examples
            running = running._replace(count=seen)
            step = policy_step(inputs, client, variables, path, moments, running)
            return contracts.normalize(algorithm.policy, step, inputs.server.policy)

        output = model.apply(
            variables, batch.x, positions, train=True, key=key, choose=choose, axis_name=axis_name
        )
        total, weight = algorithm.total_loss(output.logits, batch.y, mask)
        loss = total / jnp.where(weight > 0, weight, 1)
        return loss_scale * loss, (output.batch_stats, loss)

    params = pick(progress.variables, inputs.roles.trainable)
    gradient, (batch_stats, loss) = jax.grad(objective, has_aux=True)(params)
    changed = pick(batch_stats, [key for key in batch_stats if key in progress.variables])
    return Gradient(gradient, changed, loss, examples)


def whole_model(inputs: RoundInputs, client: Client, variables: Variables) -> Variables:
    """A client's variables in the types that the model has, together with the frozen ones."""
    received = received_variables(inputs, client)
    return received | cast_like(variables, received)


def policy_step(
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


def _apply_gradient(
    inputs: RoundInputs, client: Client, progress: Progress, batch: Gradient
) -> Progress:
    params = pick(progress.variables, inputs.roles.trainable)
    descent = Descent(inputs.plan.round, params, batch.loss, inputs.learning_rate)
    batch = batch._replace(gradient=inputs.algorithm.policy.limit(batch.gradient, descent))

    def optimizer_step(learning_rate: jax.Array) -> tuple[Variables, optax.OptState]:
        gradient = batch.gradient | _correct(inputs, client, params, batch.gradient)
        updates, state = inputs.algorithm.client_optimizer(learning_rate).update(
            to_optimizer_tree(gradient), progress.optimizer, to_optimizer_tree(params)
        )
        return from_optimizer_tree(updates, params), state

    step_sums, (updates, optimizer) = step_monitor.watch(
        inputs, progress.step_sums, params, batch.gradient, optimizer_step
    )
    return Progress(
        variables=progress.variables | optax.apply_updates(params, updates) | batch.batch_stats,
        optimizer=optimizer,
        examples=progress.examples + batch.examples,
        loss=progress.loss + batch.loss * batch.examples,
        gradient_sum=controls.add_gradient(progress.gradient_sum, batch.gradient),
        step_sums=step_sums,
    )


def _correct(
    inputs: RoundInputs, client: Client, params: Variables, gradient: Variables
) -> Variables:
    """The corrected gradient of the shared parameters."""
    shared, server = inputs.roles.shared, inputs.server
    received = widen(pick(server.variables, shared))
    drift = Drift(pick(params, shared), received, client.state.control, server.control)
    return inputs.algorithm.correction.correct(pick(gradient, shared), drift)


def _with_weight(upload: Upload, weight: jax.Array) -> Upload:
    statistics = {path: each._replace(count=weight) for path, each in upload.statistics.items()}
    return upload._replace(statistics=statistics)
