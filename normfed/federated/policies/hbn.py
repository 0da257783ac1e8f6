from typing import Annotated

import jax
import jax.numpy as jnp

from normfed import ops
from normfed.adapters.variables import Statistics
from normfed.config import methods
from normfed.federated.policies.base import Cohort, Policy, Step, mix, where
from normfed.federated.policies.hybrid import hybrid


def hbn(hybrid_rate: Annotated[float, methods.Range(0, below=1, traced=True)] = 0.002) -> Policy:
    """HBN (Chen et al. 2025) by the rule of its authors' code.

    Clients blend as under `hybrid`, but what the server pools is the blended moments of one batch
    of each client, and the global statistics start from their initial values.
    """

    def normalize(step: Step, slow: Statistics) -> tuple[ops.Moments, ops.Moments]:
        blended = mix(step.batch, slow[step.path], jax.nn.sigmoid(step.learned["blend"]))
        # Only a client's first step is on the weights that it received, so only that is recorded.
        return blended, where(step.running.count == 0, blended, step.running)

    def aggregate(cohort: Cohort, slow: Statistics) -> tuple[Statistics, Statistics]:
        measured = _pool_equally(cohort.clients)
        slow = {path: mix(old, measured[path], 1 - hybrid_rate) for path, old in slow.items()}
        return _pool_equally(cohort.first_step(cohort.new_variables, slow)), slow

    return hybrid()._replace(
        normalize=normalize,
        aggregate=aggregate,
        init=lambda statistics: statistics,
        reads_running=lambda round: True,
        trains_with_global=lambda round: True,
    )


def _pool_equally(clients: Statistics) -> Statistics:
    """Each client has measured one batch, so all count alike."""
    return {
        path: ops.pool_moments(each._replace(count=jnp.sign(each.count)))
        for path, each in clients.items()
    }


methods.register("statistics.policy", "hbn", hbn)
