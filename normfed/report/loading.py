"""Loads the metrics and diagnostics of runs as DataFrames, for the user's own analysis."""

from collections.abc import Sequence

import pandas as pd
import pyarrow as pa

from normfed.errors import look_up
from normfed.workdir.diagnostics import as_frame
from normfed.workdir.files import PathLike
from normfed.workdir.runs import Run, find_runs


def load_metrics(workdir: PathLike, fields: Sequence[str] = ()) -> pd.DataFrame:
    """Returns the metrics of a run, or of all the runs below a folder.

    There is one row for each run and round. The column `run` names the run's folder. A metric that
    was not taken in a round is NaN. The last columns are the settings: `seed`, each config field
    that differs between the runs or is among `fields`, and for a comparison `variant` and `chosen`,
    which is false for the values that lost in tuning.
    """
    runs = find_runs(workdir)
    parts = [run.metrics.reset_index().assign(run=run.name) for run in runs]
    table = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
    metrics = [name for name in table if name not in ("run", "round")]
    table = table[["run", "round"]].join(table[metrics].apply(pd.to_numeric))
    return table.join(_settings(runs, [fields] if isinstance(fields, str) else fields), on="run")


def _settings(runs: Sequence[Run], fields: Sequence[str]) -> pd.DataFrame:
    configs = pd.DataFrame([run.config for run in runs], [run.name for run in runs])
    for name in fields:
        look_up("fields", name, dict.fromkeys(configs))
    varying = configs.columns[configs.nunique(dropna=False) > 1]
    settings = configs[list(dict.fromkeys(["seed", *varying, *fields]))]
    if any(run.part for run in runs):
        variants = [run.part.variant if run.part else "" for run in runs]
        chosen = [not run.part or bool(run.part.chosen) for run in runs]
        settings = settings.assign(variant=variants, chosen=chosen)
    return settings


def load_diagnostics(workdir: PathLike) -> pd.DataFrame:
    """Returns the diagnostics of a run, or of all the runs below a folder.

    There is one row for each `run`, `round`, `layer` and `client`, and one column for each metric,
    which is NaN where it was not taken. Rows without a client describe the server.
    """
    parts = [
        table.append_column("run", pa.repeat(run.name, len(table)).dictionary_encode())
        for run in find_runs(workdir)
        for table in run.diagnostics()
    ]
    return as_frame(parts, leading_columns=["run"])
