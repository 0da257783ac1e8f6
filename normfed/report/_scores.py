"""The numbers of the table."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from normfed.errors import InputError
from normfed.report._cells import Cell
from normfed.report._runs import Run

MOST_EVALUATIONS = 5

# The table's columns, and the metrics that they are taken from.
SCORES = {
    "accuracy": "test/accuracy",
    "accuracy_batch_statistics": "test/accuracy_batch_statistics",
    "validation_accuracy": "validation/accuracy",
    "client_mean": "clients/accuracy_mean",
    "client_worst_tenth": "clients/accuracy_worst_tenth",
    "client_spread": "clients/accuracy_std",
}


@dataclasses.dataclass(frozen=True)
class Table:
    """The results.

    Attributes:
      cells: what was run.
      rows: the numbers of each cell, under the names that `table.csv` gives them.
      target: the accuracy that rounds are counted to; NaN if nothing has been evaluated.
      target_is_default: whether it was derived from the best score.
    """

    cells: Sequence[Cell]
    rows: dict[Cell, dict[str, Any]]
    target: float
    target_is_default: bool

    def is_ranked(self, cell: Cell) -> bool:
        """Whether its global accuracy is final, and is that of a model which someone holds."""
        row = self.rows[cell]
        complete = row["finished"] == len(cell.runs) and not math.isnan(row["accuracy"])
        return complete and cell.has_global_model

    def best(self, cells: Sequence[Cell]) -> list[Cell]:
        """Those with the highest global accuracy; none if there is nothing to compare."""
        scores = {cell: self.rows[cell]["accuracy"] for cell in cells if self.is_ranked(cell)}
        return [c for c in scores if len(scores) > 1 and scores[c] == max(scores.values())]


def tabulate(cells: Sequence[Cell], target: float | None = None) -> Table:
    if target is not None and not 0 < target <= 1:
        raise InputError(f"target={target} must be an accuracy above 0 and at most 1, such as 0.9.")
    rows = {cell: _scores(cell) for cell in cells}
    goal = target or _default_target(rows)
    rows = {cell: row | _rounds_to(goal, cell) for cell, row in rows.items()}
    return Table(cells, rows, goal, target is None)


def score(run: Run, metric: str = "test/accuracy") -> float:
    return float(_last_evaluations(run, metric).mean())


def _last_evaluations(run: Run, metric: str = "test/accuracy") -> pd.Series:
    """At most a quarter of them, or a short run would be scored on its first steps."""
    values = run.metric(metric)
    return values.tail(min(MOST_EVALUATIONS, math.ceil(len(values) / 4)))


def _scored_runs(cell: Cell) -> list[Run]:
    """Runs that are under way count only while none has finished, and diverged ones never."""
    runs = cell.runs_that_are("finished") or cell.runs_that_are("unfinished")
    return [run for run in runs if len(run.metric("test/accuracy"))]


def _scores(cell: Cell) -> dict[str, Any]:
    runs = _scored_runs(cell)
    row: dict[str, Any] = {}
    for column, metric in SCORES.items():
        values = pd.Series([score(run, metric) for run in runs], dtype=float)
        row |= {column: values.mean(), f"{column}_std": values.std(ddof=1)}
    row["seeds"] = len(runs)
    row["evaluations"] = max((len(_last_evaluations(run)) for run in runs), default=0)
    return row | {s: len(cell.runs_that_are(s)) for s in ("finished", "unfinished", "diverged")}


def _default_target(rows: dict[Cell, dict[str, Any]]) -> float:
    """Nine tenths of the best score, rounded down to a whole percent."""
    scores = [row["accuracy"] for row in rows.values() if row["seeds"]]
    return max(math.floor(90 * max(scores) + 1e-9), 1) / 100 if scores else math.nan


def _rounds_to(target: float, cell: Cell) -> dict[str, Any]:
    curves = [run.metric("test/accuracy") for run in _scored_runs(cell)]
    # An accuracy that was counted in float32 may lie a hair under the fraction that it stands for.
    hits = [curve.index[curve >= target - 1e-7] for curve in curves]
    rounds = pd.Series([hit[0] for hit in hits if len(hit)], dtype=float)
    return {
        "target": target,
        "rounds_to_target": rounds.mean(),
        "rounds_to_target_std": rounds.std(ddof=1),
        "seeds_at_target": len(rounds),
    }
