"""Runs every combination of some fields' values, each in its own folder."""

import os
from collections.abc import Mapping, Sequence
from typing import Any

import flax.linen as nn
from etils import epath
from flax import nnx
from ml_collections import ConfigDict

from normfed import data
from normfed.errors import InputError
from normfed.experiment import runner
from normfed.experiment.build import Builder
from normfed.experiment.config import resolve
from normfed.experiment.series import Planned, Series, combinations, folder_name, select
from normfed.workdir import files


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
    callback: runner.Callback | None = None,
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
      callback: as in `run`. Each row also has `run`, the name of the run's folder.
    """
    series = Series(files.as_path(workdir), Builder(model, dataset, variables), callback)
    grid = {folder_name(changes): changes for changes in combinations(values)}
    runs = [Planned(name, resolve(config, **changes)) for name, changes in grid.items()]
    if not values or not runs:
        raise InputError("A sweep needs at least one field, each with at least one value.")
    series.check_settings(runs)
    selected = select(runs, index)
    series.check(selected)
    series.train(selected, len(selected))
    if report and index is None:
        runner.update_report(series.root)
    return [series.root / run.name for run in selected]
