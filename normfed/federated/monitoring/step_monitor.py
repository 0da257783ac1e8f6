"""The diagnostics that watch each local step: the gradient's angle, and the weights' growth."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from normfed import diagnostics
from normfed.adapters.variables import Path, Variables, of_layer
from normfed.federated.inputs import RoundInputs

Terms = dict[Path, dict[str, jax.Array]]  # By layer and metric.
OptimizerStep = Callable[[jax.Array], tuple[Variables, optax.OptState]]


class StepSums(NamedTuple):
    """The sums of `diagnostics.step_terms` over a client's steps, and the number of those steps."""

    terms: Terms
    steps: jax.Array


def begin(inputs: RoundInputs, params: Variables) -> StepSums:
    shapes = jax.eval_shape(lambda params: _terms(inputs, params, params, params), params)
    return StepSums(optax.tree.zeros_like(shapes), jnp.zeros((), int))


def watch(
    inputs: RoundInputs,
    sums: StepSums,
    params: Variables,
    gradient: Variables,
    optimizer_step: OptimizerStep,
) -> tuple[StepSums, tuple[Variables, optax.OptState]]:
    """Returns the sums with this step added, and the result of `optimizer_step(learning_rate)`.

    Only a round that takes the periodic diagnostics adds anything, and the others must not pay for
    it. So the measuring branch computes the update again, rather than have it kept in memory.
    """
    if not inputs.layout.can_diagnose:
        return sums, optimizer_step(inputs.learning_rate)

    def measure() -> StepSums:
        updates, _ = optimizer_step(inputs.learning_rate)
        terms = _terms(inputs, params, gradient, updates)
        return StepSums(optax.tree.add(sums.terms, terms), sums.steps + 1)

    new_sums = lax.cond(inputs.plan.diagnose, measure, lambda: sums)
    # This condition always holds. It tells XLA that the branch has read the weights before the
    # update overwrites them; otherwise XLA would copy all the weights in every step.
    learning_rate = jnp.where(new_sums.steps >= 0, inputs.learning_rate, 0)
    return new_sums, optimizer_step(learning_rate)


def results(sums: StepSums) -> Terms:
    """The growth terms add up over a round, while the cosine is a mean over its steps."""
    steps = jnp.maximum(sums.steps, 1)
    return {
        path: terms | {"gradient_cosine": terms["gradient_cosine"] / steps}
        for path, terms in sums.terms.items()
    }


def _terms(
    inputs: RoundInputs, params: Variables, gradient: Variables, updates: Variables
) -> Terms:
    return {
        path: diagnostics.step_terms(
            *(of_layer(tree, "params", path) for tree in (params, gradient, updates))
        )
        for path in inputs.roles.trained_layers(inputs.model.layers.weights)
    }
