import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from normfed.config import methods
from normfed.federated.aggregators.base import Aggregator
from normfed.federated.aggregators.robust import Faulty, Row, Rows, is_upload, robust


def krum(faulty: Faulty = 1) -> Aggregator:
    """Krum (Blanchard et al. 2017): the one upload that lies closest to its nearest others.

    Its score is the sum of its squared distances to `n - faulty - 2` of the n uploads, and at least
    to one. Of equal scores, the client with the lowest id wins. Below 2 * faulty + 3 uploads,
    clients that collude would be each other's nearest, and win.
    """

    def rule(rows: Rows, count: Int[Array, ""]) -> Row:
        # Inner products would be faster, but one huge upload would drown the others in rounding.
        distances = lax.map(lambda row: jnp.square(rows - row[None]).sum(1), rows)
        present, rank = is_upload(rows, count), jnp.arange(len(rows))[None]
        nearest = jnp.sort(jnp.where(present[None], distances, jnp.inf), axis=1)
        # The nearest upload, at rank 0, is the row itself.
        counted = (rank <= jnp.maximum(count - faulty - 2, 1)) & (rank < count)
        scores = jnp.where(counted, nearest, 0).sum(1)
        return rows[jnp.where(present, scores, jnp.inf).argmin()]

    return robust(rule, least_cohort=2 * faulty + 3)


methods.register("server.aggregator", "krum", krum)
