"""One run, from its setup to the files in its workdir."""

import contextlib
import os
import time
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
from absl import logging
from etils import epath
from flax import serialization
from ml_collections import ConfigDict

from normfed import data, federated
from normfed.errors import InputError
from normfed.experiment import checkpoints, loop, network, preemption, processes, results
from normfed.experiment import workdir as workdirs
from normfed.experiment.config import resolve
from normfed.experiment.recorder import Recorder
from normfed.experiment.results import DivergedError, Result
from normfed.experiment.setup import Builder, Programs, Setup
from normfed.federated.variables import unflatten

_GRACE_SECONDS = 10  # how long the other processes outlive SIGTERM, while the first one saves


def run(
    config: ConfigDict,
    workdir: str | os.PathLike,
    *,
    model: nn.Module | None = None,
    dataset: data.Dataset | None = None,
    variables: Mapping[str, Any] | None = None,
    report: bool = True,
) -> Result:
    """Trains as `config` says, on all of JAX's devices. The same call again continues the run.

    Args:
      config: from `default_config`.
      workdir: the folder for the run's files; may be a `gs://` path.
      model: any Linen module that is called as `model(x, train=...)` and returns logits.
        `config.model` is then ignored.
      dataset: in place of `config.data.name`; see `normfed.data.from_arrays`.
      variables: pretrained variables to start from.
      report: whether to write `report.html`.

    Raises:
      InputError: before any training, for a config, data set, model or workdir that does not fit.
      DivergedError: if a loss or the model stops being finite.
    """
    folder, builder = workdirs.as_path(workdir), Builder(model, dataset, variables)
    try:
        trained = execute(builder, builder.setup(resolve(config)), folder)
    except DivergedError:
        if report:
            write_report(folder)
        raise
    if report:
        write_report(folder, only_if_missing=not trained)
    return results.as_result(folder, processes.from_leader(lambda: results.read_files(folder)))


def write_report(folder: epath.Path, only_if_missing: bool = False) -> None:
    if processes.is_leader() and not (only_if_missing and (folder / "report.html").exists()):
        from normfed import report  # matplotlib is slow to import

        report.build([folder], folder)


def execute(builder: Builder, setup: Setup, folder: epath.Path) -> bool:
    """Brings the run in `folder` to `config.rounds`. Returns False if it was there already."""
    processes.compile_alike()
    with contextlib.ExitStack() as stack:

        def open_workdir() -> dict[str, Any]:
            stack.enter_context(workdirs.locked(folder))
            return _inspect(folder, setup)

        found = processes.from_leader(open_workdir)
        status = found["status"]
        if status["state"] == "diverged":
            raise DivergedError(status["round"], status["client"])
        if status["state"] == "finished":
            logging.info("%s is finished already.", folder)
            return False

        programs = builder.programs(setup.config, setup.task, found["record"]["planned_rounds"])
        state = _starting_state(setup, programs, found.pop("checkpoint"))
        population = loop.populate(setup, programs.federation)
        logging.info(
            "%s: from round %d on backend %s, %d x %s in %d process(es), %d client(s) at a time "
            "on each.",
            *(folder, state.round, jax.default_backend(), jax.device_count()),
            *(jax.devices()[0].device_kind, jax.process_count(), population.layout.in_flight),
        )
        if processes.is_leader():
            _begin(folder, setup, found["record"])
            _lead(folder, setup, programs, population, state)
        else:
            with preemption.before_termination(lambda: time.sleep(_GRACE_SECONDS)):
                for _ in loop.rounds(setup, programs, population, state):
                    pass
    return True


def _inspect(folder: epath.Path, setup: Setup) -> dict[str, Any]:
    """What is in the workdir, if this launch may continue it. Changes nothing."""
    record, status = workdirs.next_record(folder, setup), workdirs.read_status(folder)
    rounds, checkpoint = setup.config.rounds, {}
    if status["state"] == "finished" and status["round"] != rounds:
        status = {"state": "unfinished", "round": status["round"]}
    if status["state"] == "unfinished":
        checkpoint = checkpoints.restore(folder / "checkpoints")
        reached = max(int(checkpoint.get("round", 0)), status.get("round", 0))
        if reached > rounds:
            raise InputError(f"{folder} is at round {reached} already, past rounds={rounds}.")
    return {"record": record, "status": status, "checkpoint": checkpoint}


def _starting_state(
    setup: Setup, programs: Programs, checkpoint: checkpoints.Arrays
) -> federated.State:
    federation = programs.federation
    variables = setup.variables or programs.initialize(setup.config.seed)
    if not network.is_built_in(federation.model.module):
        network.check_masking(federation.model, variables)
    state = federation.init(variables)
    return checkpoints.from_arrays(checkpoint, state, federation) if checkpoint else state


def _begin(folder: epath.Path, setup: Setup, record: dict[str, Any]) -> None:
    workdirs.write_json(folder / "status.json", {"state": "unfinished"})
    workdirs.write_json(folder / "config.json", record)
    partition = {"class_names": setup.task.class_names, "class_counts": setup.task.class_counts()}
    workdirs.write_json(folder / "partition.json", partition, indent=None)


def _lead(
    folder: epath.Path,
    setup: Setup,
    programs: Programs,
    population: federated.Population,
    state: federated.State,
) -> None:
    """Trains, and writes every file."""
    config, recorder = setup.config, Recorder(folder, state, setup.lemma())

    def stop() -> None:
        recorder.lock.acquire()  # for good: the main thread must not start another write
        logging.warning("Stopped and saved at round %d. Launch again to go on.", recorder.save())

    # Closing the steps ends the progress bar's line, before any error is printed.
    steps = loop.rounds(setup, programs, population, state)
    with (
        contextlib.closing(recorder),
        contextlib.closing(steps),
        preemption.before_termination(stop),
    ):
        try:
            for state, row, report in steps:
                recorder.add(state, row, report)
                if loop.is_due(state.round, config.checkpoint_every, config.rounds):
                    recorder.save()
        except DivergedError as error:
            recorder.flush()
            status = {"state": "diverged", "round": error.round, "client": error.client}
            workdirs.write_json(folder / "status.json", status)
            raise

        final = programs.federation.variables(state, population)
        workdirs.write(folder / "model.msgpack", serialization.msgpack_serialize(final))
        if state.newcomer.variables:
            kept = {str(i): unflatten(own.variables) for i, own in state.clients.items()}
            workdirs.write(folder / "clients.msgpack", serialization.msgpack_serialize(kept))
        workdirs.write_json(folder / "status.json", {"state": "finished", "round": state.round})
