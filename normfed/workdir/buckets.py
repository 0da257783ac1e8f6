"""Paths in an object store that fail as local ones do, with an `OSError`.

etils reaches a bucket through TensorFlow if that is installed, and else through fsspec. Both raise
errors of their own types, which no caller of a path expects.
"""

import contextlib
import functools
import os
from collections.abc import Callable, Iterator
from typing import Any

from etils import epath
from etils.epath import gpath

from normfed.errors import InputError


class BucketError(OSError):
    """The store could not be reached, or refused. That says nothing about a file's content."""


def as_path(name: str) -> epath.Path:
    try:
        path = epath.Path(name)
    except KeyError:
        raise InputError(f"{name} is neither a local path nor in a store like gs://.") from None
    return _BucketPath(name) if isinstance(path, gpath.PosixGPath) else path


@contextlib.contextmanager
def os_errors(path: epath.Path) -> Iterator[None]:
    """Turns whatever a store's client raises into an `OSError` of one line that names `path`.

    The errors of a local path pass unchanged.
    """
    try:
        yield
    except (FileNotFoundError, FileExistsError, BucketError):
        raise
    except Exception as error:
        if "://" not in os.fspath(path):
            raise
        kind = type(error).__name__
        # Importing TensorFlow just to compare with its class would take seconds.
        fault = FileNotFoundError if kind == "NotFoundError" else BucketError
        raise fault(f"{path}: {kind}: {' '.join(str(error).split())[:300].rstrip('.')}") from error


def _guarded(method: Callable[..., object]) -> Any:
    @functools.wraps(method)
    def call(path: epath.Path, *args: object, **kwargs: object) -> object:
        with os_errors(path):
            result = method(path, *args, **kwargs)
            # A listing is lazy, and would otherwise fail later, in the caller's loop.
            return iter(list(result)) if isinstance(result, Iterator) else result

    return call


class _BucketPath(gpath.PosixGPath):
    """The paths that are derived from it, by `/`, `parent` or a listing, are of this class too."""

    exists = _guarded(gpath.PosixGPath.exists)
    is_dir = _guarded(gpath.PosixGPath.is_dir)
    stat = _guarded(gpath.PosixGPath.stat)
    iterdir = _guarded(gpath.PosixGPath.iterdir)
    mkdir = _guarded(gpath.PosixGPath.mkdir)
    rmtree = _guarded(gpath.PosixGPath.rmtree)
    unlink = _guarded(gpath.PosixGPath.unlink)
    rename = _guarded(gpath.PosixGPath.rename)
    replace = _guarded(gpath.PosixGPath.replace)
    copy = _guarded(gpath.PosixGPath.copy)

    def glob(self, pattern: str) -> Iterator[Any]:
        try:
            return _guarded(gpath.PosixGPath.glob)(self, pattern)
        except FileNotFoundError:  # A missing local folder has no matches either.
            return iter([])

    @contextlib.contextmanager
    def open(self, *args: Any, **kwargs: Any) -> Iterator[Any]:  # type: ignore[override]
        """The caller's own errors pass unchanged, so that damage is not taken for an outage."""
        stack = contextlib.ExitStack()
        with os_errors(self):
            file = stack.enter_context(super().open(*args, **kwargs))
        try:
            yield _File(file, self)
        except Exception as error:
            # A reader such as `zipfile` reports a failed read as a bad file.
            if isinstance(error.__context__, BucketError):
                raise error.__context__ from None
            raise
        finally:
            with os_errors(self):  # Closing is what uploads the file.
                stack.close()


class _File:
    """`zipfile` needs this too: it takes an `OSError` from `seek` to mean that it must stream."""

    def __init__(self, file: Any, path: epath.Path) -> None:
        self._file, self._path = file, path

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._file, name)
        return os_errors(self._path)(found) if callable(found) else found

    def __iter__(self) -> Iterator[str | bytes]:
        with os_errors(self._path):
            yield from self._file
