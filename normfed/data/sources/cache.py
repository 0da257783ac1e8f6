"""Keeps decoded arrays on disk, for the sources that are slow to read.

An entry is a line of JSON and then the arrays' bytes. Unlike an `.npz` it can be mapped into
memory, which halves the time of a load.
"""

import contextlib
import hashlib
import json
import math
import mmap
import os
import uuid
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import BinaryIO

import numpy as np
from absl import logging

_FORMAT = 2  # raise it when a reader starts to return something else for the same files
_ALIGNMENT = 64


class Entry:
    """One source's place in the cache, valid while none of `paths` changes."""

    def __init__(self, source: str, paths: Iterable[str]):
        root = os.path.expanduser(os.environ.get("NORMFED_CACHE") or "~/.cache/normfed")
        self._path = Path(root, "data", f"{_hash(source)}.arrays")
        # Taken before the source is read, so a file that changes meanwhile is read again next time.
        self._stamp = _hash(_FORMAT, [_stamp(path) for path in paths])

    def fetch(self) -> dict[str, np.ndarray] | None:
        """Returns the stored arrays, or None if they are missing, stale or damaged."""
        with contextlib.suppress(OSError, ValueError, KeyError), self._path.open("rb") as file:
            header = json.loads(file.readline())
            if header["stamp"] == self._stamp:
                return _map_arrays(file, header["arrays"])
        return None

    def store(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Replaces the entry if the cache can be written, and returns `arrays`."""
        layout = [(key, a.dtype.str, a.shape, zlib.crc32(a.data)) for key, a in arrays.items()]
        # Written aside and renamed, so that jobs that share the cache never see half a file.
        partial = self._path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                file.write(json.dumps({"stamp": self._stamp, "arrays": layout}).encode() + b"\n")
                for array in arrays.values():
                    file.write(bytes(-file.tell() % _ALIGNMENT))
                    file.write(array.data)
            # Another job may have got there first, and NFS takes a replaced file from its readers.
            if self.fetch() is None:
                partial.replace(self._path)
        except OSError as error:
            logging.warning("Not caching the data (%s). NORMFED_CACHE sets the folder.", error)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        return arrays


def _map_arrays(file: BinaryIO, layout: list) -> dict[str, np.ndarray]:
    content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY)  # writes stay in this process
    arrays, offset = {}, file.tell()
    for key, dtype, shape, checksum in layout:
        offset += -offset % _ALIGNMENT
        arrays[key] = np.frombuffer(content, dtype, math.prod(shape), offset).reshape(shape)
        offset += arrays[key].nbytes
        if zlib.crc32(arrays[key].data) != checksum:
            raise ValueError(f"{key} is damaged")
    return arrays


def _hash(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def _stamp(path: str) -> tuple[str, int, int, int]:
    status = os.stat(path)
    # The change time catches a replacement that keeps the size and modification time.
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
