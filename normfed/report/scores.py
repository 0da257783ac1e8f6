"""Computes the numbers of the table."""

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import pandas as pd

from normfed.errors import InputError
from normfed.report.grouping import SeedGroup
from normfed.workdir.runs import Run

MOST_EVALUATIONS = 5  # a run's score is the mean of at most this many of its last evaluations

# The table's columns, and the metrics that they are taken from.
_SCORES = {
    "accuracy": "test/accuracy",
    "accuracy_batch_statistics": "test/accuracy_batch_statistics",
    "validation_accuracy": "validation/accuracy",
    "client_mean": "clients/accuracy_mean",
    "client_worst_tenth": "clients/accuracy_worst_tenth",
    "client_spread": "clients/accuracy_std",
}


@dataclasses.dataclass(frozen=True)
class Table:
    """The scores of all the runs in a report.

    Attributes:
      groups: the runs, grouped with their other seeds.
      rows: the numbers of each group, under the names that `table.csv` gives them.
      target: the accuracy for `rounds_to_target`; NaN if no run has been evaluated.
      target_is_default: whether the target was derived from the best score.
    """

    groups: Sequence[SeedGroup]
    rows: dict[SeedGroup, dict[str, Any]]
    target: float
    target_is_default: bool

    def is_ranked(self, group: SeedGroup) -> bool:
        """Whether the group competes for the best score: it has finished and has a global model."""
        row = self.rows[group]
        complete = row["finished"] == len(group.runs) and not math.isnan(row["accuracy"])
        return complete and group.traits.has_global_model

    def best(self, groups: Sequence[SeedGroup]) -> list[SeedGroup]:
        """Returns the groups with the highest global accuracy, if at least two are ranked."""
        scores = {group: self.rows[group]["accuracy"] for group in groups if self.is_ranked(group)}
        return [g for g in scores if len(scores) > 1 and scores[g] == max(scores.values())]


def make_table(groups: Sequence[SeedGroup], target: float | None = None) -> Table:
    if target is not None and not 0 < target <= 1:
        raise InputError(f"target={target} must be an accuracy above 0 and at most 1, such as 0.9.")
    rows = {group: _scores(group) for group in groups}
    goal = target or _default_target(rows)
    rows = {group: row | _rounds_to(goal, group) for group, row in rows.items()}
    return Table(groups, rows, goal, target is None)


def score(run: Run, metric: str = "test/accuracy") -> float:
    return float(_last_evaluations(run, metric).mean())


def _last_evaluations(run: Run, metric: str = "test/accuracy") -> pd.Series:
    """Takes at most a quarter of them, so that a short run is not scored on its first rounds."""
    values = run.metric(metric)
    return values.tail(min(MOST_EVALUATIONS, math.ceil(len(values) / 4)))


def _scored_runs(group: SeedGroup) -> list[Run]:
    """Unfinished runs count only while no seed has finished. Diverged runs never count."""
    runs = group.runs_that_are("finished") or group.runs_that_are("unfinished")
    return [run for run in runs if len(run.metric("test/accuracy"))]


def _scores(group: SeedGroup) -> dict[str, Any]:
    runs = _scored_runs(group)
    row: dict[str, Any] = {}
    for column, metric in _SCORES.items():
        values = pd.Series([score(run, metric) for run in runs], dtype=float)
        row |= {column: values.mean(), f"{column}_std": values.std(ddof=1)}
    row["seeds"] = len(runs)
    row["evaluations"] = max((len(_last_evaluations(run)) for run in runs), default=0)
    return row | {s: len(group.runs_that_are(s)) for s in ("finished", "unfinished", "diverged")}


def _default_target(rows: dict[SeedGroup, dict[str, Any]]) -> float:
    """Returns nine tenths of the best score, rounded down to a whole percent."""
    scores = [row["accuracy"] for row in rows.values() if row["seeds"]]
    return max(math.floor(90 * max(scores) + 1e-9), 1) / 100 if scores else math.nan


def _rounds_to(target: float, group: SeedGroup) -> dict[str, Any]:
    curves = [run.metric("test/accuracy") for run in _scored_runs(group)]
    # float32 can round an accuracy that equals the target to just below it.
    hits = [curve.index[curve >= target - 1e-7] for curve in curves]
    rounds = pd.Series([hit[0] for hit in hits if len(hit)], dtype=float)
    return {
        "target": target,
        "rounds_to_target": rounds.mean(),
        "rounds_to_target_std": rounds.std(ddof=1),
        "seeds_at_target": len(rounds),
    }
