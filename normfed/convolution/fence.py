"""Keeps XLA from fusing a step with its neighbours."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax


def fenced(function: Callable[[Any], Any], x: Any) -> Any:
    """`function(x)`, with input and output held in memory, in the backward pass too.

    Fused across a reshape, a loop needs a division for each index and is no longer vectorized:
    up to ten times slower than the passes it replaces. On CPU, `optimization_barrier` alone is
    dropped before fusion, but a branch on a value that is hidden behind it stays.
    """
    result = jax.eval_shape(function, x)
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, function, lambda x: jax.tree.map(jnp.zeros_like, result), x)
