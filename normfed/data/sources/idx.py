"""Reads IDX files, the format of MNIST and its relatives, gzipped or not."""

import gzip
import math
import re
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from normfed.data.limits import check_size
from normfed.data.sources import files
from normfed.errors import InputError

# train-images-idx3-ubyte.gz, t10k-labels.idx1-ubyte, emnist-letters-test-images-idx3-ubyte
_NAME = re.compile(
    r"(?:.*[-_.])?(?P<split>[a-z0-9]+)[-_.](?P<role>image|label)s?"
    r"[-_.](?:idx\d?(?:[-_.][a-z]+)??|ubyte)(?:\.gz)?"
)
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def find(folder: Path) -> dict[str, Path]:
    """Returns the folder's IDX files as `x_train`, `y_train` and so on; empty if it has none."""
    found: dict[str, Path] = {}
    for entry in files.entries(folder):
        match = _NAME.fullmatch(entry.name.lower())
        if not match or not (split := files.split_of(match["split"])):
            continue
        # Some unzip tools put each file into a folder of its own name.
        for path in map(Path, files.walk(entry.path) if entry.is_dir() else [entry.path]):
            key = f"{'x' if match['role'] == 'image' else 'y'}_{split}"
            other = found.setdefault(key, path)
            if _spelling(other) != _spelling(path):
                raise InputError(
                    f"{folder} has both {other.name} and {path.name}. "
                    "Point data.name at a folder with one data set."
                )
    if found and not {"x_train", "y_train"} <= found.keys():
        missing = "labels-idx1" if "x_train" in found else "images-idx3"
        raise InputError(f"{folder} has IDX files, but no train-{missing}-ubyte.")
    return files.train_and_test(found)


def read(path: Path) -> np.ndarray:
    """Returns the array in one IDX file."""
    with path.open("rb") as file:
        # By content, since browsers unpack a download and keep the .gz in its name.
        compressed = file.peek(2).startswith(b"\x1f\x8b")
        try:
            return _parse(gzip.GzipFile(fileobj=file) if compressed else file, path)
        except (EOFError, struct.error, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is truncated or damaged. Fetch it again.") from error


def _spelling(path: Path) -> str:
    """Equal for the packed and the unpacked copy of a file."""
    return re.sub(r"[-_.]|gz$", "", path.name.lower())


def _parse(file: BufferedIOBase, path: Path) -> np.ndarray:
    zero, code, rank = struct.unpack(">HBB", file.read(4))
    if zero or code not in _TYPES:
        raise InputError(f"{path} does not start as an IDX file does. Fetch it again.")
    shape = struct.unpack(f">{rank}I", file.read(4 * rank))
    dtype = np.dtype(_TYPES[code])
    size = math.prod(shape) * dtype.itemsize
    check_size(size, path)
    content = file.read(size + 1)  # one more, to reach the end, where gzip checks its sum
    if len(content) != size:
        fault = "is truncated" if len(content) < size else "is longer than it should be"
        raise InputError(f"{path} {fault}: its header gives shape {shape}. Fetch it again.")
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="))
