"""Runs one contender: a round for each line on stdin, answered by a line of JSON.

    python serve.py MODULE CLASS WORK_FOLDER [SETTINGS_AS_JSON]

Only NumPy is imported here, so that it runs in any contender's environment.
"""

import importlib
import json
import os
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import psutil


def read_work(folder: Path) -> SimpleNamespace:
    """The settings, the data, each client's batches and the initial parameters in Flax's layout."""
    work = SimpleNamespace(**json.loads((folder / "work.json").read_text()))
    data = np.load(folder / "data.npz")
    work.x, work.y, work.clients = data["x"], data["y"], data["clients"]
    work.batches = [[row[row >= 0] for row in rows] for rows in data["batches"]]
    work.params = dict(np.load(folder / "params.npz"))
    return work


def main() -> None:
    module, name, folder, *settings = sys.argv[1:]
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever a library prints must not pass for an answer
    work = read_work(Path(folder))
    vars(work).update(*map(json.loads, settings))
    contender = getattr(importlib.import_module(module), name)(work)
    for line in sys.stdin:
        start = time.perf_counter()
        contender.round()
        seconds = time.perf_counter() - start
        if line.strip():
            np.savez(line.strip(), **contender.params())
        children = sum(child.memory_info().rss for child in psutil.Process().children())
        peak = Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
        print(json.dumps([seconds, 1024 * int(peak) + children]), file=answers, flush=True)


if __name__ == "__main__":
    main()
