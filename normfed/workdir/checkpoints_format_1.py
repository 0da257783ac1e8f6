"""Reads a checkpoint of format 1: a folder `checkpoints/<round>/` that Orbax wrote.

It is a TensorStore database of byte arrays. Array "0" is a JSON list with the name, type and shape
of the arrays "1", "2" and so on, of which the empty ones are left out. "sha256" covers them all.
"""

import ast
import hashlib
import json
import os
import re

import numpy as np
from etils import epath


def read(path: epath.Path) -> dict[str, np.ndarray]:
    """The arrays, under the names that the current format gives them."""
    import ml_dtypes  # noqa: F401 (It teaches NumPy the name bfloat16.)
    import tensorstore

    name = os.fspath(path)
    base = f"{name}/" if "://" in name else {"driver": "file", "path": f"{name}/"}
    database = {"driver": "ocdbt", "base": base}
    keys = tensorstore.KvStore.open(database).result().list().result()
    parts = {}
    for key in sorted({key.decode().partition("/")[0] for key in keys}):
        stored = tensorstore.open({"driver": "zarr", "kvstore": database | {"path": key}})
        parts[key] = stored.result().read().result().tobytes()
    if parts.pop("sha256", None) != hashlib.sha256(b"".join(parts.values())).digest():
        raise ValueError("its checksum is missing or does not match")
    return {
        _current_name(name): np.frombuffer(parts.get(str(i), b""), dtype).reshape(shape)
        for i, (name, dtype, shape) in enumerate(json.loads(parts["0"]), 1)
    }


def _current_name(name: str) -> str:
    """The server optimizer's state had keys like `('params', 'dense', 'bias')`. Now it nests."""
    found = re.fullmatch(r"(server\.optimizer.*?)\[(\('params', .*\))\]", name)
    if not found:
        return name
    return found[1] + "".join(f"[{part!r}]" for part in ast.literal_eval(found[2])[1:])
