"""Keeps decoded arrays on disk, for the sources that are slow to read."""

import contextlib
import hashlib
import os
import uuid
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

import numpy as np
from absl import logging

_FORMAT = 1  # raise it when a reader starts to return something else for the same files


def cached(
    source: str, paths: Iterable[str], read: Callable[[], dict[str, np.ndarray]]
) -> dict[str, np.ndarray]:
    """Returns `read()`, from the cache if none of `paths` has changed since it was stored.

    Each `source` has one entry, which a change replaces.
    """
    root = os.path.expanduser(os.environ.get("NORMFED_CACHE") or "~/.cache/normfed")
    entry = Path(root, "data", f"{_hash(source)}.npz")
    # Taken before reading, so that a file that changes meanwhile is read again next time.
    stamp = _hash(_FORMAT, [_stamp(path) for path in paths])
    try:
        with entry.open("rb") as file, np.load(file, allow_pickle=False) as stored:
            if stored["stamp"] == stamp:
                return {key: stored[key] for key in stored if key != "stamp"}
    except (OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile):
        pass  # missing or damaged
    arrays = read()
    _store(entry, {"stamp": np.array(stamp), **arrays})
    return arrays


def _hash(*values: object) -> str:
    return hashlib.sha256(ascii(values).encode()).hexdigest()[:32]


def _stamp(path: str) -> tuple[str, int, int, int]:
    status = os.stat(path)
    # The change time catches a replacement that keeps the size and modification time.
    return path, status.st_size, status.st_mtime_ns, status.st_ctime_ns


def _store(entry: Path, arrays: dict[str, np.ndarray]) -> None:
    # Written aside and renamed, so that jobs that share the cache never see half a file.
    partial = entry.with_suffix(f".{uuid.uuid4().hex}.partial")
    try:
        entry.parent.mkdir(parents=True, exist_ok=True)
        with partial.open("wb") as file:
            np.savez(file, allow_pickle=False, **arrays)
        partial.replace(entry)
    except OSError as error:
        logging.warning("Not caching the data (%s). NORMFED_CACHE sets the folder.", error)
    finally:
        with contextlib.suppress(OSError):
            partial.unlink()
