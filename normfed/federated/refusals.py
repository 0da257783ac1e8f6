"""Refuses an algorithm that cannot train this model, or on such cohorts and batches."""

import math

import jax
import jax.numpy as jnp
import numpy as np

from normfed.adapters.base import Model
from normfed.adapters.variables import LEARNED, Path, layer_name, of_layer, read_statistics
from normfed.errors import InputError
from normfed.federated.algorithm import Algorithm
from normfed.federated.policies import Policy, Step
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
    if not 0 <= algorithm.failure_rate < 1:
        raise InputError(f"failure_rate={algorithm.failure_rate} must be from 0 to below 1.")
    if not 0 <= (algorithm.average_decay or 0) < 1:
        raise InputError(f"average_decay={algorithm.average_decay} must be from 0 to below 1.")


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
