"""Keeps decoded arrays on disk, for the sources that are slow to read."""

import contextlib
import hashlib
import os
import uuid
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np
from absl import logging

_FORMAT = 1  # raise it when a reader starts to return something else for the same files


class Entry:
    """One source's place in the cache, valid while none of `paths` changes."""

    def __init__(self, source: str, paths: Iterable[str]):
        root = os.path.expanduser(os.environ.get("NORMFED_CACHE") or "~/.cache/normfed")
        self._path = Path(root, "data", f"{_hash(source)}.npz")
        # Taken before the source is read, so a file that changes meanwhile is read again next time.
        self._stamp = _hash(_FORMAT, [_stamp(path) for path in paths])

    def fetch(self) -> dict[str, np.ndarray] | None:
        """Returns the stored arrays, or None if they are missing, stale or damaged."""
        with (
            contextlib.suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile),
            self._path.open("rb") as file,
            np.load(file, allow_pickle=False) as stored,
        ):
            if stored["stamp"] == self._stamp:
                return {key: stored[key] for key in stored if key != "stamp"}
        return None

    def store(self, arrays: dict[str, np.ndarray]) -> dict[str, np.ndarray]:
        """Replaces the entry if the cache can be written, and returns `arrays`."""
        content: dict[str, Any] = {"stamp": self._stamp, **arrays}
        # Written aside and renamed, so that jobs that share the cache never see half a file.
        partial = self._path.with_suffix(f".{uuid.uuid4().hex}.partial")
        try:
            partial.parent.mkdir(parents=True, exist_ok=True)
            with partial.open("wb") as file:
                np.savez(file, **content)
            partial.replace(self._path)
        except OSError as error:
            logging.warning("Not caching the data (%s). NORMFED_CACHE sets the folder.", error)
        finally:
            with contextlib.suppress(OSError):
                partial.unlink()
        return arrays


def _hash(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def _stamp(path: str) -> tuple[str, int, int, int]:
    status = os.stat(path)
    # The change time catches a replacement that keeps the size and modification time.
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns
