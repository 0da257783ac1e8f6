"""Runs every combination of some fields' values, each in its own folder."""

import collections
import hashlib
import itertools
import os
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
from absl import logging
from etils import epath
from flax import nnx
from ml_collections import ConfigDict

from normfed import data
from normfed.errors import InputError
from normfed.experiment import processes, resume, runner, task, unused
from normfed.experiment.build import Builder, compiled_values
from normfed.experiment.config import resolve, values_of
from normfed.experiment.results import DivergedError
from normfed.workdir import files

_LONGEST_NAME = 200  # File systems allow 255 bytes.


def sweep(
    config: ConfigDict,
    workdir: str | os.PathLike,
    values: Mapping[str, Sequence[Any]],
    *,
    model: nn.Module | nnx.Module | None = None,
    dataset: data.Dataset | None = None,
    index: int | None = None,
    report: bool = True,
    variables: Mapping[str, Any] | None = None,
) -> list[epath.Path]:
    """Runs the grid, and returns the runs' folders.

    Every run is checked before the first trains. Finished runs are skipped, and a run that
    diverges is recorded as such while the rest go on.

    Args:
      config: the fields that are not swept.
      workdir: gets one folder a run, named after its values, and one report over all.
      values: for each dotted field name, its values.
      model: as in `run`.
      dataset: as in `run`.
      index: runs only this one of the grid, from 0, and writes no report: for job arrays.
      report: whether to write `report.html`.
      variables: as in `run`.
    """
    root, builder = files.as_path(workdir), Builder(model, dataset, variables)
    # The seed varies fastest. Job arrays depend on this order, through `index`.
    names = sorted(values, key=lambda name: name == "seed")
    combinations = itertools.product(*(values[name] for name in names))
    grid = [dict(zip(names, each, strict=True)) for each in combinations]
    runs = {_folder_name(changes): resolve(config, **changes) for changes in grid}
    if not values or not runs:
        raise InputError("A sweep needs at least one field, each with at least one value.")
    unused.check_settings(
        list(runs.values()), given_model=model is not None, given_dataset=dataset is not None
    )
    task.check_same_headline([values_of(each) for each in runs.values()])
    if index is not None:
        if not 0 <= index < len(runs):
            raise InputError(f"The sweep has runs 0 to {len(runs) - 1}, and no run {index}.")
        runs = dict([list(runs.items())[index]])
    in_order = _grouped_by_program(runs)
    for name, each in in_order:
        try:
            _check_run(builder, each, root / name)
        except InputError as error:
            raise InputError(f"In the run {name}: {error}") from error

    for number, (name, each) in enumerate(in_order, 1):
        logging.info("Run %d of %d: %s", number, len(runs), name)
        try:
            runner.execute(builder, builder.setup(each), root / name)
        except DivergedError as error:
            logging.warning("%s: %s", name, error)
    if report and index is None:
        runner.update_report(root)
    return [root / name for name in runs]


def _grouped_by_program(runs: Mapping[str, ConfigDict]) -> list[tuple[str, ConfigDict]]:
    """Only the latest programs are kept, so the runs that share them must follow each other."""
    groups = collections.defaultdict(list)
    for name, config in runs.items():
        groups[repr(compiled_values(config))].append((name, config))
    return [run for group in groups.values() for run in group]


def _check_run(builder: Builder, config: ConfigDict, folder: epath.Path) -> None:
    """Raises if the run is not valid, or may not continue what is in its folder."""
    setup = builder.setup(config)
    if processes.from_leader(lambda: (folder / "config.json").exists()):
        planned_rounds = processes.from_leader(lambda: resume.planned_rounds(folder, config.rounds))
        setup = builder.with_planned_rounds(setup, planned_rounds)
        processes.from_leader(lambda: resume.next_record(folder, setup))


def _folder_name(changes: Mapping[str, Any]) -> str:
    """The name is the same whatever order the fields were given in."""
    pairs = sorted(changes.items())
    name = ",".join(f"{field}={urllib.parse.quote(str(v), safe='')}" for field, v in pairs)
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return name
