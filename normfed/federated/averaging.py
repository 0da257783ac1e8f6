"""Server averaging: a moving average of the global model, which is evaluated and never sent."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax

from normfed.adapters.variables import Variables, pick, widen


class Average(NamedTuple):
    """The weighted mean of the global models so far, in which each round weighs less by the decay.

    Attributes:
      variables: that mean, in at least float32.
      weight: the sum of the weights. It rises from 0 to 1, so the initial model has no part.
    """

    variables: Variables
    weight: jax.Array


def init(variables: Variables) -> Average:
    return Average(widen(variables), jnp.zeros((), jnp.float32))


def update(average: Average, variables: Variables, decay: float | jax.Array) -> Average:
    """Takes the step `e <- decay * e + (1 - decay) * w`, corrected for its start as in Adam."""
    weight = decay * average.weight + (1 - decay)
    newest = widen(pick(variables, average.variables))
    return Average(
        optax.incremental_update(newest, average.variables, (1 - decay) / weight), weight
    )
