"""Moves values between the host and the devices of a pmap, in one process or several."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import numpy as np
from jax.experimental import multihost_utils
from jax.typing import ArrayLike
from jaxtyping import Array, PyTree

DEVICE_AXIS = "clients"  # The name of pmap's axis.
_ALIGNMENT = 64

# The arrays of a structure that is on the host at one time, and on the devices at another.
Placed = TypeVar("Placed", np.ndarray, Array)


class Devices:
    """The devices that a round runs on, in the order of pmap's axis."""

    def __init__(self, devices: Sequence[jax.Device] | None = None) -> None:
        # Device ids are not consecutive across processes, so only positions are ever used.
        self.all = sorted(devices or jax.devices(), key=lambda device: device.process_index)
        # The positions of this process's own devices.
        self.local = np.flatnonzero([d.process_index == jax.process_index() for d in self.all])
        mesh = jax.sharding.Mesh(np.array(self.all)[self.local], (DEVICE_AXIS,))
        self._sharding = jax.NamedSharding(mesh, jax.P(DEVICE_AXIS))

    def __len__(self) -> int:
        return len(self.all)

    def pmap(
        self, function: Callable[..., object], static: tuple[int, ...] = ()
    ) -> jax.stages.Wrapped:
        """The arguments at the positions in `static` are constants of the program."""
        return jax.pmap(function, DEVICE_AXIS, devices=self.all, static_broadcasted_argnums=static)

    def scatter(self, tree: PyTree[np.ndarray]) -> PyTree[Array]:
        """Splits arrays along their first axis, which has one entry for each device."""
        return self.scatter_local(jax.tree.map(lambda x: x[self.local], tree))

    def scatter_local(self, tree: PyTree[np.ndarray]) -> PyTree[Array]:
        """Likewise, for arrays that have entries only for this process's devices."""
        return jax.device_put(tree, self._sharding)

    def full(self, value: float, dtype: type) -> Array:
        """Gives each device this number."""
        return self.scatter(np.full(len(self), value, dtype))

    def replicate(self, tree: PyTree[ArrayLike]) -> PyTree[Array]:
        """Gives each device the same values. CPU devices share one copy of them."""

        def put(x: ArrayLike) -> Array:
            shard = (_aligned(x) if self.all[0].platform == "cpu" else np.asarray(x))[None]
            shape = (len(self.local), *shard.shape[1:])
            return jax.make_array_from_callback(shape, self._sharding, lambda index: shard)

        return jax.tree.map(put, tree)

    def gather(self, tree: PyTree[Array]) -> PyTree[np.ndarray]:
        """Brings every device's entry to the host, in every process."""
        tree = jax.device_get(tree)
        if len(self.local) == len(self.all):
            return tree
        return multihost_utils.process_allgather(tree, tiled=True)

    def shards(self, array: Array) -> list[np.ndarray]:
        """Like `gather`, as a list. The entries of this process's CPU devices are not copied."""
        if len(self.local) < len(self.all):
            return list(self.gather(array))
        shards = sorted(array.addressable_shards, key=lambda shard: shard.index[0].start or 0)
        return [np.asarray(shard.data)[0] for shard in shards]


def _aligned(x: ArrayLike) -> np.ndarray:
    """The values in a form that a CPU device uses in place, where it would copy any other.

    That takes a contiguous array of a type that JAX has, which starts on a 64-byte boundary.
    """
    array = np.asarray(x)
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    if dtype == array.dtype and array.flags.c_contiguous and array.ctypes.data % _ALIGNMENT == 0:
        return array
    size = array.size * dtype.itemsize
    memory = np.empty(size + _ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % _ALIGNMENT
    aligned = memory[start : start + size].view(dtype).reshape(array.shape)
    aligned[...] = array
    return aligned


def on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


def one_copy(tree: PyTree[Array]) -> PyTree[np.ndarray]:
    """Brings values that are the same on every device to the host."""
    return jax.tree.map(lambda x: np.asarray(x.addressable_data(0))[0], tree)
