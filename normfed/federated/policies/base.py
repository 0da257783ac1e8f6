"""The interface of a statistics policy, and the pieces that policies share.

The `count` of any `Moments` is the weight that they have when `ops.pool_moments` pools them with
others. Each attribute below says what that weight is measured in, and `federated/statistics.py`
shows all the routes that statistics take.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Bool, Float, Int, PyTree

from normfed.adapters.layers import Layers
from normfed.adapters.variables import Path, Statistics, Tree, Variables
from normfed.ops import Moments


class Step(NamedTuple):
    """What a policy sees of one batch norm in one local step.

    Attributes:
      path: the layer's path.
      round: the round, from 1.
      batch: the batch's moments. Their count is its number of examples.
      running: the client's running statistics. Their count is the number of examples that it has
        trained on so far in this round.
      received: the running statistics that the client started the round with.
      momentum: the share of the running statistics that this layer keeps in a step.
      learned: the client's own learned values for this layer, by name.
    """

    path: Path
    round: Int[Array, ""]
    batch: Moments
    running: Moments
    received: Moments
    momentum: float
    learned: dict[str, Float[Array, "..."]]


class Descent(NamedTuple):
    """What a policy sees of one local step, between the backward pass and the optimizer.

    Attributes:
      round: the round, from 1.
      params: the client's trainable parameters.
      loss: the batch's mean loss.
      learning_rate: the clients' rate in this round.
    """

    round: Int[Array, ""]
    params: Variables
    loss: Float[Array, ""]
    learning_rate: Float[Array, ""]


class Cohort(NamedTuple):
    """What a policy sees on the server at the end of a round.

    Attributes:
      round: the round, from 1.
      clients: the clients' running statistics, stacked on a first axis. The counts are the clients'
        weights. They sum to one, and are zero in a row that holds no client. Statistics that the
        policy keeps private are not among them.
      previous: the global statistics before the round, with a count of one.
      momentum: each layer's momentum.
      old_variables: the global variables before the round.
      new_variables: those after the server optimizer's step.
      measure: gives the true statistics of any variables on all the cohort's examples. This takes
        one more exchange with the clients for each batch norm.
      first_step: `(variables, state) -> clients`. Gives the running statistics that each client
        would have after one local step from any variables and state of the policy, stacked like
        `clients`. This takes one more exchange.
    """

    round: Int[Array, ""]
    clients: Statistics
    previous: Statistics
    momentum: dict[Path, float]
    old_variables: Variables
    new_variables: Variables
    measure: Callable[[Variables], Statistics]
    first_step: Callable[[Variables, PyTree[Array]], Statistics] = lambda variables, state: {}


def mix(a: Moments, b: Moments, share_of_a: ArrayLike) -> Moments:
    """Returns `share_of_a * a + (1 - share_of_a) * b`, for the means and for the variances."""
    mean, var = (share_of_a * x + (1 - share_of_a) * y for x, y in zip(a[1:], b[1:], strict=True))
    return Moments(a.count, mean, var)


def where(condition: ArrayLike, a: Moments, b: Moments) -> Moments:
    """Returns `a` if the condition holds and `b` otherwise. The condition may be traced."""
    return Moments(*(jnp.where(condition, x, y) for x, y in zip(a, b, strict=True)))


def use_batch(step: Step, state: object) -> tuple[Moments, Moments]:
    """Plain batch norm: normalize with the batch, and move the running statistics toward it."""
    return step.batch, mix(step.running, step.batch, step.momentum)


def weighted_means(cohort: Cohort, state: Tree) -> tuple[Statistics, Tree]:
    """FedAvg's `aggregate`: the weighted means of the clients' running means and variances."""
    # By default an accelerator would round the factors to as few as eight bits.
    weigh = functools.partial(jnp.tensordot, axes=1, precision="highest")
    return {
        path: Moments(count.sum(), weigh(count, mean), weigh(count, var))
        for path, (count, mean, var) in cohort.clients.items()
    }, state


class Policy(NamedTuple):
    """How batch norm's statistics are used and aggregated. The defaults are FedAvg's.

    Attributes:
      normalize: `(step, state) -> (moments, running)`. For one batch norm in one local step, gives
        the moments to normalize with and the client's new running statistics.
      aggregate: `(cohort, state) -> (statistics, state)`. After each round, gives the new global
        statistics and the policy's new state.
      init: gives the policy's state on the server, from the initial statistics.
      private: `(variables, layers) -> variables`. Picks the variables that stay with each client.
        It may add learned ones, at their initial values, under the key `(LEARNED, *path, name)`.
        A client without state is scored with their mean over the clients that have trained, by
        size, and under privacy with their initial values. It gets all else from the server.
      joint_first_step: whether the first local step normalizes over the whole cohort's batches.
      needs_statistics: whether to refuse a model without running statistics.
      inference: `(step, state) -> moments`. Gives the moments that a client's trained model
        normalizes with when the diagnostics measure it. By default they are what `normalize`
        chooses when the client's running statistics stand in for the batch's.
      trains_with_global: for a round, whether training normalizes with global statistics that need
        not be the true ones. The weights then fit the policy's statistics, and no measured ones.
      reads_running: for a round, whether `aggregate` reads the clients' running statistics. If it
        does not, they are not counted as uploaded. The round may be traced.
      limit: `(gradient, descent) -> gradient`. Bounds each local gradient, for a policy under which
        batch norm no longer does. It acts before the correction and the optimizer.
    """

    normalize: Callable[[Step, PyTree[Array]], tuple[Moments, Moments]] = use_batch
    aggregate: Callable[[Cohort, PyTree[Array]], tuple[Statistics, PyTree[Array]]] = weighted_means
    init: Callable[[Statistics], PyTree[Array]] = lambda statistics: ()
    private: Callable[[Variables, Layers], Variables] = lambda variables, layers: {}
    joint_first_step: bool = False
    needs_statistics: bool = True
    inference: Callable[[Step, PyTree[Array]], Moments] | None = None
    trains_with_global: Callable[[int], bool] = lambda round: False
    reads_running: Callable[[int | Int[Array, ""]], bool | Bool[Array, ""]] = lambda round: True
    limit: Callable[[Variables, Descent], Variables] = lambda gradient, descent: gradient

    @property
    def changes_training(self) -> bool:
        """Whether a local step can normalize with anything but its own batch."""
        return self.normalize is not use_batch or self.joint_first_step

    @property
    def has_own_aggregate(self) -> bool:
        """Whether the server does anything but average the clients' running statistics."""
        return self.aggregate is not weighted_means
