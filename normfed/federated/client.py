"""The two stages of a round that run on a client: train, and transform what it uploads."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Float, PyTree

from normfed.adapters.base import Model
from normfed.adapters.variables import (
    Statistics,
    Variables,
    cast_like,
    from_optimizer_tree,
    has_kept,
    pick,
    read_statistics,
    to_optimizer_tree,
    widen,
)
from normfed.federated import contracts
from normfed.federated.algorithm import Algorithm
from normfed.federated.corrections import Drift, controls
from normfed.federated.inputs import Client, Gradient, RoundInputs, derive_key, received_variables
from normfed.federated.monitoring import step_monitor
from normfed.federated.parallel.cohort import gather_slots
from normfed.federated.parallel.devices import DEVICE_AXIS
from normfed.federated.parallel.steps import for_each_batch
from normfed.federated.policies import Descent
from normfed.federated.policies.freeze import shorten_if_unstable
from normfed.federated.roles import Roles
from normfed.federated.state import ClientState
from normfed.federated.statistics import chooser, with_weight
from normfed.federated.transforms import Sender
from normfed.federated.uploads import faults
from normfed.federated.uploads.sizes import empty_upload
from normfed.federated.uploads.upload import Upload

_AFTER_ALL_STEPS = 2**31 - 1  # The step number in the random key of a client's upload.
_SLOT_AXIS = "slots"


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
    examples: Float[Array, ""]
    loss: Float[Array, ""]
    gradient_sum: Variables
    step_sums: step_monitor.StepSums


def init(model: Model, algorithm: Algorithm, roles: Roles, variables: Variables) -> ClientState:
    """The state of a client that has not trained yet."""
    upload = empty_upload(variables, algorithm, roles)
    private = pick(variables | algorithm.policy.private(variables, model.layers), roles.private)
    control = algorithm.correction.init(widen(pick(variables, roles.shared)))
    return ClientState(private, control, algorithm.upload_transform.init(upload))


def train(inputs: RoundInputs, client: Client) -> Progress:
    """Takes one optimizer step for each of the client's batches."""

    def step(progress: Progress, row: Array, width: int) -> Progress:
        gradient = _gradient(inputs, client, progress, row, width)
        return _apply_gradient(inputs, client, progress, gradient)

    progress, steps_taken = _begin(inputs, client), 0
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
    running = read_statistics(trained.variables, roles.uploaded_layers)
    upload = Upload(
        update=optax.tree.sub(after, before),
        statistics=with_weight(running, slot.weight),
        control=control_change,
    )

    key = derive_key(plan.seed, plan.round, slot.client, _AFTER_ALL_STEPS)
    sender = Sender(plan.round, slot.client, key)
    transformed, transform_state = contracts.transform(
        inputs.algorithm.upload_transform, upload, client.state.transform, sender
    )
    transformed = transformed._replace(statistics=with_weight(transformed.statistics, slot.weight))
    # A slot without a client has an update of zeros, which a transform might turn into NaN.
    upload = optax.tree.where(slot.weight > 0, transformed, upload)
    private = cast_like(pick(trained.variables, roles.private), client.state.variables)
    return upload, ClientState(private, control, transform_state)


def join_first_step(inputs: RoundInputs, clients: Client) -> Client:
    """Gives a device's stacked clients their first gradients, if the policy has a joint step.

    It runs before the loop over clients, because a collective inside that loop would join only the
    clients that happen to train at the same time.
    """
    if not inputs.algorithm.policy.joint_first_step:
        return clients
    gradients = jax.vmap(lambda c: _joint_gradient(inputs, c), axis_name=_SLOT_AXIS)(clients)
    return clients._replace(first_gradient=gradients)


def first_step_statistics(
    inputs: RoundInputs, states: ClientState, variables: Variables, policy_state: PyTree[Array]
) -> Statistics:
    """The running statistics that each client would upload after one step from `variables`."""
    server = inputs.server._replace(variables=variables, policy=policy_state)
    inputs = dataclasses.replace(inputs, server=server)

    def of_client(client: Client) -> Statistics:
        start, slot = _begin(inputs, client), client.slot
        # The gradient is not used, so the compiler leaves the backward pass out.
        step = _gradient(inputs, client, start, slot.start, inputs.layout.widths[0])
        statistics = read_statistics(step.batch_stats, inputs.roles.uploaded_layers)
        return with_weight(statistics, slot.weight)

    return gather_slots(lax.map(of_client, Client(inputs.plan.slots, states)))


def whole_model(inputs: RoundInputs, client: Client, variables: Variables) -> Variables:
    """A client's variables in the types that the model has, together with the frozen ones."""
    received = received_variables(inputs, client)
    return received | cast_like(variables, received)


def _begin(inputs: RoundInputs, client: Client) -> Progress:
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


def _gradient(
    inputs: RoundInputs,
    client: Client,
    progress: Progress,
    row: Array,
    width: int,
    axis_name: tuple[str, ...] | None = None,
) -> Gradient:
    """Runs the model forward and backward on the batch in one row of the plan's table.

    In a joint step, batch norm's moments also span the mapped axes in `axis_name`, and the gradient
    is that of the mean loss times the client's weight.
    """
    model, algorithm, slot = inputs.model, inputs.algorithm, client.slot
    batch, key = inputs.batches.read(slot.client, slot.start, row, width, train=True)
    batch = batch._replace(y=faults.labels(inputs, client, batch.y))
    loss_scale = slot.weight if axis_name else 1.0
    mask = batch.mask & (row < slot.stop)  # A slot without a client has no row of its own.
    examples = mask.sum(dtype=jnp.float32)
    positions = algorithm.real_positions(mask, batch.y)

    def objective(params: Variables) -> tuple[Array, tuple[Variables, Array]]:
        variables = whole_model(inputs, client, progress.variables | params)

        choose = chooser(inputs, client, variables, examples, progress.examples)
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


def _joint_gradient(inputs: RoundInputs, client: Client) -> Gradient:
    """One client's gradient, with the batch moments taken over all the clients' first batches.

    The backward pass of the collectives sums over the clients, so differentiating p_k L_k gives
    this client's part of the gradient of sum(p_k L_k). After a division by p_k, the weighted mean
    of the clients' gradients equals that gradient.
    """
    weight = client.slot.weight
    start, axes = _begin(inputs, client), (DEVICE_AXIS, _SLOT_AXIS)
    joint = _gradient(inputs, client, start, client.slot.start, inputs.layout.widths[0], axes)
    divisor = jnp.where(weight > 0, weight, 1)
    return joint._replace(gradient=jax.tree.map(lambda g: g / divisor, joint.gradient))


def _apply_gradient(
    inputs: RoundInputs, client: Client, progress: Progress, batch: Gradient
) -> Progress:
    params = pick(progress.variables, inputs.roles.trainable)
    descent = Descent(inputs.plan.round, params, batch.loss, inputs.learning_rate)
    limited = inputs.algorithm.policy.limit(batch.gradient, descent)
    if has_kept(inputs.model.shapes):  # Constant statistics curve the loss, as under `freeze`.
        limited = shorten_if_unstable(limited, descent)
    batch = batch._replace(gradient=limited)

    def optimizer_step(learning_rate: Array) -> tuple[Variables, optax.OptState]:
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
