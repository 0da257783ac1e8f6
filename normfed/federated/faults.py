"""Replaces the uploads of a cohort's faulty clients, and measures how far all uploads lie apart.

This is the simulator's doing, between the clients and the server: an attack may read the honest
uploads, and the server never learns who is faulty.
"""

import jax
import jax.numpy as jnp

from normfed.adapters.variables import Path, of_layer
from normfed.federated.attacks.base import Forgery, Honest
from normfed.federated.inputs import RoundInputs
from normfed.federated.parallel.cohort import CohortOutput, gather_slots


def forge(inputs: RoundInputs, cohort: CohortOutput) -> CohortOutput:
    attack, uploads = inputs.algorithm.attack, cohort.uploads
    if not attack.is_active:
        return cohort
    faulty, shares = _faulty_and_honest(inputs, cohort)

    def forged(forgery: Forgery | None, stacked: jax.Array) -> jax.Array:
        if forgery is None:
            return stacked
        mean = _weigh(shares, stacked)
        honest = Honest(mean, jnp.sqrt(_weigh(shares, jnp.square(stacked - mean[None]))))
        return jax.vmap(lambda own, lies: jnp.where(lies, forgery(own, honest), own))(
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


def measure(inputs: RoundInputs, cohort: CohortOutput) -> list[dict[Path, dict[str, jax.Array]]]:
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


def _faulty_and_honest(inputs: RoundInputs, cohort: CohortOutput) -> tuple[jax.Array, jax.Array]:
    """Which slots hold a faulty client, and each slot's equal share among the honest ones."""
    present = cohort.weights > 0
    faulty = present & gather_slots(inputs.plan.faulty)
    honest = present & ~faulty
    honest = jnp.where(honest.any(), honest, present)  # They then have only their own to go by.
    return faulty, honest / jnp.maximum(honest.sum(), 1)


def _weigh(shares: jax.Array, stacked: jax.Array) -> jax.Array:
    """The weighted sum over the first axis, in which a row without a share may hold NaN."""
    shares = shares.reshape(-1, *[1] * (stacked.ndim - 1))
    return jnp.where(shares > 0, shares * stacked, 0).sum(0)
