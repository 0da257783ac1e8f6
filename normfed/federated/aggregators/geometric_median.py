import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Int

from normfed.config import methods
from normfed.federated.aggregators.base import Aggregator
from normfed.federated.aggregators.median import median_of_rows
from normfed.federated.aggregators.robust import Faulty, Row, Rows, is_upload, robust

_ITERATIONS = 64
_SMOOTHING = 1e-4  # The least distance that counts, as a share of the uploads' median distance.


def geometric_median(faulty: Faulty = 1) -> Aggregator:
    """The point with the least sum of distances to the uploads (Pillutla et al. 2022).

    Weiszfeld's iteration finds it: the mean of the uploads, weighted by their inverse distances
    from the last estimate. It starts from the median, which no single upload can move far.
    """

    def rule(rows: Rows, count: Int[Array, ""]) -> Row:
        def distances(point: Array) -> Array:
            return jnp.linalg.norm(rows - point[None], axis=1)

        start = median_of_rows(rows, count)
        least = _SMOOTHING * median_of_rows(distances(start)[:, None], count)[0] + 1e-20

        def step(_: Array, point: Array) -> Array:
            weights = is_upload(rows, count) / jnp.maximum(distances(point), least)
            return jnp.tensordot(weights / weights.sum(), rows, 1, precision="highest")

        return lax.fori_loop(0, _ITERATIONS, step, start)

    return robust(rule, least_cohort=2 * faulty + 1)


methods.register("server.aggregator", "geometric_median", geometric_median)
