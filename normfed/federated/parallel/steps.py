"""The loops over one client's batches."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Int

from normfed.federated.parallel.packing import Packed, pack
from normfed.federated.parallel.plan import Layout, Slot

Carry = TypeVar("Carry")
_Step = Callable[[Carry, Array, int], Carry]  # From the carry, a row and its width.
_Position = tuple[Array, Carry]  # The next row, and the carry.
_Parts = tuple[Packed[dict[int, Array]], dict[int, Array]]  # The small arrays, and the others.
_SMALL = 4096  # The most values of an array that is packed with others.


def for_each_batch(
    step: _Step[Carry],
    carry: Carry,
    layout: Layout,
    table: Int[Array, "rows batch"],
    slot: Slot[Array],
    skip: int = 0,
) -> Carry:
    """Calls `step(carry, row, width)` for each of a slot's rows of `table` but the first `skip`.

    A row runs at the smallest of the layout's widths that holds its examples.
    """
    if layout.fixed_steps is None:
        return _while_rows_remain(step, carry, table, slot.start + skip, slot.stop, layout.widths)
    structure = jax.tree.structure(carry)

    def whole(parts: _Parts) -> Carry:
        arrays = parts[0].unpack() | parts[1]
        return jax.tree.unflatten(structure, [arrays[i] for i in sorted(arrays)])

    def packed_step(parts: _Parts, row: Array, width: int) -> _Parts:
        return _pack_small(step(whole(parts), row, width))

    steps = slot.start, skip, layout.fixed_steps, layout.widths
    trained = whole(_fixed_steps(packed_step, _pack_small(carry), *steps))
    # A slot without a client has taken the steps too, on nothing but padding.
    return optax.tree.where(slot.stop > slot.start, trained, carry)


def _pack_small(carry: object) -> _Parts:
    """A GPU launches a kernel for each array that a step updates.

    Most are biases, scales and their momenta, whose arithmetic takes less time than the launch.
    """
    arrays = dict(enumerate(jax.tree.leaves(carry)))
    small = [i for i, x in arrays.items() if x.dtype == jnp.float32 and x.size <= _SMALL]
    return pack({i: arrays.pop(i) for i in small}), arrays


def _fixed_steps(
    step: _Step[Carry],
    carry: Carry,
    start: Array,
    skip: int,
    steps: tuple[int, int],
    widths: tuple[int, ...],
) -> Carry:
    epochs, batches = steps

    def full_batches(carry: Carry, first: Array, count: int) -> Carry:
        return lax.fori_loop(0, count, lambda i, carry: step(carry, first + i, widths[0]), carry)

    if len(widths) == 1 or skip:
        return full_batches(carry, start + skip, epochs * batches - skip)

    def epoch(number: Array, carry: Carry) -> Carry:
        first = start + number * batches
        return step(full_batches(carry, first, batches - 1), first + batches - 1, widths[1])

    return lax.fori_loop(0, epochs, epoch, carry)


def _while_rows_remain(
    step: _Step[Carry],
    carry: Carry,
    table: Int[Array, "rows batch"],
    start: Array,
    stop: Array,
    widths: tuple[int, ...],
) -> Carry:
    """Each width has a loop of its own, as a vectorized conditional would run all its branches."""

    def unfinished(position: _Position[Carry]) -> Array:
        return position[0] < stop

    def run_while_rows_fit(
        position: _Position[Carry], width: int, next_width: int
    ) -> _Position[Carry]:
        def fits(position: _Position[Carry]) -> Array:
            examples = jnp.sum(table[position[0]] >= 0)
            return unfinished(position) & (examples > next_width) & (examples <= width)

        return lax.while_loop(fits, lambda p: (p[0] + 1, step(p[1], p[0], width)), position)

    def epoch(position: _Position[Carry]) -> _Position[Carry]:
        for width, next_width in zip(widths, (*widths[1:], 0), strict=True):
            position = run_while_rows_fit(position, width, next_width)
        return position

    return lax.while_loop(unfinished, epoch, (start, carry))[1]
