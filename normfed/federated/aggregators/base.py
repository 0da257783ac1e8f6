"""The interface of an aggregator, which combines a cohort's uploads on the server."""

from collections.abc import Callable
from typing import NamedTuple

from jaxtyping import Array, Bool, Float, Int, PRNGKeyArray, PyTree

from normfed.adapters.variables import Path, Statistics
from normfed.federated.uploads.upload import Upload

_EPSILON = 1e-5  # Keeps the unit of a constant channel from being zero.


class Received(NamedTuple):
    """What the server has received from a cohort.

    A stacked array has one row for each slot, in an order that depends on the devices. A slot
    without a client has weight zero, and a rule must not let it count.

    Attributes:
      uploads: `statistics` is always stacked. `update` and `control` are stacked too if the
        aggregator `needs_every_upload`, and otherwise are already their weighted sums.
      weights: each slot's share of the cohort's examples, or of its clients. They sum to one.
      round: the round, from 1.
      key: a random key that depends on the seed and the round alone.
      clients: the id of each slot's client.
      previous: the global statistics before the round.
      reads_statistics: whether the policy will read the statistics in this round.
      expected_size: the mean size of a cohort, if the aggregator `is_private`.
    """

    uploads: Upload
    weights: Float[Array, " slots"]
    round: Int[Array, ""]
    key: PRNGKeyArray
    clients: Int[Array, " slots"]
    previous: Statistics
    reads_statistics: Bool[Array, ""] | bool = True
    expected_size: int = 0


class Aggregator(NamedTuple):
    """A rule that combines the cohort's uploads.

    Attributes:
      apply: `(received, state) -> (upload, state)`. The result's `update` and `control` are the
        cohort's. Its `statistics` go to the policy, and so stay stacked, in any number of rows
        whose counts sum to one.
      init: gives the first state from an upload of zeros.
      needs_every_upload: whether to stack the updates, which takes the memory of one model for each
        client. Otherwise they are summed as the clients finish.
      needs_all_statistics: whether the rule would be wrong if statistics reached the server outside
        the uploads. If so, policies that exchange more, such as `recompute`, are refused.
      prepare: changes each upload before any are summed, as clipping does.
      weighted: whether a client's weight is its share of the examples. Otherwise all are equal.
      outlives_faults: whether the result is finite whatever the clients send. A client whose
        training is not finite then keeps its old state, and the run goes on.
      is_private: whether it gives differential privacy. Each client then joins a round
        independently, an empty cohort is aggregated too, and unaccounted uploads are refused.
      least_cohort: the smallest cohort that the rule works for. A round in which fewer clients
        send an upload is called off.
    """

    apply: Callable[[Received, PyTree[Array]], tuple[Upload, PyTree[Array]]]
    init: Callable[[Upload], PyTree[Array]] = lambda upload: ()
    needs_every_upload: bool = False
    needs_all_statistics: bool = True
    prepare: Callable[[Upload], Upload] = lambda upload: upload
    weighted: bool = True
    outlives_faults: bool = False
    is_private: bool = False
    least_cohort: int = 1


def squared_units(previous: Statistics) -> dict[Path, Float[Array, "*channels"]]:
    """For each channel, the variance against which changes to its statistics are measured."""
    return {path: each.var + _EPSILON for path, each in previous.items()}
