"""Runs every combination of some fields' values, each in its own folder."""

import hashlib
import itertools
import os
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
from absl import logging
from etils import epath
from ml_collections import ConfigDict

from normfed import data
from normfed.errors import InputError
from normfed.experiment import runner
from normfed.experiment import workdir as workdirs
from normfed.experiment.config import resolve
from normfed.experiment.results import DivergedError
from normfed.experiment.setup import Builder

_LONGEST_NAME = 200  # file systems allow 255 bytes


def sweep(
    config: ConfigDict,
    workdir: str | os.PathLike,
    values: Mapping[str, Sequence[Any]],
    *,
    model: nn.Module | None = None,
    dataset: data.Dataset | None = None,
    index: int | None = None,
    report: bool = True,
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
    """
    root, builder = workdirs.as_path(workdir), Builder(model, dataset)
    names = sorted(values, key=lambda name: name == "seed")  # seeds in a row share a compilation
    combinations = itertools.product(*(values[name] for name in names))
    grid = [dict(zip(names, each, strict=True)) for each in combinations]
    runs = {_folder_name(changes): resolve(config, **changes) for changes in grid}
    if not values or not runs:
        raise InputError("A sweep needs at least one field, each with at least one value.")
    if index is not None:
        if not 0 <= index < len(runs):
            raise InputError(f"The sweep has runs 0 to {len(runs) - 1}, and no run {index}.")
        runs = dict([list(runs.items())[index]])
    for name, each in runs.items():
        try:
            workdirs.next_record(root / name, builder.setup(each))
        except InputError as error:
            raise InputError(f"In the run {name}: {error}") from error

    trained = False
    for number, (name, each) in enumerate(runs.items(), 1):
        logging.info("Run %d of %d: %s", number, len(runs), name)
        try:
            trained |= runner.execute(builder, builder.setup(each), root / name)
        except DivergedError as error:
            trained = True
            logging.warning("%s: %s", name, error)
    if report and index is None:
        runner.write_report(root, only_if_missing=not trained)
    return [root / name for name in runs]


def _folder_name(changes: Mapping[str, Any]) -> str:
    """The same whatever order the fields were given in."""
    pairs = sorted(changes.items())
    name = ",".join(f"{field}={urllib.parse.quote(str(v), safe='')}" for field, v in pairs)
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return name
