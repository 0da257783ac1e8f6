"""Finds who wrote each digit of a folder of IDX files, for the `natural` partition.

QMNIST (Yadav and Bottou 2019) traces every MNIST digit to its writer. Its label files have eight
columns, and list MNIST's digits in MNIST's order, followed by further test digits.
"""

import os
from pathlib import Path

import numpy as np

from normfed.data.sources import files, npz
from normfed.errors import InputError

_COLUMNS, _CLASS, _WRITER = 8, 0, 2

_Arrays = dict[str, np.ndarray]


def with_writers(arrays: _Arrays, folder: Path, client_feature: str) -> _Arrays:
    """Returns the arguments of `from_arrays`, given those with QMNIST's labels as `qmnist_*`."""
    result = {key: array for key, array in arrays.items() if not key.startswith("qmnist_")}
    for split in ("train", "test"):
        if f"qmnist_{split}" in arrays and f"x_{split}" in arrays:
            result |= _from_qmnist(arrays, split, folder)
    if client_feature.lower().endswith(".npz"):
        return result | npz.read_clients(Path(os.path.expanduser(client_feature)))
    if client_feature not in ("", "writer"):
        raise InputError(
            f"For IDX files, data.client_feature={client_feature!r} must be writer, or the path "
            "of an .npz with client_train."
        )
    if not client_feature or "client_train" in result:
        return result
    archives = [Path(e) for e in files.entries(folder) if e.name.lower().endswith(".npz")]
    if len(archives) != 1:
        raise InputError(
            f"data.client_feature=writer needs QMNIST's qmnist-train-labels-idx2-int.gz in "
            f"{folder}. Or set it to the path of an .npz with client_train."
        )
    return result | npz.read_clients(archives[0])


def _from_qmnist(arrays: _Arrays, split: str, folder: Path) -> _Arrays:
    rows = arrays[f"qmnist_{split}"]
    if rows.ndim != 2 or rows.shape[1] != _COLUMNS:
        raise InputError(f"QMNIST's {split} labels in {folder} lack columns. Fetch them again.")
    rows = rows[: len(arrays[f"x_{split}"])]
    if not np.array_equal(arrays.get(f"y_{split}", rows[:, _CLASS]), rows[:, _CLASS]):
        raise InputError(
            f"QMNIST's {split} labels do not match the other {split} labels in {folder}, so its "
            "writers belong to other images. Use it with MNIST's or its own images."
        )
    return {f"y_{split}": rows[:, _CLASS], f"client_{split}": rows[:, _WRITER]}
