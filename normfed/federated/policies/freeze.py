from collections.abc import Callable
from typing import Annotated, Any

from normfed import methods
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

    return Policy(
        normalize,
        aggregate,
        trains_with_global=lambda round: round >= freeze_round,
        reads_running=lambda round: round < freeze_round,
    )


def _from_config(
    freeze_round: Annotated[int, methods.Range(0)] = 0,
    planned_rounds: Callable[[], int] = lambda: 0,
) -> Policy:
    """FixBN (Zhong et al. 2023).

    Args:
      freeze_round: the first round in which freeze trains with frozen statistics; 0 for half-way
        through the first launch.
      planned_rounds: gives the rounds of the first launch.
    """
    return freeze(freeze_round or (planned_rounds() + 1) // 2 + 1)


methods.register("statistics.policy", "freeze", _from_config)
