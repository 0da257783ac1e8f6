from normfed import ops
from normfed.adapters.variables import Statistics, Tree
from normfed.config import methods
from normfed.federated.policies.base import Cohort, Policy


def pooled() -> Policy:
    """The server pools the running statistics, which keeps the variance between clients.

    m = sum(p_k m_k),  v = sum(p_k (v_k + (m_k - m)^2))
    """

    def aggregate(cohort: Cohort, state: Tree) -> tuple[Statistics, Tree]:
        return {path: ops.pool_moments(each) for path, each in cohort.clients.items()}, state

    return Policy(aggregate=aggregate)


methods.register("statistics.policy", "pooled", pooled)
