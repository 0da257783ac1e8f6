"""One run, from its setup to the files in its workdir."""

import contextlib
import threading
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np
import pyarrow as pa
from absl import logging
from etils import epath

from normfed import federated
from normfed.adapters.nnx import with_text_keys
from normfed.adapters.variables import layer_name
from normfed.config.draft import log_origins
from normfed.errors import DivergedError
from normfed.experiment import algorithm, preprocessing, results, resume, rounds
from normfed.experiment.algorithm import is_plain_sgd
from normfed.experiment.build import Setup
from normfed.experiment.client_scores import score_every_client
from normfed.federated.parallel import processes
from normfed.federated.parallel.feed import HostExamples
from normfed.federated.state import restore_state, save_state
from normfed.workdir import (
    checkpoints,
    client_scores,
    files,
    migrations,
    models,
    partition,
    preemption,
    record,
)
from normfed.workdir.diagnostics import DiagnosticsLog
from normfed.workdir.events import EventsLog
from normfed.workdir.metrics import MetricsLog, Row

_GRACE_SECONDS = 10  # The other processes outlive SIGTERM by this long, while the leader saves.

Callback = Callable[[dict[str, Any]], object]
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
        metrics: Sequence[Row],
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

    def add(self, state: federated.State, row: Row, report: federated.Report) -> None:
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
            self._events.flush()


def execute(setup: Setup, folder: epath.Path, callback: Callback | None = None) -> None:
    """Brings the run in `folder` to its last round, if it is not there already."""
    processes.compile_alike()
    with contextlib.ExitStack() as stack:
        processes.from_leader(lambda: stack.enter_context(files.locked(folder)))
        new_record = processes.from_leader(lambda: resume.next_record(folder, setup))
        start = processes.from_leader(lambda: resume.starting_point(folder, setup))
        log_origins(setup.settings)
        status = start["status"]
        if status["state"] == "diverged":
            raise DivergedError(status["round"], status["client"], status["checkpoint"])
        if status["state"] == "finished":
            logging.info("%s is finished already.", folder)
            processes.from_leader(lambda: results.warn_of_leak(folder))
            return
        algorithm.check_release(setup.settings, setup.data)

        federation = setup.programs.federation
        state = federation.init(setup.first_variables())
        if start["round"]:
            arrays = start.pop("arrays")
            migrations.upgrade_state(arrays, save_state(state), federation.roles.private)
            state = restore_state(start["round"], arrays, state, federation.devices)
        population = rounds.populate(setup)
        logging.info(
            "%s: from round %d on backend %s, %d x %s in %d process(es), %d client(s) at a time "
            "on each.",
            *(folder, state.round, jax.default_backend(), jax.device_count()),
            *(jax.devices()[0].device_kind, jax.process_count(), population.layout.in_flight),
        )
        if isinstance(population.examples, HostExamples):
            logging.info("The examples stay on the host, and each round gets its cohort's.")
        if processes.is_leader():
            _write_first_files(folder, setup, new_record)
            _train_and_write(folder, setup, population, state, start["metrics"], callback)
        else:
            with preemption.before_termination(lambda: time.sleep(_GRACE_SECONDS)):
                for state, _, _ in rounds.train(setup, population, state):  # noqa: B007, B020
                    pass
                # The leader's last programs run on every process's devices.
                score_every_client(setup, population, state)
                _final_models(setup, population, state)


def _write_first_files(folder: epath.Path, setup: Setup, new_record: Mapping[str, object]) -> None:
    record.write_status(folder, "unfinished")
    (folder / client_scores.FILE_NAME).unlink(missing_ok=True)  # They are of an earlier end.
    if (record.read_record(folder) or {}).get("leaks"):
        models.remove(folder)
        logging.warning(
            "The model's files in %s held the exact mean of what its clients keep to themselves, "
            "which epsilon does not cover. They are written again without it.",
            folder,
        )
    record.write_record(folder, new_record)
    fitted = preprocessing.to_json(setup.programs.preprocessing)
    files.write_json(folder / record.PREPROCESSING, fitted, indent=None)
    run_data = setup.data
    strata, groups = run_data.strata, run_data.strata.assign(run_data.train.y)
    held = [groups[client] for client in run_data.clients]
    faulty = setup.programs.federation.faulty_clients(len(held), setup.settings.seed)
    partition.write(folder, held, strata.names, run_data.client_names, strata.title, faulty)
    partition.write_split(folder, run_data.listing)


def _train_and_write(
    folder: epath.Path,
    setup: Setup,
    population: federated.Population,
    state: federated.State,
    metrics: Sequence[Row],
    callback: Callback | None,
) -> None:
    settings, recorder = setup.settings, Recorder(folder, setup, state, metrics)

    def stop() -> None:
        recorder.lock.acquire()  # It is never released: the main thread must not write again.
        logging.warning("Stopped and saved at round %d. Launch again to go on.", recorder.save())

    # Closing the generator ends the progress bar's line, before any error is printed.
    remaining = rounds.train(setup, population, state)
    with (
        contextlib.closing(recorder),
        contextlib.closing(remaining),
        preemption.before_termination(stop),
    ):
        try:
            for state, row, report in remaining:
                recorder.add(state, row, report)
                if rounds.is_scheduled(state.round, settings.checkpoint_every, settings.rounds):
                    recorder.save()
                if callback:
                    _call(callback, row, recorder)
        except DivergedError as error:
            recorder.flush()
            record.write_status(folder, "diverged", round=error.round, client=error.client)
            error.checkpoint = checkpoints.newest_round(folder)
            raise

        client_scores.write(folder, state.round, score_every_client(setup, population, state))
        checksums = models.write(folder, _final_models(setup, population, state))
        record.write_status(folder, "finished", round=state.round, checksums=checksums)


def _call(callback: Callback, row: Row, recorder: Recorder) -> None:
    try:
        callback(dict(row))
    except Exception:
        recorder.save()  # A tracker that cannot be reached must not cost the rounds so far.
        raise


def _final_models(
    setup: Setup, population: federated.Population, state: federated.State
) -> dict[str, Mapping[str, object]]:
    """The content of the model's files, by their names."""
    federation = setup.programs.federation
    for_file = with_text_keys if setup.programs.traits.is_nnx else dict
    final: dict[str, Mapping[str, object]] = {
        models.MODEL: for_file(federation.variables(state, population))
    }
    if setup.settings.server.average_decay:
        final[models.AVERAGED] = for_file(federation.averaged_variables(state, population))
    if state.initial_client.variables:
        final[models.CLIENTS] = {
            str(i): for_file(federation.model.unflatten(own.variables))
            for i, own in sorted(state.clients.items())
        }
    return final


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
    columns: dict[str, np.ndarray] = {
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
