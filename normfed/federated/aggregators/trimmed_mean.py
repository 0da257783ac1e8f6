import jax.numpy as jnp
from jaxtyping import Array, Int

from normfed.config import methods
from normfed.federated.aggregators.base import Aggregator
from normfed.federated.aggregators.robust import Faulty, Row, Rows, robust, sorted_by_column


def trimmed_mean(faulty: Faulty = 1) -> Aggregator:
    """The mean of each coordinate without its `faulty` least and greatest values (Yin et al. 2018).

    If too few uploads arrive for that, it trims all but the middle one or two.
    """

    def rule(rows: Rows, count: Int[Array, ""]) -> Row:
        trimmed, rank = jnp.minimum(faulty, (count - 1) // 2), jnp.arange(len(rows))[:, None]
        kept = (rank >= trimmed) & (rank < count - trimmed)
        return jnp.where(kept, sorted_by_column(rows, count), 0).sum(0) / (count - 2 * trimmed)

    return robust(rule, least_cohort=2 * faulty + 1)


methods.register("server.aggregator", "trimmed_mean", trimmed_mean)
