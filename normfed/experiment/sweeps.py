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
from normfed.experiment.config import Source, as_choices, choices_of
from normfed.experiment.materials import Materials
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
    series = Series(files.as_path(workdir), Materials(model, dataset, variables), callback)
    chosen, grid = choices_of(config), combinations(values)
    if not values or not grid:
        raise InputError("A sweep needs at least one field, each with at least one value.")
    planned = {folder_name(each): chosen | as_choices(each, Source.VARIED) for each in grid}
    runs = [Planned(*run) for run in series.resolve(planned).items()]
    selected = select(runs, index)
    series.check(selected)
    series.train(selected, len(selected))
    if report and index is None:
        runner.update_report(series.root)
    return [series.root / run.name for run in selected]
