"""Spreads the mask of a batch over a layer's activations, wherever they have the examples."""

import math
from collections.abc import Collection
from typing import NamedTuple

import jax
import jax.numpy as jnp


class Rows(NamedTuple):
    """Where an array has the examples of the batch.

    A model may fold the batch and other axes, such as time, into one. That axis then unfolds to
    (outer, batch, inner).

    Attributes:
      axis: the axis that holds the batch.
      outer: the size of what is folded in before the batch.
      inner: the size of what is folded in after it.
    """

    axis: int = 0
    outer: int = 1
    inner: int = 1


def spread(
    mask: jax.Array, shape: tuple[int, ...], rows: Rows, channel_axes: Collection[int]
) -> jax.Array | None:
    """Returns the mask in a shape that broadcasts against `shape`.

    A mask over (batch, time) needs an axis as long as time, unless each example has only one value
    for each channel left. Without one, the result is None.
    """
    axis, folded = rows.axis, shape[rows.axis] // len(mask)
    inner = folded if rows.outer == 1 else min(rows.inner, folded)
    unfolded = (*shape[:axis], folded // inner, len(mask), inner, *shape[axis + 1 :])
    batch_axis = axis + 1
    sizes = {batch_axis: len(mask)}
    if mask.size > len(mask):
        taken = {batch_axis, *(each if each < axis else each + 2 for each in channel_axes)}
        free = [each for each, size in enumerate(unfolded) if size > 1 and each not in taken]
        time_axis = next((each for each in free if unfolded[each] == mask.shape[1]), None)
        if not free:
            mask = mask.any(1)
        elif time_axis is None:
            return None
        else:
            sizes[time_axis] = mask.shape[1]
            mask = mask.T if time_axis < batch_axis else mask
    lengths = [sizes.get(each, 1) for each in range(len(unfolded))]
    before, parts, after = lengths[:axis], unfolded[axis : axis + 3], lengths[axis + 3 :]
    mask = jnp.broadcast_to(mask.reshape(lengths), (*before, *parts, *after))
    return mask.reshape(*before, math.prod(parts), *after)
