"""Arranges sums and broadcasts so that a CPU works on long, contiguous rows.

With channels last, XLA's innermost loop runs over the channels. Where they are few, it cannot fill
the CPU's vector units, and a pass over the data takes up to five times as long as it needs to. So
the last axes, such as an image's width and channels, are treated together as one row.
"""

import math

import jax
import jax.numpy as jnp
from jax import lax

from normfed.ops.arguments import Shape

_ROW = 128  # The fewest values in a row.
_REUSE = 8  # The fewest times that a repeated row must be used to be worth writing to memory.
_LARGE = 2**15  # With fewer values, a faster form saves less time than it takes to compile.


def on_cpu() -> bool:
    """Returns whether to arrange the work for a CPU. A wrong answer costs only speed."""
    return jax.default_backend() == "cpu"


def is_small(shape: Shape) -> bool:
    """Returns whether an array is too small for a CPU to gain from the forms for large ones."""
    return not any(map(jax.export.is_symbolic_dim, shape)) and math.prod(shape) < _LARGE


def first_axis(shape: Shape) -> int:
    """Returns the first of the axes that make up a row; 0 if the whole array is one row."""
    if any(map(jax.export.is_symbolic_dim, shape)):  # An exported function's sizes are unknown.
        return 0
    return max((a for a in range(len(shape)) if math.prod(shape[a:]) >= _ROW), default=0)


def repeat(small: jax.Array, shape: Shape) -> jax.Array:
    """Broadcasts an array that will meet one of `shape` to whole rows, where that is faster.

    The backward pass then first adds up whole rows, and only then the values within a row.
    """
    start = first_axis(shape)
    if not on_cpu() or start == 0 or is_small(shape):
        return small
    rows = (*small.shape[:start], *shape[start:])
    already_fast = math.prod(small.shape[start:]) in (1, math.prod(shape[start:]))
    if already_fast or _REUSE * math.prod(rows) > math.prod(shape):
        return small
    # XLA would merge two broadcasts into one, but it writes a quotient to memory rather than
    # compute it several times. The barrier hides that the divisor is 1.
    return small / lax.optimization_barrier(jnp.ones(rows, small.dtype))
