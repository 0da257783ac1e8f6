from normfed.adapters.layers import Layers
from normfed.adapters.variables import Variables, without_kept
from normfed.config import methods
from normfed.errors import InputError
from normfed.federated.policies.base import Policy


def fedbn() -> Policy:
    """FedBN (Li et al. 2021): each client keeps its norm layers whole, whatever their kind.

    A client that never trained gets the weighted mean of the others' norm layers.
    """

    def private(variables: Variables, layers: Layers) -> Variables:
        kept = {
            key: value
            for key, value in without_kept(variables).items()
            if layers.is_of_norm(key[1:])
        }
        if not kept:
            raise InputError(
                "The policy fedbn keeps the normalization layers' variables with each client, but "
                "this model has none, so it would be plain FedAvg. Add a norm, or use average."
            )
        return kept

    return Policy(private=private, needs_statistics=False)


methods.register("statistics.policy", "fedbn", fedbn)
