"""How examples reach the devices: all at once, or only those that the next program reads.

Data that is streamed stays on the host, where it may be mapped from a file. The batches are the
same either way, and so are the results.
"""

from typing import NamedTuple

import jax
import numpy as np
import psutil
from jax.experimental import multihost_utils
from jaxtyping import Array, PyTree, Shaped

from normfed.federated.parallel import memory
from normfed.federated.parallel.devices import Devices

_MOST_RESIDENT = 0.25  # Data is streamed if it would take more than this share of the memory.


class Examples(NamedTuple):
    """Inputs and labels in their stored type. The inputs are an array or a dict of arrays."""

    x: PyTree[Shaped[np.ndarray | Array, "..."]]
    y: Shaped[np.ndarray | Array, "..."]


class HostExamples(Examples):
    """Examples that stay on the host. Unlike those on the devices, they have no device axis."""


def place(devices: Devices, examples: Examples, stream: bool | None) -> Examples:
    """Puts all the examples on every device, unless they are to be streamed or are too large."""
    if stream is None:
        limit = memory.device_memory() or psutil.virtual_memory().total
        stream = size(examples) > _MOST_RESIDENT * limit
        if jax.process_count() > 1:  # The hosts' memories may differ, but their programs must not.
            stream = bool(multihost_utils.broadcast_one_to_all(np.int32(stream)))
    return HostExamples(*examples) if stream else devices.replicate(examples)


def size(examples: Examples) -> int:
    return sum(array.nbytes for array in jax.tree.leaves(examples))


def for_table(
    devices: Devices, placed: Examples, table: np.ndarray, capacity: int
) -> tuple[Examples, np.ndarray]:
    """Returns examples on the devices, and a table of indices that points into them.

    Args:
      devices: where the examples are needed.
      placed: what `place` returned.
      table: for each device, the indices of the examples that it reads, with -1 for padding.
      capacity: the most different examples that a device's table can hold.
    """
    if not isinstance(placed, HostExamples):
        return placed, table
    table, needed = table.copy(), []
    for own in table:
        # In ascending order, a mapped file is read from front to back.
        indices, own[own >= 0] = np.unique(own[own >= 0], return_inverse=True)
        needed.append(indices)

    def gather(array: np.ndarray) -> np.ndarray:
        local = np.zeros((len(devices.local), capacity, *array.shape[1:]), array.dtype)
        for rows, device in zip(local, devices.local, strict=True):
            rows[: len(needed[device])] = array[needed[device]]
        return local

    return devices.scatter_local(jax.tree.map(gather, Examples(*placed))), table
