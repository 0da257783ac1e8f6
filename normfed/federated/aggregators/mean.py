from normfed.config import methods
from normfed.federated.aggregators.base import Aggregator


def mean() -> Aggregator:
    """FedAvg: the mean of the updates, weighted by the clients' numbers of examples."""
    # The weights sum to one, so the weighted sum that arrives is the mean.
    return Aggregator(lambda received, state: (received.uploads, state), needs_all_statistics=False)


methods.register("server.aggregator", "mean", mean)
