from normfed.adapters.variables import Statistics, Tree
from normfed.config import methods
from normfed.federated.policies.base import Cohort, Policy


def recompute() -> Policy:
    """Static batch norm (Diao et al. 2021): statistics are measured for the averaged weights."""

    def aggregate(cohort: Cohort, state: Tree) -> tuple[Statistics, Tree]:
        return cohort.measure(cohort.new_variables), state

    return Policy(aggregate=aggregate, reads_running=lambda round: False)


methods.register("statistics.policy", "recompute", recompute)
