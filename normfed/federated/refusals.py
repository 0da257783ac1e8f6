"""Refuses an algorithm whose parts conflict, or that cannot train this model on such clients."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from normfed.adapters.base import Model
from normfed.adapters.variables import LEARNED, Path, layer_name, of_layer, read_statistics
from normfed.errors import InputError
from normfed.federated.algorithm import Algorithm, ConflictError
from normfed.federated.policies import Policy, Step
from normfed.federated.roles import Roles
from normfed.federated.statistics import extra_passes
from normfed.federated.uploads import faults
from normfed.federated.uploads.sizes import upload_shapes
from normfed.federated.uploads.upload import Upload
from normfed.ops import Moments


def check_algorithm(model: Model, algorithm: Algorithm) -> None:
    policy, layers = algorithm.policy, model.layers
    if policy.needs_statistics and not layers.momentum:
        raise InputError(
            "This statistics policy handles batch norm's running statistics, but the model has "
            "none. Use batch norm, or the policy average."
        )
    if policy.changes_training and layers.renormalized:
        raise InputError(
            "This statistics policy decides what training normalizes with, and so does batch "
            "renormalization. Use batch norm, or a policy that trains on the batch's own moments, "
            "such as average."
        )
    if algorithm.local:
        _check_alone(algorithm)
    if not 0 <= algorithm.failure_rate < 1:
        raise InputError(f"failure_rate={algorithm.failure_rate} must be from 0 to below 1.")
    if not 0 <= (algorithm.average_decay or 0) < 1:
        raise InputError(f"average_decay={algorithm.average_decay} must be from 0 to below 1.")


def check_conflicts(model: Model, algorithm: Algorithm, roles: Roles) -> None:
    """Raises a `ConflictError` if one method would undo or bypass another."""
    if algorithm.guards_statistics and extra_passes(model, algorithm.policy):
        by_aggregator = algorithm.aggregator.needs_all_statistics or algorithm.aggregator.is_private
        part = "aggregator" if by_aggregator else "upload_transform"
        name = part.replace("_", " ")
        raise ConflictError(
            "This statistics policy exchanges statistics outside the clients' uploads, where the "
            f"{name} cannot reach them. Use a policy such as average, pooled or freeze. (If the "
            f"{name} is your own and only about the weights, set needs_all_statistics=False.)",
            *("policy", part),
        )
    if count_bits := algorithm.upload_transform.bits:  # It refuses an upload that it cannot shrink.
        count_bits(upload_shapes(model, algorithm, roles))
    if algorithm.aggregator.is_private:
        _check_private(upload_shapes(model, algorithm, roles))
    faults.check(algorithm, roles)


def check_cohort(algorithm: Algorithm, num_clients: int, cohort_size: int) -> None:
    least = algorithm.aggregator.least_cohort
    if cohort_size < least:
        raise InputError(
            f"This aggregator needs cohorts of at least {least} clients, not {cohort_size}. Raise "
            "server.clients_per_round, or lower server.faulty."
        )
    faults.check_fraction(algorithm, num_clients)


def check_senders(algorithm: Algorithm, with_examples: int) -> None:
    """A round with too few uploads is called off. That must not be the fate of nearly all."""
    least, rate = algorithm.aggregator.least_cohort, algorithm.failure_rate
    mean, deviation = with_examples * (1 - rate), math.sqrt(with_examples * rate * (1 - rate))
    if least > 1 and mean + deviation < least:
        raise InputError(
            f"This aggregator needs {least} uploads in a round, but about {mean:.3g} would arrive, "
            "as the other clients fail or have no examples. Raise server.clients_per_round, or "
            "lower server.faulty or client.failure_rate."
        )


def check_batches_of_one(model: Model, policy: Policy) -> None:
    """Refuses a norm that would normalize each value by itself, and so give a constant."""
    for path in model.layers.one_value_per_example:
        if path not in model.layers.momentum or _takes_the_batchs_mean(model, policy, path):
            raise InputError(
                f"With a batch size of 1, the batch norm {layer_name(path)} normalizes each value "
                "by itself, so the model cannot learn. Raise client.batch_size (and give the "
                "clients more than one example), or use a norm such as layer, or the policy shared."
            )


def _check_alone(algorithm: Algorithm) -> None:
    policy, aggregator = algorithm.policy, algorithm.aggregator
    needs_server = {
        "policy": policy.changes_training or policy.has_own_aggregate,
        "correction": algorithm.correction != Algorithm.correction,
        "aggregator": aggregator.is_private or aggregator.needs_every_upload,
        "attack": algorithm.attack != Algorithm.attack,
        "average_decay": algorithm.average_decay is not None,
    }
    for part in filter(needs_server.get, needs_server):
        raise InputError(f"Clients that train alone send nothing. Leave out Algorithm.{part}.")


def _check_private(upload: Upload) -> None:
    if jax.tree.leaves(upload.control):
        raise ConflictError(
            "The correction uploads a control variate, which would be neither clipped nor "
            "accounted for. Use fedprox, or no correction.",
            *("correction", "aggregator"),
        )
    if others := [key for key in upload.update if key[0] != "params"]:
        raise ConflictError(
            f"The model uploads {'/'.join(others[0])}, which is neither a weight nor a moment, and "
            "which clipping and noise would ruin. Use plain batch norm, or one such as layer.",
            *("model", "aggregator"),
        )


def _takes_the_batchs_mean(model: Model, policy: Policy, path: Path) -> bool:
    """Asks the policy what the first round normalizes with, for a batch unlike all statistics."""
    variables = jax.tree.map(lambda x: np.zeros(x.shape, x.dtype), dict(model.shapes))
    statistics = read_statistics(variables, model.layers.momentum)
    old = statistics[path]
    batch = Moments(jnp.ones(()), jnp.ones_like(old.mean), old.var)
    learned = of_layer(policy.private(variables, model.layers), LEARNED, path)
    step = Step(path, jnp.int32(1), batch, old, old, model.layers.momentum[path], learned)
    used, _ = policy.normalize(step, policy.init(statistics))
    return bool(jnp.all(used.mean == batch.mean))
