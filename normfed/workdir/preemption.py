"""Saves when a scheduler sends SIGTERM, without waiting for a round or a compilation to end."""

import contextlib
import os
import signal
import socket
import threading
from collections.abc import Callable, Iterator

from absl import logging


@contextlib.contextmanager
def before_termination(action: Callable[[], None]) -> Iterator[None]:
    """On SIGTERM runs `action`, then ends the process as the signal would have.

    A Python handler runs only when the main thread returns from XLA, which can take minutes. The
    wake-up socket reaches another thread at once. A program's own SIGTERM handler is left alone.
    """
    in_main_thread = threading.current_thread() is threading.main_thread()
    if not in_main_thread or signal.getsignal(signal.SIGTERM) is not signal.SIG_DFL:
        yield
        return

    def watch() -> None:
        while received := reader.recv(1):
            if received[0] == signal.SIGTERM:
                try:
                    action()
                except Exception as error:
                    logging.error("Could not save before stopping: %s", error)
                os._exit(128 + signal.SIGTERM)

    reader, writer = socket.socketpair()
    writer.setblocking(False)
    watcher = threading.Thread(target=watch, daemon=True)
    watcher.start()
    previous = signal.set_wakeup_fd(writer.fileno())
    signal.signal(signal.SIGTERM, lambda number, frame: None)
    try:
        yield
    finally:
        signal.signal(signal.SIGTERM, signal.SIG_DFL)
        signal.set_wakeup_fd(previous)
        writer.close()
        watcher.join()
        reader.close()
