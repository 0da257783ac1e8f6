"""Paths, which may be local or in an object store, and writes that are never left half done."""

import contextlib
import json
import os
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from etils import epath

from normfed.errors import InputError
from normfed.workdir import buckets, locks

PathLike = str | os.PathLike

RELAUNCH = "Launch the run again to rebuild it from the checkpoint."


def as_path(path: PathLike) -> epath.Path:
    """The one absolute name of a local path, or a remote path as it is."""
    name = os.fspath(path)
    if is_remote(name):
        return buckets.as_path(name)
    # epath's own `resolve` does not follow links, so one folder could have many names.
    return epath.Path(os.path.realpath(os.path.expanduser(name)))


@contextlib.contextmanager
def replacing(path: epath.Path) -> Iterator[epath.Path]:
    """Yields a temporary path to write to, which then replaces `path` in one step.

    A kill or a full disk thus leaves the old file whole, and two writers cannot mix their bytes.
    """
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.parent / f".{path.name}.{uuid.uuid4().hex}.partial"
    try:
        yield partial
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write(path: epath.Path, content: bytes | str) -> None:
    """Replaces a file in one step."""
    with replacing(path) as partial:
        partial.write_bytes(content.encode() if isinstance(content, str) else content)


def write_json(path: epath.Path, value: object, indent: int | None = 2) -> None:
    write(path, json.dumps(value, indent=indent) + "\n")


def read_json(path: epath.Path) -> Any:
    """The file's content, or None if there is no such file."""
    if not path.exists():
        return None
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise DamagedError(path, error) from error


class DamagedError(InputError):
    """A file of a workdir that cannot be read. The message is one line with the file's name."""

    def __init__(self, path: epath.Path, cause: object, cure: str = "") -> None:
        super().__init__(path, " ".join(str(cause).split())[:120].rstrip("."), cure)
        self.path = path

    def __str__(self) -> str:
        return "{} is damaged: {}. {}".format(*self.args).rstrip()


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[None]:
    """Creates the folder and holds its lock, which does not outlast the process however it ends."""
    folder.mkdir(parents=True, exist_ok=True)
    # Object stores have no such lock.
    with contextlib.nullcontext() if is_remote(folder) else locks.held(Path(folder)):
        yield


def is_remote(path: PathLike) -> bool:
    return "://" in os.fspath(path)
