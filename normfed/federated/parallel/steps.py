"""The loop over one client's batches."""

from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import lax

Carry = TypeVar("Carry")
_Position = tuple[jax.Array, Any]  # The next row, and the carry.


def for_each_batch(
    step: Callable[[Carry, jax.Array, int], Carry],
    carry: Carry,
    table: jax.Array,
    rows: tuple[jax.Array, jax.Array],
    widths: tuple[int, ...],
) -> Carry:
    """Calls `step(carry, row, width)` for the rows of `table` from `rows[0]` up to `rows[1]`.

    `widths` are the batch sizes that `step` is compiled for, largest first, and a row runs at the
    smallest that holds its examples. Each width has a loop of its own: a conditional would run all
    of its branches when clients are vectorized.
    """
    start, stop = rows

    def unfinished(position: _Position) -> jax.Array:
        return position[0] < stop

    def run_while_rows_fit(position: _Position, width: int, next_width: int) -> _Position:
        def fits(position: _Position) -> jax.Array:
            examples = jnp.sum(table[position[0]] >= 0)
            return unfinished(position) & (examples > next_width) & (examples <= width)

        return lax.while_loop(fits, lambda p: (p[0] + 1, step(p[1], p[0], width)), position)

    def epoch(position: _Position) -> _Position:
        for width, next_width in zip(widths, (*widths[1:], 0), strict=True):
            position = run_while_rows_fit(position, width, next_width)
        return position

    return lax.while_loop(unfinished, epoch, (start, carry))[1]
