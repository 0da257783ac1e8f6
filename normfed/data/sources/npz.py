"""Reads an `.npz` archive, never unpickling."""

import zipfile
import zlib
from pathlib import Path

import numpy as np
from absl import logging

from normfed.data.labels import abridge
from normfed.data.limits import check_size
from normfed.data.sources import files
from normfed.errors import InputError

_ROLES = {
    **dict.fromkeys(["x", "image", "images", "data", "features"], "x"),
    **dict.fromkeys(["y", "label", "labels", "target", "targets"], "y"),
    **dict.fromkeys(["client", "clients", "client_id", "client_ids"], "client"),
}


def read(path: Path) -> dict[str, np.ndarray]:
    """Returns the archive's arrays under the names that `from_arrays` takes."""
    try:
        archive = zipfile.ZipFile(path)
    except zipfile.BadZipFile:
        raise InputError(
            f"{path} is truncated or not an .npz archive. data.name takes a file written by "
            "numpy.savez, or a folder of IDX files or of images; unpack other archives first."
        ) from None
    with archive:
        members = {Path(m.filename).stem: m for m in archive.infolist() if _is_array(m.filename)}
        keys = _match_keys(path, list(members))
        check_size(sum(members[key].file_size for key in keys.values()), path)
        return {name: _read_array(archive, members[key]) for name, key in keys.items()}


def _is_array(filename: str) -> bool:
    return filename.endswith(".npy") and not Path(filename).name.startswith(".")


def _match_keys(path: Path, keys: list[str]) -> dict[str, str]:
    """Maps `x_train` and the rest to the archive's own spelling, such as `train_images`."""
    found: dict[str, str] = {}
    for key in keys:
        role = _ROLES.get("_".join(word for word in files.words(key) if not files.split_of(word)))
        split = files.split_of(key) or "train"
        if role and (other := found.setdefault(f"{role}_{split}", key)) != key:
            raise InputError(f"{path} has both {other} and {key}; keep one, or rename the other.")
    if not {"x_train", "y_train"} <= found.keys():
        raise InputError(
            f"{path} needs arrays named x_train and y_train, but has: {abridge(keys) or 'none'}. "
            "Write it with numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    used = files.train_and_test(found)
    if unused := [key for key in keys if key not in used.values()]:
        logging.warning("Not using these arrays of %s: %s.", path, abridge(unused))
    return used


def _read_array(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> np.ndarray:
    where = f"{Path(member.filename).stem} in {archive.filename}"
    try:
        with archive.open(member) as file:
            return np.lib.format.read_array(file, allow_pickle=False)
    except (ValueError, EOFError, MemoryError, zipfile.BadZipFile, zlib.error) as error:
        if "allow_pickle" in str(error):
            raise InputError(
                f"{where} is an object array, which only pickle could load. Save labels with "
                "numpy.asarray(labels, dtype=str), and examples as numbers, all of one size."
            ) from None
        raise InputError(f"{where} is truncated or damaged ({error}).") from error
