"""Keeps what docs/results.md needs of an experiment's runs, as small tables.

    python results/summarize.py WORKDIR OUT.csv

The accuracies go to OUT.csv, and any diagnostics to OUT_layers.csv. Rows of runs that are not in
the workdir are kept, so an experiment can be spread over several machines. So are the rows of a
run that went further than the workdir's, so that a short trial does not erase a result.
"""

import sys
from pathlib import Path

import pandas as pd

from normfed import report

ACCURACIES = [
    "test/accuracy",
    "test/accuracy_batch_statistics",
    "validation/accuracy",
    "clients/accuracy_mean",
    "test/accuracy_averaged",
    "validation/accuracy_averaged",
]
DIAGNOSTICS = [
    "gradient_cosine",
    "probe_mean_shift",
    "own_mean_shift",
    "statistics_mean_gap",
    "statistics_std_gap",
]


def accuracies(metrics: pd.DataFrame) -> pd.DataFrame:
    return metrics.dropna(subset="test/accuracy").filter(["run", "round", *ACCURACIES])


def layers(diagnostics: pd.DataFrame) -> pd.DataFrame:
    """Returns the diagnostics' means over a round's clients, and the smallest share until then."""
    groups = diagnostics.groupby(["run", "round", "layer"], observed=True)
    means = groups[diagnostics.columns.intersection(DIAGNOSTICS)].mean().dropna(how="all")
    least = groups["weight_share"].min().groupby(["run", "layer"], observed=True).cummin()
    return means.join(least.rename("least_weight_share")).reset_index()


def update(path: Path, table: pd.DataFrame) -> None:
    """Writes the runs in `table` to the file, replacing earlier ones unless those are longer."""
    table = table.astype({"run": str})
    if path.exists():
        earlier = pd.read_csv(path)
        ends, earlier_ends = (rows.groupby("run")["round"].max() for rows in (table, earlier))
        shorter = ends.index[ends < earlier_ends.reindex(ends.index)]
        for run in shorter:
            print(f"{path} keeps its {earlier_ends[run]} rounds of {run}, not these {ends[run]}.")
        table = table[~table["run"].isin(shorter)]
        table = pd.concat([earlier[~earlier["run"].isin(table["run"])], table])
    table.sort_values("run", kind="stable").to_csv(path, index=False, float_format="%.4f")


def summarize(workdir: Path, out: Path) -> None:
    update(out, accuracies(report.load_metrics(workdir)))
    diagnostics = report.load_diagnostics(workdir)
    if "gradient_cosine" in diagnostics:
        update(out.with_stem(f"{out.stem}_layers"), layers(diagnostics))


if __name__ == "__main__":
    summarize(*map(Path, sys.argv[1:]))
