import jax
import optax

from normfed.adapters.variables import Variables
from normfed.config import methods
from normfed.federated.corrections.base import Correction, Drift


def scaffold() -> Correction:
    """SCAFFOLD (Karimireddy et al. 2020): adds `c - c_k` to each local gradient.

    `c_k` is the client's mean raw gradient, and `c` the weighted mean over all clients. The usual
    estimate of `c_k` from the weights' movement is right only for plain SGD.
    """

    def correct(gradient: Variables, drift: Drift) -> Variables:
        return jax.tree.map(
            lambda g, c, own: g + (c - own), gradient, drift.mean_control, drift.control
        )

    return Correction(correct, optax.tree.zeros_like)


methods.register("client.correction", "scaffold", scaffold)
