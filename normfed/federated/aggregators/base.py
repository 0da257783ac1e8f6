"""The interface of an aggregator, which combines a cohort's uploads on the server."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from normfed.federated.upload import Upload


class Received(NamedTuple):
    """What the server has received from a cohort.

    A stacked array has one row for each slot, in an order that depends on the devices. A slot
    without a client has weight zero, and a rule must not let it count.

    Attributes:
      uploads: `statistics` is always stacked. `update` and `control` are stacked too if the
        aggregator `needs_every_upload`, and otherwise are already their weighted sums.
      weights: each slot's share of the cohort's examples. They sum to one.
      round: the round, from 1.
      key: a random key that depends on the seed and the round alone.
    """

    uploads: Upload
    weights: jax.Array
    round: jax.Array
    key: jax.Array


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
    """

    apply: Callable[[Received, Any], tuple[Upload, Any]]
    init: Callable[[Upload], Any] = lambda upload: ()
    needs_every_upload: bool = False
    needs_all_statistics: bool = True
