"""Writes a run's files while it trains, and keeps them in step with each other."""

import threading
import time
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
from etils import epath

from normfed import federated
from normfed.experiment.algorithm import is_plain_sgd
from normfed.experiment.build import Setup
from normfed.experiment.saved_state import save_state
from normfed.federated.variables import layer_name
from normfed.workdir import checkpoints
from normfed.workdir.diagnostics import DiagnosticsLog
from normfed.workdir.events import EventsLog
from normfed.workdir.metrics import MetricsLog

_FLUSH_SECONDS = 5


class Recorder:
    """The logs always reach at least as far as the newest checkpoint, and resuming cuts them back.

    Attributes:
      lock: lets another thread save when the job is told to stop.
    """

    def __init__(
        self,
        folder: epath.Path,
        setup: Setup,
        state: federated.State,
        metrics: Sequence[Mapping[str, Any]],
    ) -> None:
        self.lock = threading.RLock()
        self._folder, self._state, self._saved = folder, state, state.round
        self._flags = _lemma_flags(setup)
        self._faulty = setup.programs.federation.faulty_clients(
            len(setup.data.clients), setup.settings.seed
        )
        self._metrics = MetricsLog(folder, metrics)
        self._diagnostics = DiagnosticsLog(folder, state.round)
        self._events = EventsLog(folder, state.round)
        self.flush()

    def add(self, state: federated.State, row: dict[str, Any], report: federated.Report) -> None:
        scalars = {name: value for name, value in row.items() if name != "round"}
        # TensorBoard is slow with a value for every round, metric and layer.
        if "test/loss" in row or "gradient_cosine" in report.diagnostics:
            scalars |= _cohort_means(report)
        # A client without examples did not train, and has nothing to measure.
        tables = [
            _diagnostics_table(state.round, report, clients, self._flags, self._faulty)
            for clients in (np.flatnonzero(report.sizes), None)
        ]
        with self.lock:
            self._metrics.add(row)
            self._diagnostics.add(state.round, filter(None, tables))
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
        """Checkpoints the last round that was added, and returns its number."""
        with self.lock:
            self.flush()
            state = self._state
            if state.round > self._saved:
                saved = checkpoints.Checkpoint(state.round, save_state(state), self._metrics.rows)
                checkpoints.save(self._folder, saved)
                self._saved = state.round
            return self._saved

    def close(self) -> None:
        with self.lock:
            self._events.close()


def _cohort_means(report: federated.Report) -> dict[str, float]:
    """Each diagnostic as `METRIC/LAYER`, averaged over the clients that trained."""
    trained = report.sizes > 0
    return {
        f"{metric}/{layer}": float(np.mean(values[trained] if np.ndim(values) else values))
        for metric, by_layer in report.diagnostics.items()
        for layer, values in by_layer.items()
        if trained.any()
    }


def _lemma_flags(setup: Setup) -> dict[str, tuple[bool, bool]]:
    """For each weight layer: is it scale-invariant, and does the orthogonality lemma apply?"""
    federation = setup.programs.federation
    layers, algorithm = federation.model.layers, federation.algorithm
    # Statistics that are not the batch's own do not scale with the weights.
    foreign = layers.momentum if algorithm.policy.changes_training else layers.renormalized
    invariant = {path for path, norm in layers.normalized_by.items() if norm not in foreign}
    plain = is_plain_sgd(setup.settings, algorithm)
    # The gradient is orthogonal to a layer's kernel and bias together, not to one of them alone.
    partly_frozen = {key[1:-1] for key in federation.roles.frozen if key[0] == "params"}
    applies = invariant - partly_frozen if plain else set()
    return {layer_name(p): (p in invariant, p in applies) for p in layers.weights}


def _diagnostics_table(
    round: int,
    report: federated.Report,
    clients: np.ndarray | None,
    lemma_flags: Mapping[str, tuple[bool, bool]],
    faulty: np.ndarray | None,
) -> pa.Table | None:
    """The rows of the clients at these positions of the cohort, or for None those of the server."""
    metrics = {
        metric: values
        for metric, values in report.diagnostics.items()
        if (np.ndim(next(iter(values.values()))) == 0) == (clients is None)
    }
    layers = list(dict.fromkeys(layer for values in metrics.values() for layer in values))
    count = 1 if clients is None else len(clients)
    if not layers or not count:
        return None
    flags = np.array([lemma_flags.get(layer, (False, False)) for layer in layers])
    columns: dict[str, Any] = {
        "round": np.full(len(layers) * count, round, np.int32),
        "layer": np.repeat(layers, count),
        "scale_invariant": np.repeat(flags[:, 0], count),
        "lemma_applies": np.repeat(flags[:, 1], count),
    }
    if clients is not None:
        columns["client"] = np.tile(report.clients[clients], len(layers)).astype(np.int32)
        columns["examples"] = np.tile(report.sizes[clients], len(layers)).astype(np.int32)
        if faulty is not None:
            columns["faulty"] = np.isin(columns["client"], faulty)
    for metric, values in metrics.items():
        column = np.full((len(layers), count), np.nan, np.float32)
        for i, layer in enumerate(layers):
            if layer in values:
                column[i] = values[layer] if clients is None else values[layer][clients]
        columns[metric] = column.ravel()
    return pa.table(columns)
