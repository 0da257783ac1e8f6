from normfed.federated.policies.base import Policy


def sync() -> Policy:
    """FedTAN (Wang et al. 2023): the first local step runs on the cohort's joint batch.

    Forward and backward, so with one full-batch step a round is a centralized step.
    """
    return Policy(joint_first_step=True)
