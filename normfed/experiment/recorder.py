"""Keeps a workdir's files in step with each other while a run trains."""

import threading
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
from etils import epath

from normfed import federated
from normfed.experiment import checkpoints
from normfed.experiment.logs import DiagnosticsLog, EventsLog, MetricsLog

_FLUSH_SECONDS = 5


class Recorder:
    """The logs always reach at least as far as the newest checkpoint, and resuming cuts them back.

    `lock` lets another thread save when the job is told to stop.
    """

    def __init__(
        self, folder: epath.Path, state: federated.State, lemma: Mapping[str, tuple[bool, bool]]
    ) -> None:
        self.lock = threading.RLock()
        self._folder, self._state, self._saved = folder, state, state.round
        self._metrics = MetricsLog(folder, state.round)
        self._diagnostics = DiagnosticsLog(folder, state.round, lemma)
        self._events = EventsLog(folder, state.round)
        self.flush()

    def add(self, state: federated.State, row: dict[str, Any], report: federated.Report) -> None:
        scalars = {name: value for name, value in row.items() if name != "round"}
        if "test/accuracy" in row:
            for layer, norms in report.diagnostics.get("weight_norm", {}).items():
                scalars[f"weight_norm/{layer}"] = float(np.mean(norms))
        with self.lock:
            self._metrics.add(row)
            self._diagnostics.add(state.round, report)
            self._events.add(state.round, scalars)
            self._state = state
            if time.monotonic() > self._flushed + _FLUSH_SECONDS:
                self.flush()

    def flush(self) -> None:
        with self.lock:
            for log in (self._metrics, self._diagnostics, self._events):
                log.flush()
            self._flushed = time.monotonic()

    def save(self) -> int:
        """Checkpoints the last round that was added, and returns it."""
        with self.lock:
            self.flush()
            if self._state.round > self._saved:
                checkpoints.save(self._folder / "checkpoints", checkpoints.to_arrays(self._state))
                self._saved = self._state.round
            return self._saved

    def close(self) -> None:
        with self.lock:
            self._events.close()
