"""Reads IDX files, the format of MNIST and its relatives, gzipped or not.

The folder has `train-images-idx3-ubyte` and `train-labels-idx1-ubyte`, and the same two with `t10k`
or `test`, as torchvision's `MNIST/raw/` does. They may share a prefix such as `emnist-letters-`, by
which EMNIST's images are known and turned upright. Other IDX files are named in a warning and never
read.

`data.client_feature=writer` makes MNIST's writers the clients, if QMNIST's
`qmnist-train-labels-idx2-int.gz` is in the folder. It may instead be the path of an `.npz` with
`client_train`.
"""

import gzip
import math
import re
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np
from absl import logging

from normfed.config.rules import Rules
from normfed.data.labels import abridge
from normfed.data.limits import check_size, memory_limit
from normfed.data.sources import files
from normfed.errors import InputError

# It matches names such as train-images-idx3-ubyte.gz, t10k-labels.idx1-ubyte and
# emnist-letters-test-images-idx3-ubyte.
_NAME = re.compile(
    r"(?P<prefix>(?:.*[-_.])?)(?P<split>[a-z0-9]+)[-_.](?P<content>image|label)s?"
    r"[-_.](?:idx\d?(?:[-_.][a-z]+)??|ubyte)(?:\.gz)?"
)
_QMNIST = re.compile(r"qmnist-(train|test)-labels-idx2-int(\.gz)?")
_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}


def is_in(folder: Path) -> bool:
    """Returns whether the folder holds anything with the name of an IDX file."""
    return any(_NAME.fullmatch(entry.name.lower()) for entry in files.entries(folder))


def find(folder: Path, rules: Rules) -> dict[str, Path]:
    """Returns the folder's IDX files as `x_train`, `y_train` and so on; empty if it has none.

    QMNIST's labels, which may lie beside MNIST's own, are `qmnist_train` and `qmnist_test`.
    """
    found: dict[str, Path] = {}
    prefixes: dict[Path, str] = {}
    unused = []
    for entry in files.entries(folder):
        if not (match := _NAME.fullmatch(entry.name.lower())):
            continue
        if not (split := files.split_of(match["split"])):
            unused.append(entry.name)
            continue
        if _QMNIST.fullmatch(entry.name.lower()) and entry.is_file():
            found.setdefault(f"qmnist_{split}", Path(entry))
            continue
        # Some unzip tools put each file into a folder of its own name.
        for path in map(Path, files.walk(entry.path) if entry.is_dir() else [entry.path]):
            key = f"{'x' if match['content'] == 'image' else 'y'}_{split}"
            prefixes[path] = re.sub("[-_.]", "", match["prefix"])
            other = found.setdefault(key, path)
            if _spelling(other) != _spelling(path):
                raise InputError(
                    f"{folder} has both {other.name} and {path.name}. "
                    "Point data.name at a folder with one data set."
                )
    if found and not ("x_train" in found and found.keys() & {"y_train", "qmnist_train"}):
        missing = "labels-idx1" if "x_train" in found else "images-idx3"
        raise InputError(f"{folder} has IDX files, but no train-{missing}-ubyte.")
    used = files.train_and_test(found)
    if unused := unused + [path.name for path in found.values() if path not in used.values()]:
        logging.warning("Not using these IDX files of %s: %s.", folder, abridge(unused))
    if rules.judge_arrays and len({prefixes[p] for p in used.values() if p in prefixes}) > 1:
        raise InputError(
            f"The IDX files in {folder} are named like those of different data sets: "
            f"{abridge(path.name for path in used.values())}. If they are one, name them alike."
        )
    return used


def is_sideways(path: Path) -> bool:
    """Whether the file has EMNIST's images, which are stored column by column."""
    return bool(re.search(r"(?<![a-z])emnist.*image", path.name.lower()))


def read(path: Path) -> np.ndarray:
    """Returns the array in one IDX file."""
    with path.open("rb") as file:
        # The content decides, since browsers may unpack a download and keep .gz in its name.
        compressed = file.peek(2).startswith(b"\x1f\x8b")
        try:
            return _parse(gzip.GzipFile(fileobj=file) if compressed else file, path)
        except (EOFError, struct.error, gzip.BadGzipFile, zlib.error) as error:
            raise InputError(f"{path} is truncated or damaged. Fetch it again.") from error


def _spelling(path: Path) -> str:
    """Returns a form of the file's name that its gzipped and unpacked copies have in common."""
    return re.sub(r"[-_.]|gz$", "", path.name.lower())


def _parse(file: BufferedIOBase, path: Path) -> np.ndarray:
    zero, code, rank = struct.unpack(">HBB", file.read(4))
    if zero or code not in _TYPES:
        raise InputError(f"{path} does not start as an IDX file does. Fetch it again.")
    shape = struct.unpack(f">{rank}I", file.read(4 * rank))
    dtype = np.dtype(_TYPES[code])
    size = math.prod(shape) * dtype.itemsize
    # Only an uncompressed file of bytes that has the right length can be used as it lies on disk.
    as_on_disk = dtype == np.uint8 and not isinstance(file, gzip.GzipFile)
    if size > memory_limit() // 2 and as_on_disk and path.stat().st_size == file.tell() + size:
        return np.memmap(path, dtype, "r", file.tell(), shape)
    check_size(size, path)
    # Asking for one byte more reaches the end of the file, where gzip verifies its checksum.
    content = file.read(size + 1)
    if len(content) != size:
        fault = "is truncated" if len(content) < size else "is longer than it should be"
        raise InputError(f"{path} {fault}: its header gives shape {shape}. Fetch it again.")
    return np.frombuffer(content, dtype).reshape(shape).astype(dtype.newbyteorder("="))
