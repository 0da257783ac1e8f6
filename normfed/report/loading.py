"""Loads the metrics and diagnostics of runs as DataFrames, for the user's own analysis."""

import pandas as pd
import pyarrow as pa

from normfed.workdir.diagnostics import as_frame
from normfed.workdir.files import PathLike
from normfed.workdir.runs import find_runs


def load_metrics(workdir: PathLike) -> pd.DataFrame:
    """Returns the metrics of a run, or of all the runs below a folder.

    There is one row for each run and round. The column `run` names the run's folder. A metric that
    was not taken in a round is NaN.
    """
    parts = [run.metrics.reset_index().assign(run=run.name) for run in find_runs(workdir)]
    table = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
    metrics = [name for name in table if name not in ("run", "round")]
    return table[["run", "round"]].join(table[metrics].apply(pd.to_numeric))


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
