"""Saves and restores the training state with Orbax.

The state is the same in every process and small enough for the host, so a checkpoint is NumPy
arrays by name, written by one process. It has no trace of the devices that it came from.
"""

import hashlib
import json
from typing import Any

import jax
import numpy as np
from absl import logging
from etils import epath

from normfed import federated
from normfed.errors import InputError
from normfed.federated.devices import first

Arrays = dict[str, np.ndarray]

_KEPT = 2


def to_arrays(state: federated.State) -> Arrays:
    arrays = {"round": np.array(state.round), **_by_name("server", first(state.server))}
    if ids := sorted(state.clients):
        stacked = jax.tree.map(lambda *x: np.stack(x), *(state.clients[i] for i in ids))
        arrays |= {"client_ids": np.array(ids), **_by_name("clients", stacked)}
    return arrays


def from_arrays(
    arrays: Arrays, fresh: federated.State, federation: federated.Federation
) -> federated.State:
    """The saved state, in the structure of a fresh one."""

    def fill(prefix: str, like: Any, index: Any = ...) -> Any:
        leaves = [arrays[name][index].copy() for name in _by_name(prefix, like)]
        return jax.tree.unflatten(jax.tree.structure(like), leaves)

    saved = {name: value.shape for name, value in arrays.items() if name.startswith("server")}
    if saved != {name: x.shape[1:] for name, x in _by_name("server", fresh.server).items()}:
        raise InputError("The checkpoint is of a model with other layers. Use another workdir.")
    ids = arrays.get("client_ids", np.zeros(0))
    return fresh._replace(
        round=int(arrays["round"]),
        server=federation.devices.replicate(fill("server", fresh.server)),
        clients={int(i): fill("clients", fresh.newcomer, row) for row, i in enumerate(ids)},
    )


def save(folder: epath.Path, arrays: Arrays) -> None:
    """Adds a checkpoint, and only then removes older ones."""
    round, names = int(arrays["round"]), sorted(arrays)
    # Orbax keys become file names and may not hold an empty array, so the leaves are raw bytes
    # under numbers, with an index that names them.
    index = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    parts = [json.dumps(index).encode(), *(arrays[name].tobytes() for name in names)]
    tree = {str(i): np.frombuffer(part, np.uint8) for i, part in enumerate(parts) if part}
    tree["sha256"] = _digest(tree)
    try:
        with _checkpointer() as checkpointer:
            checkpointer.save(folder / str(round), tree, force=True)
    except ValueError as error:  # how TensorStore reports a full disk
        cause = str(error).split(" [")[0].rpartition(": ")[2]
        raise OSError(f"Round {round} could not be saved in {folder}: {cause}") from error
    finally:
        # Later rounds are there only if they were damaged. The rest is from interrupted saves.
        keep = [str(each) for each in _rounds(folder) if each <= round][:_KEPT]
        for path in folder.glob("[0-9]*"):
            if path.name not in keep:
                path.rmtree()


def restore(folder: epath.Path) -> Arrays:
    """The newest checkpoint that is whole; nothing if there is none."""
    rounds = _rounds(folder)
    for round in rounds:
        try:
            return _read(folder / str(round))
        except Exception as error:  # damage can surface as any kind of error, in any layer
            cause = str(error).partition("\n")[0][:120]
            logging.warning(
                "The checkpoint of round %d is damaged (%s). Falling back to the one before.",
                round,
                cause,
            )
    if rounds:
        raise InputError(f"Every checkpoint in {folder} is damaged. Remove it to start afresh.")
    return {}


def _read(path: epath.Path) -> Arrays:
    with _checkpointer() as checkpointer:
        tree = checkpointer.restore(path)
    if not np.array_equal(tree.pop("sha256"), _digest(tree)):
        raise ValueError("its checksum does not match")
    return {
        name: np.frombuffer(tree.get(str(i), b""), dtype).reshape(shape)
        for i, (name, dtype, shape) in enumerate(json.loads(tree["0"].tobytes()), 1)
    }


def _checkpointer() -> Any:
    import orbax.checkpoint as ocp  # slow to import, and not needed before the first save

    here = jax.process_index()
    alone = ocp.options.MultiprocessingOptions(primary_host=here, active_processes={here})
    handler = ocp.PyTreeCheckpointHandler(multiprocessing_options=alone)
    return ocp.Checkpointer(handler, multiprocessing_options=alone)


def _rounds(folder: epath.Path) -> list[int]:
    """Newest first. Orbax gives a checkpoint its name only when it is complete."""
    return sorted((int(p.name) for p in folder.glob("*") if p.name.isdigit()), reverse=True)


def _by_name(prefix: str, tree: Any) -> dict[str, Any]:
    return {prefix + jax.tree_util.keystr(p): leaf for p, leaf in jax.tree.leaves_with_path(tree)}


def _digest(tree: Arrays) -> np.ndarray:
    digest = hashlib.sha256()
    for name in sorted(tree):
        digest.update(tree[name].data)
    return np.frombuffer(digest.digest(), np.uint8)
