from normfed.config import methods
from normfed.federated.policies.base import Policy


def average() -> Policy:
    """FedAvg: the server takes weighted means of the clients' running means and variances."""
    return Policy(needs_statistics=False)


methods.register("statistics.policy", "average", average)
