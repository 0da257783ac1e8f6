from typing import Annotated

import jax

from normfed.adapters.variables import Variables
from normfed.config import methods
from normfed.federated.corrections.base import Correction, Drift


def fedprox(mu: float) -> Correction:
    """FedProx (Li et al. 2020): adds `mu * (w - w_server)` to each local gradient."""

    def correct(gradient: Variables, drift: Drift) -> Variables:
        return jax.tree.map(
            lambda g, w, server: g + mu * (w - server), gradient, drift.params, drift.received
        )

    return Correction(correct)


def _from_config(proximal_mu: Annotated[float, methods.Range(0, traced=True)] = 0.01) -> Correction:
    """FedProx (Li et al. 2020).

    Args:
      proximal_mu: how strongly fedprox pulls a client toward the server's weights.
    """
    return fedprox(proximal_mu)


methods.register("client.correction", "fedprox", _from_config)
