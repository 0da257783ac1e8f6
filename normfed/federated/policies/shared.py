import jax
import jax.numpy as jnp

from normfed import ops
from normfed.adapters.variables import Statistics, Tree
from normfed.config import methods
from normfed.config.rules import CURRENT, Rules
from normfed.federated.policies.base import Cohort, Policy, Step, mix
from normfed.federated.policies.freeze import shorten_if_unstable


def shared(rules: Rules = CURRENT) -> Policy:
    """FBN (Guerraoui et al. 2024): every client normalizes with the global running statistics.

    The server makes one running update a round, with the pooled moments of all the batches. As
    under `freeze`, the statistics are constants to a step, and an unstable step is shortened.
    """

    def normalize(step: Step, state: object) -> tuple[ops.Moments, ops.Moments]:
        # The running count is zero at the start of a round, so only this round's batches count.
        both = jax.tree.map(lambda a, b: jnp.stack([a, b]), step.running, step.batch)
        return step.received, ops.pool_moments(both)

    def aggregate(cohort: Cohort, state: Tree) -> tuple[Statistics, Tree]:
        return {
            path: mix(cohort.previous[path], ops.pool_moments(each), cohort.momentum[path])
            for path, each in cohort.clients.items()
        }, state

    policy = Policy(normalize, aggregate, trains_with_global=lambda round: True)
    return policy._replace(limit=shorten_if_unstable) if rules.steady_freeze else policy


methods.register("statistics.policy", "shared", shared)
