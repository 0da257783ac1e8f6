from normfed import methods
from normfed.federated.layers import Layers
from normfed.federated.policies.base import Policy
from normfed.federated.variables import Variables, select


def local() -> Policy:
    """SiloBN (Andreux et al. 2020): scale and bias are averaged, running statistics stay local."""

    def private(variables: Variables, layers: Layers) -> Variables:
        return select(variables, "batch_stats")

    return Policy(private=private)


methods.register("statistics.policy", "local", local)
