"""Reads an `.npz` archive without unpickling anything.

- The arrays are `x_train` and `y_train`, and optionally `x_test`, `y_test`, `client_train` and
  `client_test`. `val` stands in for a missing `test`.
- Rows of token ids are named `tokens_train`, `token_ids_train` or `input_ids_train` in place of
  `x_train`. Without `y_train`, the target is the next token.
- Spellings such as `X_train`, `trainX`, `train_images`, `train_labels`, `train/x` and plain `x` and
  `y` work. Two spellings of one array are refused.
- Other arrays, such as `x_train_extra`, are named in a warning and never read.
- String labels must be saved with `dtype=str`, since objects would need unpickling.
"""

import math
import struct
import zipfile
from pathlib import Path, PurePosixPath
from typing import Any

import numpy as np
from absl import logging

from normfed.data.labels import abridge
from normfed.data.limits import check_size, memory_limit
from normfed.data.sources import files
from normfed.errors import InputError

_TOKEN_NAMES = ("tokens", "token_ids", "input_ids")
# The field of a `Split` that each word in an array's name stands for.
_FIELDS = {
    **dict.fromkeys(["x", "image", "images", "data", "features"], "x"),
    **dict.fromkeys(["y", "label", "labels", "target", "targets"], "y"),
    **dict.fromkeys(["client", "clients", "client_id", "client_ids"], "client"),
}


def read(path: Path, needs_targets: bool = True, needs_training: bool = True) -> dict[str, Any]:
    """Returns the archive's arrays, and the kind of inputs, as the arguments of `from_arrays`."""
    with open_archive(path) as archive:
        keys = [name.removesuffix(".npy") for name in archive.namelist() if _is_array(name)]
        used = _match_keys(path, keys, needs_targets, needs_training)
        members = {name: f"{key}.npy" for name, key in used.items()}
        sizes = {name: archive.getinfo(member).file_size for name, member in members.items()}
        mapped = set()
        if sum(sizes.values()) > memory_limit():
            examples = (name for name in members if name.startswith("x_"))
            mapped = {name for name in examples if _is_stored_as_it_is(archive, members[name])}
        check_size(sum(size for name, size in sizes.items() if name not in mapped), path)
        arrays = {
            name: (_map_array if name in mapped else read_array)(archive, member)
            for name, member in members.items()
        }
    return {**arrays, "inputs": "tokens" if _content(used["x_train"]) in _TOKEN_NAMES else None}


def read_clients(path: Path) -> dict[str, np.ndarray]:
    """Returns `client_train`, and `client_test` if there is one, from an archive of ids alone."""
    with open_archive(path) as archive:
        keys = [
            key for key in ("client_train", "client_test") if f"{key}.npy" in archive.namelist()
        ]
        if "client_train" not in keys:
            raise InputError(f"{path} needs an array client_train, with an id for each example.")
        check_size(sum(archive.getinfo(f"{key}.npy").file_size for key in keys), path)
        return {key: read_array(archive, f"{key}.npy") for key in keys}


def open_archive(path: Path) -> zipfile.ZipFile:
    """Opens the zip file, or raises an `InputError` if it is none."""
    try:
        return zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, UnicodeDecodeError):
        raise InputError(
            f"{path} is truncated or not an .npz archive. data.name takes a file written by "
            "numpy.savez, a table with data.target, or a folder of IDX files or of images; unpack "
            "other archives first."
        ) from None


def read_array(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    """Returns the array in one `.npy` member, after verifying the member's checksum."""
    where = f"{member.removesuffix('.npy')} in {archive.filename}"
    try:
        with archive.open(member) as file:
            array = np.lib.format.read_array(file, allow_pickle=False)
            # `zipfile` verifies the checksum only at the member's end, which NumPy does not reach
            # if damage to the header has made the shape smaller.
            if file.read(1):
                raise ValueError("it is longer than its header says")
            return array
    except Exception as error:  # zipfile, zlib and NumPy's header parser raise many types
        if "allow_pickle" in str(error):
            raise InputError(
                f"{where} is an object array, which only pickle could load. Save labels with "
                "numpy.asarray(labels, dtype=str), and examples as numbers, all of one size."
            ) from None
        raise InputError(f"{where} is truncated or damaged ({error}).") from error


def _is_stored_as_it_is(archive: zipfile.ZipFile, member: str) -> bool:
    info = archive.getinfo(member)
    fits = info.file_size < Path(str(archive.filename)).stat().st_size
    return fits and info.compress_type == zipfile.ZIP_STORED


def _map_array(archive: zipfile.ZipFile, member: str) -> np.ndarray:
    """Returns an uncompressed member as a view of the file, after verifying its checksum."""
    info, path = archive.getinfo(member), str(archive.filename)
    try:
        with archive.open(member) as file:
            version = np.lib.format.read_magic(file)
            read_header = getattr(np.lib.format, f"read_array_header_{version[0]}_0")
            shape, fortran_order, dtype = read_header(file)
            header_size = file.tell()
            if dtype.hasobject or header_size + math.prod(shape) * dtype.itemsize != info.file_size:
                raise ValueError("its header does not describe its content")
            while file.read(2**24):  # `zipfile` compares the checksum at the member's end.
                pass
        with open(path, "rb") as raw:  # The member follows a zip header with two fields' lengths.
            raw.seek(info.header_offset + 26)
            start = info.header_offset + 30 + sum(struct.unpack("<HH", raw.read(4)))
    except Exception as error:
        raise InputError(f"{member} in {path} is truncated or damaged ({error}).") from error
    return np.memmap(path, dtype, "r", start + header_size, shape, "F" if fortran_order else "C")


def _is_array(member: str) -> bool:
    return member.endswith(".npy") and not PurePosixPath(member).name.startswith(".")


def _content(key: str) -> str:
    """Returns an array's name without its folder and its split."""
    return "_".join(w for w in files.words(key.rpartition("/")[2]) if not files.split_of(w))


def _match_keys(
    path: Path, keys: list[str], needs_targets: bool, needs_training: bool
) -> dict[str, str]:
    """Maps `x_train` and the rest to the archive's names, such as `train_images` or `train/x`."""
    found: dict[str, str] = {}
    # Arrays named as tokens are the examples only if no others are.
    has_x = any(_FIELDS.get(_content(key)) == "x" for key in keys)
    fields = _FIELDS if has_x else _FIELDS | dict.fromkeys(_TOKEN_NAMES, "x")
    for key in keys:
        *_, folder, name = "", *key.split("/")
        field = fields.get(_content(key))
        split = files.split_of(name) or files.split_of(folder) or "train"
        if field and (other := found.setdefault(f"{field}_{split}", key)) != key:
            raise InputError(f"{path} has both {other} and {key}; keep one, or rename the other.")
    if "x_train" not in found and not needs_training:
        found = {k.replace("test", "train"): v for k, v in files.train_and_test(found).items()}
    if "x_train" not in found or (
        needs_targets and "y_train" not in found and _content(found["x_train"]) not in _TOKEN_NAMES
    ):
        raise InputError(
            f"{path} needs arrays named x_train and y_train, but has: {abridge(keys) or 'none'}. "
            "Write it with numpy.savez(path, x_train=..., y_train=..., x_test=..., y_test=...)."
        )
    used = files.train_and_test(found)
    if unused := [key for key in keys if key not in used.values()]:
        logging.warning("Not using these arrays of %s: %s.", path, abridge(unused))
    return used
