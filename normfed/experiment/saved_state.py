"""Turns the training state into the named arrays of a checkpoint, and back."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from normfed import federated
from normfed.errors import InputError
from normfed.federated.parallel.devices import one_copy


def save_state(state: federated.State) -> dict[str, np.ndarray]:
    """The clients' states are stacked, in the order of `client_ids`."""
    arrays = _by_name("server", one_copy(state.server))
    if ids := sorted(state.clients):
        stacked = jax.tree.map(lambda *x: np.stack(x), *(state.clients[i] for i in ids))
        arrays |= {"client_ids": np.array(ids), **_by_name("clients", stacked)}
    return arrays


def restore_state(
    round: int,
    arrays: Mapping[str, np.ndarray],
    fresh: federated.State,
    federation: federated.Federation,
) -> federated.State:
    """The saved state, in the structure and the types of a fresh one."""
    server = one_copy(fresh.server)
    expected = _by_name("server", server)
    # Format 1 kept no optimizer state for private parameters. Their steps are never used.
    private = tuple("".join(f"[{part!r}]" for part in key[1:]) for key in federation.roles.private)
    unused = {
        name: value
        for name, value in expected.items()
        if name.startswith("server.optimizer") and name.endswith(private)
    }
    arrays = unused | dict(arrays)
    saved = {name: value.shape for name, value in arrays.items() if name.startswith("server")}
    if saved != {name: value.shape for name, value in expected.items()}:
        raise InputError("The checkpoint is of a model with other layers. Use another workdir.")

    def fill(prefix: str, like: Any, index: Any = ...) -> Any:
        leaves = [
            _as_type(arrays[name][index], leaf.dtype)
            for name, leaf in _by_name(prefix, like).items()
        ]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    ids = arrays.get("client_ids", np.zeros(0))
    return fresh._replace(
        round=round,
        server=federation.devices.replicate(fill("server", server)),
        clients={int(i): fill("clients", fresh.newcomer, (row, ...)) for row, i in enumerate(ids)},
    )


def _as_type(array: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """NumPy's files hold a type that it lacks, such as bfloat16, as raw bytes."""
    return array.view(dtype).copy() if array.dtype.kind == "V" else array.astype(dtype)


def _by_name(prefix: str, tree: Any) -> dict[str, Any]:
    return {prefix + jax.tree_util.keystr(p): leaf for p, leaf in jax.tree.leaves_with_path(tree)}
