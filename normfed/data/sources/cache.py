"""Keeps decoded arrays on disk, for the sources that are slow to read.

Each source has one uncompressed `.npz` archive, whose zip checksums reveal damage.

Image folders and local TFDS data sets are kept under `data/` in `$NORMFED_CACHE`, by default
`~/.cache/normfed`. An entry is rebuilt when it is damaged or a source file is added, removed or
changed. Jobs may share the cache, and it may be deleted between runs. If it cannot be written, a
warning says so and the run goes on.
"""

import contextlib
import hashlib
import os
import uuid
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging

from normfed.data.sources import npz
from normfed.errors import InputError

CACHE_FORMAT = 4  # Raise it when a reader starts to return something else for the same files.

# The name of an extra array that holds the version of the source files, and then the names of
# the other arrays. Zip has no checksum for its list of members, so damage could hide one.
_MANIFEST = "manifest"


class Entry:
    """The cached arrays of one source, which are valid until one of its files changes.

    Args:
      source: a text that identifies the source and the options it is read with.
      paths: the source's files.
    """

    def __init__(self, source: str, paths: Iterable[str]):
        root = os.path.expanduser(os.environ.get("NORMFED_CACHE") or "~/.cache/normfed")
        self._path = Path(root, "data", f"{_hash(source)}.npz")
        # This is taken before the source is read, so that a file that changes during the reading
        # is read again next time.
        self._version = _hash(CACHE_FORMAT, [_file_version(path) for path in paths])

    def fetch(self) -> dict[str, np.ndarray] | None:
        """Returns the stored arrays, or None if they are missing, stale or damaged."""
        with contextlib.suppress(OSError, InputError), npz.open_archive(self._path) as archive:
            version, *names = npz.read_array(archive, f"{_MANIFEST}.npy").tolist()
            if version == self._version:
                return {name: npz.read_array(archive, f"{name}.npy") for name in names}
        return None

    def store(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Replaces the entry if the cache can be written, and returns `arrays`."""
        members: dict[str, Any] = {_MANIFEST: np.array([self._version, *arrays]), **arrays}
        # The file is written under another name and then renamed, so that jobs that share the
        # cache never see half of it.
        partial = self._path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                np.savez(file, **members)
            # Another job may have stored the entry meanwhile. It is then left alone, because on
            # NFS, replacing a file breaks the jobs that are reading it.
            if self.fetch() is None:
                partial.replace(self._path)
        except OSError as error:
            logging.warning("Not caching the data (%s). NORMFED_CACHE sets the folder.", error)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        return arrays


def _hash(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def _file_version(path: str) -> tuple[str, int, int, int]:
    status = os.stat(path)
    # The change time catches a replacement that keeps the size and the modification time.
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
