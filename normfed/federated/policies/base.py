"""The interface of a statistics policy, and the pieces that policies share."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from normfed.federated.layers import Layers
from normfed.federated.variables import Path, Statistics, Variables
from normfed.ops import Moments


class Step(NamedTuple):
    """What a policy sees of one batch norm in one local step.

    Attributes:
      path: the layer's path.
      round: the round, from 1.
      batch: the batch's moments; the count is its number of examples.
      running: the client's running statistics; the count is its examples so far in this round.
      received: the running statistics that the client started the round with.
      momentum: the share of the running statistics that this layer keeps in a step.
      learned: the client's own learned values for this layer, by name.
    """

    path: Path
    round: jax.Array
    batch: Moments
    running: Moments
    received: Moments
    momentum: float
    learned: dict[str, jax.Array]


class Cohort(NamedTuple):
    """What a policy sees on the server at the end of a round.

    Attributes:
      round: the round, from 1.
      clients: the clients' running statistics, stacked. The counts are the clients' weights:
        they sum to one, and are zero in an empty slot.
      previous: the global statistics before the round.
      momentum: each layer's momentum.
      old_variables: the global variables before the round.
      new_variables: those after the server optimizer's step.
      measure: gives the true statistics of any variables on all the cohort's examples.
    """

    round: jax.Array
    clients: Statistics
    previous: Statistics
    momentum: dict[Path, float]
    old_variables: Variables
    new_variables: Variables
    measure: Callable[[Variables], Statistics]


def mix(a: Moments, b: Moments, share_of_a: ArrayLike) -> Moments:
    """Blends the means, and the variances."""
    mean, var = (share_of_a * x + (1 - share_of_a) * y for x, y in zip(a[1:], b[1:], strict=True))
    return Moments(a.count, mean, var)


def where(condition: ArrayLike, a: Moments, b: Moments) -> Moments:
    """`a` if the condition holds, else `b`."""
    return Moments(*(jnp.where(condition, x, y) for x, y in zip(a, b, strict=True)))


def use_batch(step: Step, state: Any) -> tuple[Moments, Moments]:
    """Plain batch norm: normalize with the batch, and move the running statistics toward it."""
    return step.batch, mix(step.running, step.batch, step.momentum)


def weighted_means(cohort: Cohort, state: Any) -> tuple[Statistics, Any]:
    """The weighted means of the clients' running means and variances."""
    return {
        path: Moments(count.sum(), jnp.tensordot(count, mean, 1), jnp.tensordot(count, var, 1))
        for path, (count, mean, var) in cohort.clients.items()
    }, state


class Policy(NamedTuple):
    """How batch norm's statistics are used and aggregated. The defaults are FedAvg's.

    Attributes:
      normalize: in each local step, gives the moments to normalize with and the client's new
        running statistics. It also gets the policy's state.
      aggregate: after each round, gives the global statistics and the policy's new state.
      init: the policy's state on the server, from the initial statistics.
      private: the variables that stay with each client, at their initial values. It may add
        learned ones under the key `(LEARNED, *path, name)`.
      joint_first_step: whether the first local step normalizes over the whole cohort's batches.
      needs_statistics: whether to refuse a model without running statistics.
    """

    normalize: Callable[[Step, Any], tuple[Moments, Moments]] = use_batch
    aggregate: Callable[[Cohort, Any], tuple[Statistics, Any]] = weighted_means
    init: Callable[[Statistics], Any] = lambda statistics: ()
    private: Callable[[Variables, Layers], Variables] = lambda variables, layers: {}
    joint_first_step: bool = False
    needs_statistics: bool = True

    @property
    def changes_training(self) -> bool:
        """Whether a local step can normalize with anything but its own batch."""
        return self.normalize is not use_batch or self.joint_first_step
