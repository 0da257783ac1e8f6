from normfed.adapters.layers import Layers
from normfed.adapters.variables import Variables, select, without_kept
from normfed.config import methods
from normfed.federated.policies.base import Policy


def local() -> Policy:
    """SiloBN (Andreux et al. 2020): scale and bias are averaged, running statistics stay local.

    A client that never trained gets the weighted mean of the others' statistics.
    """

    def private(variables: Variables, layers: Layers) -> Variables:
        return select(without_kept(variables), "batch_stats")

    return Policy(private=private)


methods.register("statistics.policy", "local", local)
