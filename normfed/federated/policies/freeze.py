from typing import Any

from normfed.federated.policies.base import Cohort, Policy, Step, use_batch, weighted_means, where
from normfed.federated.variables import Statistics
from normfed.ops import Moments


def freeze(freeze_round: int) -> Policy:
    """FixBN (Zhong et al. 2023): `average` at first, then the global statistics as constants.

    Args:
      freeze_round: the first round that trains with frozen statistics.
    """

    def normalize(step: Step, state: Any) -> tuple[Moments, Moments]:
        used, running = use_batch(step, state)
        return where(step.round >= freeze_round, step.received, used), running

    def aggregate(cohort: Cohort, state: Any) -> tuple[Statistics, Any]:
        means, _ = weighted_means(cohort, state)
        frozen = cohort.round >= freeze_round
        return {path: where(frozen, cohort.previous[path], means[path]) for path in means}, state

    return Policy(normalize, aggregate)
