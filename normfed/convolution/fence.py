"""Keeps XLA from fusing an operation with its neighbours."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

_In = TypeVar("_In")
_Out = TypeVar("_Out")


def fenced(function: Callable[[_In], _Out], x: _In) -> _Out:
    """Returns `function(x)`, with its input and output written to memory, in the backward pass too.

    When XLA fuses operations across a reshape, the fused loop needs a division for each index and
    is no longer vectorized. That is up to ten times slower than running the operations one by one.

    `optimization_barrier` alone does not prevent it, because the CPU back end removes barriers
    before it fuses. But XLA never fuses across a `cond`, and the barrier keeps it from seeing that
    this one's condition is always true.
    """
    result = jax.eval_shape(function, x)
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, function, lambda x: jax.tree.map(jnp.zeros_like, result), x)
