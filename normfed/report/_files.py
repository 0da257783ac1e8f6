"""Paths, which may be local or in an object store, and writing that a kill cannot tear."""

import os
import uuid

from etils import epath

PathLike = str | os.PathLike


def as_path(path: PathLike) -> epath.Path:
    name = os.fspath(path)
    # epath's own `resolve` does not follow links, so one folder could have many names.
    return epath.Path(name if "://" in name else os.path.realpath(os.path.expanduser(name)))


def write(path: epath.Path, content: bytes | str) -> None:
    """Replaces a file in one step. Two reports may be written to one folder at once."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex}.partial"
    try:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)
