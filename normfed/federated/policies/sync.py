from normfed.config import methods
from normfed.federated.policies.base import Policy


def sync() -> Policy:
    """FedTAN (Wang et al. 2023): the first local step runs on the cohort's joint batch.

    Both the forward and the backward pass span the cohort, so a round of one full-batch step equals
    one centralized step.
    """
    return Policy(joint_first_step=True)


methods.register("statistics.policy", "sync", sync)
