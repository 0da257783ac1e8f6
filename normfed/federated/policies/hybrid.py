from typing import Annotated, NamedTuple

import jax
import jax.numpy as jnp

from normfed.adapters.layers import Layers
from normfed.adapters.variables import LEARNED, Statistics, Variables
from normfed.config import methods
from normfed.federated.policies.base import Cohort, Policy, Step, mix
from normfed.ops import Moments


class HybridState(NamedTuple):
    statistics: Statistics  # The global statistics that training blends in.
    measured: jax.Array  # False until the first measurement has replaced the initial values.


def hybrid(hybrid_rate: Annotated[float, methods.Range(0, below=1, traced=True)] = 0.1) -> Policy:
    """HBN (Chen et al. 2025): each client learns a blend of batch and global statistics.

    It normalizes with `a * batch + (1 - a) * global`, where `a = sigmoid(blend)` per channel.
    Evaluation uses the statistics measured for the new weights. The global statistics follow
    another rule than in the authors' code, which `hbn` has.

    Args:
      hybrid_rate: how far a round moves the global statistics of hybrid and hbn toward those
        measured for the weights that the clients received. Unset, it is 0.002 for hbn.
    """

    def init(statistics: Statistics) -> HybridState:
        return HybridState(statistics, jnp.array(False))

    def private(variables: Variables, layers: Layers) -> Variables:
        return {
            (LEARNED, *path, "blend"): jnp.zeros_like(variables["batch_stats", *path, "mean"])
            for path in layers.momentum
        }

    def normalize(step: Step, state: HybridState) -> tuple[Moments, Moments]:
        share_of_batch = jax.nn.sigmoid(step.learned["blend"])
        return mix(step.batch, state.statistics[step.path], share_of_batch), step.running

    def aggregate(cohort: Cohort, state: HybridState) -> tuple[Statistics, HybridState]:
        measured = cohort.measure(cohort.old_variables)
        keep = jnp.where(state.measured, 1 - hybrid_rate, 0)
        moved = {path: mix(old, measured[path], keep) for path, old in state.statistics.items()}
        return cohort.measure(cohort.new_variables), HybridState(moved, jnp.array(True))

    def inference(step: Step, state: HybridState) -> Moments:
        return step.received

    return Policy(
        normalize, aggregate, init, private, inference=inference, reads_running=lambda round: False
    )


methods.register("statistics.policy", "hybrid", hybrid)
