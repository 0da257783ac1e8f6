from collections.abc import Callable
from typing import Annotated

import jax.numpy as jnp
import optax

from normfed.adapters.variables import Statistics, Tree, Variables, pick
from normfed.config import methods
from normfed.config.rules import CURRENT, Rules
from normfed.federated.policies.base import (
    Cohort,
    Descent,
    Policy,
    Step,
    use_batch,
    weighted_means,
    where,
)
from normfed.ops import Moments

_LONGEST_STEP = 0.04  # That of a layer, as a share of its weights' norm.


def freeze(freeze_round: int, rules: Rules = CURRENT) -> Policy:
    """FixBN (Zhong et al. 2023): `average` at first, then the global statistics as constants.

    Args:
      freeze_round: the first round that trains with frozen statistics.
      rules: without `steady_freeze`, no step is shortened.
    """

    def normalize(step: Step, state: object) -> tuple[Moments, Moments]:
        used, running = use_batch(step, state)
        return where(step.round >= freeze_round, step.received, used), running

    def aggregate(cohort: Cohort, state: Tree) -> tuple[Statistics, Tree]:
        means, _ = weighted_means(cohort, state)
        frozen = cohort.round >= freeze_round
        return {path: where(frozen, cohort.previous[path], means[path]) for path in means}, state

    def limit(gradient: Variables, descent: Descent) -> Variables:
        frozen = descent.round >= freeze_round
        return optax.tree.where(frozen, shorten_if_unstable(gradient, descent), gradient)

    policy = Policy(
        normalize,
        aggregate,
        trains_with_global=lambda round: round >= freeze_round,
        reads_running=lambda round: round < freeze_round,
    )
    return policy._replace(limit=limit) if rules.steady_freeze else policy


def shorten_if_unstable(gradient: Variables, descent: Descent) -> Variables:
    """Bounds each layer's step by a share of its weights, if the rate is too large for the loss.

    A batch's own moments undo any step that shifts or scales a whole channel. Constants do not, so
    the loss is far more curved than the one that the learning rate was chosen for. A positive loss
    of curvature c has |g|^2 <= 2 c loss, and descent needs rate * c < 2, so a step with
    rate * |g|^2 > 4 loss is unstable. The bound is the one by which Brock et al. 2021 train without
    batch norm, taken on the step.
    """
    rate = descent.learning_rate
    unstable = rate * optax.tree.norm(gradient, squared=True) > 4 * jnp.abs(descent.loss)
    shortened: Variables = {}
    for path in dict.fromkeys(key[:-1] for key in gradient):
        layer = {key: value for key, value in gradient.items() if key[:-1] == path}
        # A layer that starts at zero must still move.
        longest = _LONGEST_STEP * jnp.maximum(optax.tree.norm(pick(descent.params, layer)), 1)
        factor = longest / jnp.maximum(rate * optax.tree.norm(layer), longest)
        shortened |= optax.tree.scale(jnp.where(unstable, factor, 1), layer)
    return shortened


def _from_config(
    freeze_round: Annotated[int, methods.Range(0)] = 0,
    planned_rounds: Callable[[], int] = lambda: 0,
    rules: Rules = CURRENT,
) -> Policy:
    """FixBN (Zhong et al. 2023).

    Args:
      freeze_round: the first round in which freeze trains with frozen statistics; 0 for half-way
        through the first launch.
      planned_rounds: gives the rounds of the first launch.
      rules: those of the run.
    """
    return freeze(freeze_round or (planned_rounds() + 1) // 2 + 1, rules)


methods.register("statistics.policy", "freeze", _from_config)
