"""Turns the training state into the named arrays of a checkpoint, and back.

The clients' states can be most of a run's memory. So they are saved in blocks of a few clients, and
neither saving nor restoring holds a second copy of more than one block.
"""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np

from normfed.errors import InputError
from normfed.federated.federation import Federation
from normfed.federated.parallel.devices import one_copy
from normfed.federated.state import State

_BLOCK_BYTES = 16 * 2**20


@dataclasses.dataclass(frozen=True)
class _Stack:
    """Arrays that are stacked only when NumPy comes to write them."""

    arrays: Sequence[np.ndarray]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.stack(self.arrays)


def save_state(state: State) -> dict[str, Any]:
    """In each block the clients' states are stacked, in the order of that block's `client_ids`."""
    arrays = _by_name("server", one_copy(state.server))
    client_bytes = sum(leaf.nbytes for leaf in jax.tree.leaves(state.newcomer))
    ids, size = sorted(state.clients), max(_BLOCK_BYTES // max(client_bytes, 1), 1)
    for number, start in enumerate(range(0, len(ids), size)):
        block = ids[start : start + size]
        stacked = jax.tree.map(lambda *x: _Stack(x), *(state.clients[i] for i in block))
        ids_name, prefix = _block_names(number)
        arrays |= {ids_name: np.array(block), **_by_name(prefix, stacked)}
    return arrays


def restore_state(
    round: int,
    arrays: dict[str, np.ndarray],
    fresh: State,
    federation: Federation,
) -> State:
    """The saved state, in the structure and the types of a fresh one. It empties `arrays`."""
    server = one_copy(fresh.server)
    expected = _by_name("server", server)
    saved = {name: value.shape for name, value in arrays.items() if name.startswith("server")}
    if saved != {name: value.shape for name, value in expected.items()}:
        raise InputError("The checkpoint is of a model with other layers. Use another workdir.")

    def take(prefix: str, like: Any) -> Any:
        named = _by_name(prefix, like)
        leaves = [_as_type(arrays.pop(name), leaf.dtype) for name, leaf in named.items()]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    clients = {}
    for ids_name, prefix in map(_block_names, itertools.count()):
        if ids_name not in arrays:
            break
        stacked = take(prefix, fresh.newcomer)
        for row, client in enumerate(arrays.pop(ids_name).tolist()):
            clients[client] = jax.tree.map(lambda x, row=row: x[row, ...].copy(), stacked)
    on_devices = federation.devices.replicate(take("server", server))
    return fresh._replace(round=round, server=on_devices, clients=clients)


def _block_names(number: int) -> tuple[str, str]:
    """The name of a block's ids, and the prefix of its arrays."""
    suffix = f"_{number}" if number else ""
    return f"client_ids{suffix}", f"clients{suffix}"


def _as_type(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """NumPy's files hold a type that it lacks, such as bfloat16, as raw bytes."""
    return array.view(dtype) if array.dtype.kind == "V" else array.astype(dtype, copy=False)


def _by_name(prefix: str, tree: Any) -> dict[str, Any]:
    return {prefix + jax.tree_util.keystr(p): leaf for p, leaf in jax.tree.leaves_with_path(tree)}
