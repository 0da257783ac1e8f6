"""The two stages of a round that run on the server: aggregate the uploads, and update the model."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax

from normfed.adapters.variables import (
    Statistics,
    Variables,
    cast_like,
    from_optimizer_tree,
    pick,
    read_statistics,
    to_optimizer_tree,
    widen,
    write_statistics,
)
from normfed.federated import averaging, contracts, moments
from normfed.federated.aggregators import Received
from normfed.federated.batches import derive_key
from normfed.federated.corrections import controls
from normfed.federated.inputs import RoundInputs
from normfed.federated.parallel.cohort import CohortOutput
from normfed.federated.parallel.devices import DEVICE_AXIS
from normfed.federated.policies import Cohort, weighted_means
from normfed.federated.roles import Roles
from normfed.federated.state import ClientState, ServerState
from normfed.federated.upload import Upload

_SERVER = 2**31 - 1  # The client id in the server's random key. No client has it.


def receive(inputs: RoundInputs, upload: Upload) -> Upload:
    """Prepares an upload that is summed as soon as its client finishes."""
    algorithm = inputs.algorithm
    return upload if algorithm.stacks_uploads else algorithm.aggregator.prepare(upload)


def aggregate(inputs: RoundInputs, cohort: CohortOutput) -> tuple[Upload, Any]:
    """Returns the cohort's combined upload, and the aggregator's new state."""
    plan, algorithm, uploads = inputs.plan, inputs.algorithm, cohort.uploads
    aggregator = algorithm.aggregator
    if algorithm.stacks_uploads:
        uploads = jax.vmap(aggregator.prepare, axis_size=len(cohort.weights))(uploads)
        if not aggregator.needs_every_upload:  # They were stacked only for an attack.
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
    inputs: RoundInputs, upload: Upload, aggregator_state: Any, clients: ClientState
) -> ServerState:
    """The server optimizer steps the shared parameters, and then the policy sets the statistics.

    `clients` has the states of this device's clients, which the policy may ask to measure again.
    """
    server, participation = inputs.server, inputs.plan.participation
    variables, optimizer_state = _step_parameters(inputs, upload.update)
    variables, policy_state = _set_statistics(inputs, variables, upload.statistics, clients)
    decay = inputs.algorithm.average_decay
    updated = server._replace(
        variables=variables,
        optimizer=optimizer_state,
        policy=policy_state,
        control=controls.update_mean(server.control, upload.control, participation),
        aggregator=aggregator_state,
        average=() if decay is None else averaging.update(server.average, variables, decay),
    )
    if inputs.algorithm.aggregator.is_private:
        return updated  # A model that stays as it was would reveal that nobody took part.
    # A cohort without examples leaves everything as it was, the optimizer's momentum included.
    return optax.tree.where(participation > 0, updated, server)


def optimized_parameters(variables: Variables, roles: Roles) -> Variables:
    """The parameters that the server optimizer is shown.

    They include the model's private parameters, so that the tree is the one that the user wrote
    masks for. Their gradient is zero, and their step is discarded.
    """
    return widen({key: variables[key] for key in roles.trainable if key in variables})


def _step_parameters(inputs: RoundInputs, update: Variables) -> tuple[Variables, optax.OptState]:
    server, shared = inputs.server, inputs.roles.shared
    params = optimized_parameters(server.variables, inputs.roles)
    gradient = optax.tree.zeros_like(params) | {key: -update[key] for key in shared}
    steps, state = inputs.algorithm.server_optimizer.update(
        to_optimizer_tree(gradient), server.optimizer, to_optimizer_tree(params)
    )
    # Whatever else was uploaded as a change moves by the cohort's mean, without the optimizer.
    changes = update | from_optimizer_tree(steps, shared)
    moved = optax.tree.add(widen(pick(server.variables, changes)), changes)
    return server.variables | cast_like(moved, server.variables), state


def _set_statistics(
    inputs: RoundInputs, variables: Variables, uploaded: Statistics, clients: ClientState
) -> tuple[Variables, Any]:
    server, momentum = inputs.server, inputs.model.layers.momentum
    cohort = Cohort(
        round=inputs.plan.round,
        clients=uploaded,
        previous=read_statistics(server.variables, momentum),
        momentum=momentum,
        old_variables=server.variables,
        new_variables=variables,
        measure=functools.partial(moments.true_statistics, inputs),
        first_step=functools.partial(moments.after_first_step, inputs, clients),
    )
    # A layer for which the policy returns nothing gets the weighted means, as under FedAvg.
    variables = write_statistics(variables, weighted_means(cohort, ())[0])
    cohort = cohort._replace(new_variables=variables)
    statistics, state = contracts.aggregate_statistics(
        inputs.algorithm.policy, cohort, server.policy
    )
    return write_statistics(variables, statistics), state
