from typing import Any

from normfed import methods
from normfed.federated.policies.base import Cohort, Policy
from normfed.federated.variables import Statistics


def recompute() -> Policy:
    """Static batch norm (Diao et al. 2021): statistics are measured for the averaged weights."""

    def aggregate(cohort: Cohort, state: Any) -> tuple[Statistics, Any]:
        return cohort.measure(cohort.new_variables), state

    return Policy(aggregate=aggregate, reads_running=lambda round: False)


methods.register("statistics.policy", "recompute", recompute)
