"""One run, from its setup to the files in its workdir."""

import contextlib
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
from absl import logging
from etils import epath

from normfed import federated
from normfed.experiment import (
    preemption,
    preprocessing,
    privacy,
    processes,
    resolution,
    results,
    resume,
    rounds,
)
from normfed.experiment.build import Setup
from normfed.experiment.recorder import Recorder
from normfed.experiment.results import DivergedError
from normfed.experiment.saved_state import restore_state
from normfed.federated.adapters.nnx import with_text_keys
from normfed.federated.parallel.feed import HostExamples
from normfed.workdir import checkpoints, files, models, partition, record

_GRACE_SECONDS = 10  # The other processes outlive SIGTERM by this long, while the leader saves.

Callback = Callable[[dict[str, Any]], object]


def execute(setup: Setup, folder: epath.Path, callback: Callback | None = None) -> None:
    """Brings the run in `folder` to its last round, if it is not there already."""
    processes.compile_alike()
    with contextlib.ExitStack() as stack:
        processes.from_leader(lambda: stack.enter_context(files.locked(folder)))
        new_record = processes.from_leader(lambda: resume.next_record(folder, setup))
        start = processes.from_leader(lambda: resume.starting_point(folder, setup))
        resolution.log_origins(setup.settings)
        status = start["status"]
        if status["state"] == "diverged":
            raise DivergedError(status["round"], status["client"], status["checkpoint"])
        if status["state"] == "finished":
            logging.info("%s is finished already.", folder)
            processes.from_leader(lambda: results.warn_of_leak(folder))
            return
        privacy.check_release(setup.settings, setup.data)

        federation = setup.programs.federation
        state = federation.init(setup.first_variables())
        if start["round"]:
            state = restore_state(start["round"], start.pop("arrays"), state, federation)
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
                for _ in rounds.train(setup, population, state):
                    pass


def _write_first_files(folder: epath.Path, setup: Setup, new_record: Mapping[str, Any]) -> None:
    record.write_status(folder, "unfinished")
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


def _train_and_write(
    folder: epath.Path,
    setup: Setup,
    population: federated.Population,
    state: federated.State,
    metrics: Sequence[Mapping[str, Any]],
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

        checksums = models.write(folder, _final_models(setup, population, state))
        record.write_status(folder, "finished", round=state.round, checksums=checksums)


def _call(callback: Callback, row: Mapping[str, Any], recorder: Recorder) -> None:
    try:
        callback(dict(row))
    except Exception:
        recorder.save()  # A tracker that cannot be reached must not cost the rounds so far.
        raise


def _final_models(
    setup: Setup, population: federated.Population, state: federated.State
) -> dict[str, Any]:
    """The content of the model's files, by their names."""
    federation = setup.programs.federation
    for_file = with_text_keys if setup.programs.traits.is_nnx else dict
    final = {models.MODEL: for_file(federation.variables(state, population))}
    if setup.settings.server.average_decay:
        final[models.AVERAGED] = for_file(federation.averaged_variables(state, population))
    if state.newcomer.variables:
        final[models.CLIENTS] = {
            str(i): for_file(federation.model.unflatten(own.variables))
            for i, own in sorted(state.clients.items())
        }
    return final
