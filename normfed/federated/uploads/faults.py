"""Carries out `Algorithm.attack`: who is faulty, what they train on, and what they upload.

This is the simulator's doing, between the clients and the server: an attack may read the honest
uploads, and the server never learns who is faulty.
"""

import jax
import jax.numpy as jnp
import numpy as np

from normfed.adapters.variables import Path, of_layer
from normfed.errors import InputError
from normfed.federated.algorithm import Algorithm, ConflictError
from normfed.federated.attacks.base import Forgery, Honest
from normfed.federated.inputs import Client, RoundInputs
from normfed.federated.parallel import schedule
from normfed.federated.parallel.cohort import CohortOutput, Observed, gather_slots
from normfed.federated.roles import Roles


def faulty_clients(algorithm: Algorithm, num_clients: int, seed: int) -> np.ndarray | None:
    """Their ids, which are the same in every round; None without an attack."""
    if not algorithm.attack.is_active:
        return None
    return schedule.sample_faulty(seed, num_clients, algorithm.faulty_fraction)


def labels(inputs: RoundInputs, client: Client, y: jax.Array) -> jax.Array:
    """The labels that this client trains on."""
    change = inputs.algorithm.attack.labels
    return y if change is None or client.faulty is None else jnp.where(client.faulty, change(y), y)


def forge(inputs: RoundInputs, cohort: CohortOutput[Observed]) -> CohortOutput[Observed]:
    """Replaces the uploads of the cohort's faulty clients."""
    attack, uploads = inputs.algorithm.attack, cohort.uploads
    if not attack.is_active:
        return cohort
    faulty, shares = _faulty_and_honest(inputs, cohort)

    def forged(forgery: Forgery | None, stacked: jax.Array) -> jax.Array:
        if forgery is None:
            return stacked
        mean = _weigh(shares, stacked)
        honest = Honest(mean, jnp.sqrt(_weigh(shares, jnp.square(stacked - mean[None]))))
        return jax.vmap(lambda own, is_faulty: jnp.where(is_faulty, forgery(own, honest), own))(
            stacked, faulty
        )

    update = uploads.update | {
        key: forged(attack.update, value)
        for key, value in uploads.update.items()
        if key[0] == "params"
    }
    statistics = {
        path: each._replace(
            mean=forged(attack.mean, each.mean), var=forged(attack.variance, each.var)
        )
        for path, each in uploads.statistics.items()
    }
    return cohort._replace(uploads=uploads._replace(update=update, statistics=statistics))


def distances(inputs: RoundInputs, cohort: CohortOutput) -> list[dict[Path, dict[str, jax.Array]]]:
    """For the weight layers and then the batch norms, how each upload compares with honest ones."""
    attack, uploads = inputs.algorithm.attack, cohort.uploads
    if not attack.is_active:
        return []
    _, shares = _faulty_and_honest(inputs, cohort)

    def compare(arrays: list[jax.Array]) -> tuple[jax.Array, jax.Array]:
        """The distance from the honest mean, in units of the honest ones', and the cosine."""
        rows = jnp.concatenate([x.reshape(len(x), -1) for x in arrays], 1)
        mean = _weigh(shares, rows)[None]
        squares = jnp.square(rows - mean).sum(1)
        lengths = jnp.linalg.norm(rows, axis=1) * jnp.linalg.norm(mean)
        return jnp.sqrt(squares / _weigh(shares, squares)), (rows * mean).sum(1) / lengths

    of_weights = {}
    for path in inputs.model.layers.weights if inputs.algorithm.stacks_uploads else ():
        if layer := of_layer(uploads.update, "params", path):
            distance, cosine = compare(list(layer.values()))
            of_weights[path] = {"upload_distance": distance, "upload_cosine": cosine}
    of_norms = {
        path: {"upload_mean_distance": compare([mean])[0], "upload_var_distance": compare([var])[0]}
        for path, (_, mean, var) in uploads.statistics.items()
    }
    return [of_weights, of_norms]


def check(algorithm: Algorithm, roles: Roles) -> None:
    """Refuses an attack that would have no effect, or that would void the privacy guarantee."""
    attack = algorithm.attack
    reads_running = roles.uploaded_layers and algorithm.policy.reads_running(1)
    if attack.changes_statistics and not attack.changes_weights and not reads_running:
        raise ConflictError(
            "The attack forges only running statistics, and the server reads none: the model "
            "has no batch norm, or the policy does not upload them. Attack the weights.",
            *("attack", "policy"),
        )
    if attack.reads_honest and algorithm.aggregator.is_private:
        raise ConflictError(
            "This attack reads the honest uploads, so one client's data would move several "
            "uploads, and the guarantee would not hold. Use label_flip, nan or variance.",
            *("attack", "aggregator"),
        )


def check_fraction(algorithm: Algorithm, num_clients: int) -> None:
    faulty, fraction = faulty_clients(algorithm, num_clients, 0), algorithm.faulty_fraction
    if faulty is not None and not (len(faulty) and 0 < fraction <= 1):
        raise InputError(
            f"attack.fraction={fraction:g} must be from {1 / num_clients:.3g}, which is one of "
            f"the {num_clients} clients, to 1."
        )


def _faulty_and_honest(inputs: RoundInputs, cohort: CohortOutput) -> tuple[jax.Array, jax.Array]:
    """Which slots hold a faulty client, and each slot's equal share among the honest ones."""
    assert inputs.plan.faulty is not None, "The population was made for a run without an attack."
    present = cohort.weights > 0
    faulty = present & gather_slots(inputs.plan.faulty)
    honest = present & ~faulty
    honest = jnp.where(honest.any(), honest, present)  # They then have only their own to go by.
    return faulty, honest / jnp.maximum(honest.sum(), 1)


def _weigh(shares: jax.Array, stacked: jax.Array) -> jax.Array:
    """The weighted sum over the first axis, in which a row without a share may hold NaN."""
    shares = shares.reshape(-1, *[1] * (stacked.ndim - 1))
    return jnp.where(shares > 0, shares * stacked, 0).sum(0)
