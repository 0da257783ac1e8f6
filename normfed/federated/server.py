"""The two stages of a round that run on the server: aggregate the uploads, and update the model."""

import functools

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, PyTree

from normfed.adapters.base import Model
from normfed.adapters.variables import (
    Variables,
    cast_like,
    from_optimizer_tree,
    pick,
    read_statistics,
    to_optimizer_tree,
    widen,
)
from normfed.federated import contracts
from normfed.federated.aggregators import Received
from normfed.federated.algorithm import Algorithm
from normfed.federated.client import first_step_statistics
from normfed.federated.corrections import controls
from normfed.federated.inputs import RoundInputs, derive_key
from normfed.federated.parallel.cohort import CohortOutput
from normfed.federated.parallel.devices import DEVICE_AXIS
from normfed.federated.roles import Roles
from normfed.federated.state import Average, ClientState, ServerState
from normfed.federated.statistics import set_statistics
from normfed.federated.uploads.sizes import empty_upload
from normfed.federated.uploads.upload import Upload

_SERVER = 2**31 - 1  # The client id in the server's random key. No client has it.


def init(model: Model, algorithm: Algorithm, roles: Roles, variables: Variables) -> ServerState:
    """The server's state before the first round."""
    parameters = _optimized_parameters(variables, roles)
    averaged = Average(
        widen(pick(variables, roles.shared + roles.statistics)), jnp.zeros((), jnp.float32)
    )
    return ServerState(
        variables=variables,
        initial=pick(variables, parameters),
        optimizer=algorithm.server_optimizer.init(to_optimizer_tree(parameters)),
        policy=algorithm.policy.init(read_statistics(variables, model.layers.momentum)),
        control=algorithm.correction.init(widen(pick(variables, roles.shared))),
        aggregator=algorithm.aggregator.init(empty_upload(variables, algorithm, roles)),
        average=() if algorithm.average_decay is None else averaged,
    )


def receive(inputs: RoundInputs, upload: Upload) -> Upload:
    """Prepares an upload that is summed as soon as its client finishes."""
    algorithm = inputs.algorithm
    return upload if algorithm.stacks_uploads else algorithm.aggregator.prepare(upload)


def aggregate(inputs: RoundInputs, cohort: CohortOutput) -> tuple[Upload, PyTree[Array]]:
    """Returns the cohort's combined upload, and the aggregator's new state."""
    plan, algorithm, uploads = inputs.plan, inputs.algorithm, cohort.uploads
    aggregator = algorithm.aggregator
    if algorithm.stacks_uploads:
        uploads = jax.vmap(aggregator.prepare, axis_size=len(cohort.weights))(uploads)
        if not aggregator.needs_every_upload:  # Only the simulator needed them stacked.
            weigh = functools.partial(jnp.tensordot, cohort.weights, axes=1, precision="highest")
            update, control = jax.tree.map(weigh, (uploads.update, uploads.control))
            uploads = uploads._replace(update=update, control=control)

    received = Received(
        uploads=uploads,
        weights=cohort.weights,
        round=plan.round,
        key=derive_key(plan.seed, plan.round, _SERVER),
        clients=lax.all_gather(plan.slots.client, DEVICE_AXIS, tiled=True),
        previous=read_statistics(inputs.server.variables, uploads.statistics),
        reads_statistics=algorithm.policy.reads_running(plan.round),
        expected_size=inputs.layout.expected_cohort,
    )
    return contracts.aggregate_uploads(aggregator, received, inputs.server.aggregator)


def update(
    inputs: RoundInputs, upload: Upload, aggregator_state: PyTree[Array], clients: ClientState
) -> ServerState:
    """The server optimizer steps the shared parameters, and then the policy sets the statistics.

    `clients` has the states of this device's clients, which the policy may ask to measure again.
    """
    server, participation = inputs.server, inputs.plan.participation
    variables, optimizer_state = _step_parameters(inputs, upload.update)
    first_step = functools.partial(first_step_statistics, inputs, clients)
    variables, policy_state = set_statistics(inputs, variables, upload.statistics, first_step)
    average, decay = server.average, inputs.algorithm.average_decay
    updated = server._replace(
        variables=variables,
        optimizer=optimizer_state,
        policy=policy_state,
        control=controls.update_mean(server.control, upload.control, participation),
        aggregator=aggregator_state,
        average=_move_average(average, variables, decay) if average and decay is not None else (),
    )
    if inputs.algorithm.aggregator.is_private:
        return updated  # A model that stays as it was would reveal that nobody took part.
    # A cohort without examples leaves everything as it was, the optimizer's momentum included.
    return optax.tree.where(participation > 0, updated, server)


def _optimized_parameters(variables: Variables, roles: Roles) -> Variables:
    """The parameters that the server optimizer is shown.

    They include the model's private parameters, so that the tree is the one that the user wrote
    masks for. Their gradient is zero, and their step is discarded.
    """
    return widen({key: variables[key] for key in roles.trainable if key in variables})


def _step_parameters(inputs: RoundInputs, update: Variables) -> tuple[Variables, optax.OptState]:
    server, shared = inputs.server, inputs.roles.shared
    params = _optimized_parameters(server.variables, inputs.roles)
    gradient = optax.tree.zeros_like(params) | {key: -update[key] for key in shared}
    steps, state = inputs.algorithm.server_optimizer.update(
        to_optimizer_tree(gradient), server.optimizer, to_optimizer_tree(params)
    )
    # Whatever else was uploaded as a change moves by the cohort's mean, without the optimizer.
    changes = update | from_optimizer_tree(steps, shared)
    moved = optax.tree.add(widen(pick(server.variables, changes)), changes)
    return server.variables | cast_like(moved, server.variables), state


def _move_average(average: Average, variables: Variables, decay: float | Array) -> Average:
    """Takes the step `e <- decay * e + (1 - decay) * w`, corrected for its start as in Adam."""
    weight = decay * average.weight + (1 - decay)
    newest = widen(pick(variables, average.variables))
    return Average(
        optax.incremental_update(newest, average.variables, (1 - decay) / weight), weight
    )
