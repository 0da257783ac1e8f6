from jaxtyping import Array, Int

from normfed.config import methods
from normfed.federated.aggregators.base import Aggregator
from normfed.federated.aggregators.robust import Faulty, Row, Rows, robust, sorted_by_column


def median(faulty: Faulty = 1) -> Aggregator:
    """The median of each coordinate (Yin et al. 2018).

    Args:
      faulty: the most bad clients in a cohort that a robust aggregator is to withstand.
        trimmed_mean trims as many at each end.
    """
    return robust(median_of_rows, least_cohort=2 * faulty + 1)


def median_of_rows(rows: Rows, count: Int[Array, ""]) -> Row:
    """For an even count, it is the mean of the middle two."""
    ordered = sorted_by_column(rows, count)
    return (ordered[(count - 1) // 2] + ordered[count // 2]) / 2


methods.register("server.aggregator", "median", median)
