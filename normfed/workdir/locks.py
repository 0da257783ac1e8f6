"""Keeps a second launch out of a local folder, without ever locking out a relaunch.

- With `flock`, a second launch is refused at once, and the lock ends with its process.
- Without it, as on Lustre with `noflock`, the second launch watches the first one's `.lease-*`
  file. It is refused if that changes, and takes over after 60 s of silence. So a relaunch after a
  kill waits a minute, and a suspended job counts as dead.
- On Lustre with `localflock`, it is refused only on the same node.
- In a `gs://` workdir it is not noticed.
"""

import contextlib
import errno
import itertools
import sys
import tempfile
import threading
import time
import uuid
from collections.abc import Iterator
from pathlib import Path

import filelock
from absl import logging

from normfed.errors import InputError

_BEAT_SECONDS = 2.0
_SILENCE_SECONDS = 60.0  # A busy file server can stall a living process for a good while.


@contextlib.contextmanager
def held(folder: Path) -> Iterator[None]:
    """Raises an `InputError` if a living process holds the folder."""
    with _system_lock(folder) if _has_flock(folder) else _lease(folder):
        yield


def _has_flock(folder: Path) -> bool:
    """Without it filelock would use a marker, which a killed job leaves behind for good."""
    if sys.platform == "win32":
        return True
    import fcntl

    with tempfile.TemporaryFile(dir=folder, prefix=".") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            if error.errno in (errno.ENOSYS, errno.ENOLCK, errno.ENOTSUP, errno.EOPNOTSUPP):
                return False
            raise
    return True


@contextlib.contextmanager
def _system_lock(folder: Path) -> Iterator[None]:
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise _in_use(folder) from None
    try:
        yield
    finally:
        lock.release()


@contextlib.contextmanager
def _lease(folder: Path) -> Iterator[None]:
    """Each launch counts up in a file of its own, so a file that stands still is a dead launch's.

    A launch creates its file before it looks for others, so two can never miss each other. No
    time stamps are compared, because the clocks of two nodes may differ.
    """
    own, done = folder / f".lease-{uuid.uuid4().hex}", threading.Event()

    def beat() -> None:
        for count in itertools.count():
            # Writing in place needs no new space, and closing shows the change to other nodes.
            with contextlib.suppress(OSError), own.open("r+") as file:
                file.write(str(count))
            if done.wait(_BEAT_SECONDS):
                return

    own.touch()
    heart = threading.Thread(target=beat, daemon=True)
    heart.start()
    try:
        _outwait(folder, [path for path in folder.glob(".lease-*") if path != own])
        yield
    finally:
        done.set()
        heart.join()
        own.unlink(missing_ok=True)


def _outwait(folder: Path, leases: list[Path]) -> None:
    """Removes the leases that stay silent, and raises as soon as one changes."""
    first = _read(leases)
    if first:
        logging.warning(
            "%s has the mark of another launch. Waiting up to %d s to see whether that still runs.",
            *(folder, _SILENCE_SECONDS),
        )
    deadline = time.monotonic() + _SILENCE_SECONDS
    while now := _read(list(first)):
        if any(count != first[path] for path, count in now.items()):
            raise _in_use(folder)
        if time.monotonic() > deadline:
            for path in now:
                path.unlink(missing_ok=True)
            return
        time.sleep(_BEAT_SECONDS / 2)


def _read(leases: list[Path]) -> dict[Path, bytes]:
    counts = {}
    for path in leases:
        with contextlib.suppress(FileNotFoundError):  # Its launch has just ended.
            counts[path] = path.read_bytes()
    return counts


def _in_use(folder: Path) -> InputError:
    return InputError(f"{folder} is in use by another run. Wait, or use another one.")
