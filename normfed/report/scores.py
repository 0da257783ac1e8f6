"""Computes the numbers of the table, and decides which metric ranks the runs."""

import collections
import dataclasses
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import pandas as pd

from normfed.errors import InputError, look_up
from normfed.metric import Metric
from normfed.report import leads
from normfed.report.grouping import SeedGroup
from normfed.report.leads import Lead
from normfed.report.names import printable
from normfed.report.run_scores import curve, last_evaluations, score_of, uploaded_bytes
from normfed.workdir.runs import Run

GLOBAL, PER_CLIENT = "Global model", "Per client"


class Column(NamedTuple):
    """A score in the table.

    Attributes:
      source: its name in `metrics.jsonl`.
      metric: what it measures.
      section: whose score it is: `GLOBAL` or `PER_CLIENT`.
      heading: its name within that section.
    """

    source: str
    metric: Metric
    section: str
    heading: str


@dataclasses.dataclass(frozen=True)
class Table:
    """The scores of all the runs in a report.

    Attributes:
      groups: the runs, grouped with their other seeds.
      metrics: those of the runs' tasks. The first is the `headline`.
      columns: the scores, under the names that `table.csv` gives them.
      rows: the numbers of each group, under those names.
      target: the headline's value for `rounds_to_target`; NaN if no run has been evaluated.
      target_is_default: whether the target was derived from the best score.
      baseline: the method that leads are measured from.
    """

    groups: Sequence[SeedGroup]
    metrics: Sequence[Metric]
    columns: dict[str, Column]
    rows: dict[SeedGroup, dict[str, Any]]
    target: float
    target_is_default: bool
    baseline: str

    @property
    def headline(self) -> Metric:
        """The metric that ranks the groups."""
        return self.metrics[0]

    @property
    def settings(self) -> list[str]:
        return list(dict.fromkeys(group.setting for group in self.groups))

    def in_setting(self, setting: str) -> list[SeedGroup]:
        return [group for group in self.groups if group.setting == setting]

    def is_ranked(self, group: SeedGroup) -> bool:
        """Whether the group can win: all its seeds have finished, and it has a global model."""
        row = self.rows[group]
        finished = row["finished"] == len(group.runs) and not math.isnan(row[self.headline.name])
        return finished and group.traits.has_global_model and not group.is_undecided

    def lead(self, group: SeedGroup, suffix: str = "") -> Lead:
        """The group's lead over the baseline in its setting. `suffix` may be `_averaged`."""
        for other in self.in_setting(group.setting):
            comparable = other.traits.has_global_model and group.traits.has_global_model
            if other.method == self.baseline and other is not group and comparable:
                return leads.paired(group, other, suffix, suffix)
        return Lead()


def make_table(
    groups: Sequence[SeedGroup], target: float | None = None, baseline: str | None = None
) -> Table:
    metrics = _metrics([run for group in groups for run in group.runs])
    headline, columns = metrics[0], _columns(metrics)
    rows = {group: _scores(group, columns) for group in groups}
    goal = _default_target(headline, rows) if target is None else _checked_target(headline, target)
    rows = {group: row | _rounds_to(goal, group) | _costs(group) for group, row in rows.items()}
    return Table(groups, metrics, columns, rows, goal, target is None, _baseline(groups, baseline))


def _baseline(groups: Sequence[SeedGroup], asked: str | None) -> str:
    """By default the one that the launch named, or else the first that has a global model."""
    methods = {group.method: group for group in groups}
    if asked is not None:
        return look_up("baseline", printable(asked), methods).method
    named = collections.Counter(
        printable(g.runs[0].part.baseline) for g in groups if g.runs[0].part
    )
    candidates = [*(name for name, _ in named.most_common()), *methods]
    usable = (
        name for name in candidates if name in methods and methods[name].traits.has_global_model
    )
    return next(usable, groups[0].method)


def _metrics(runs: Sequence[Run]) -> list[Metric]:
    """The metrics of all the runs, which must agree in the first."""
    first = runs[0]
    metrics: dict[str, Metric] = {}
    for run in runs:
        if run.headline._replace(label="") != first.headline._replace(label=""):
            one, other = (f"{r.name} is scored by {r.headline.label}" for r in (first, run))
            raise InputError(
                printable(f"One report cannot rank these runs: {one}, and {other}. ")
                + "Report on the runs of each task separately."
            )
        metrics |= {metric.name: metric for metric in run.task_metrics}
    return [m._replace(label=printable(m.label), unit=printable(m.unit)) for m in metrics.values()]


def _columns(metrics: Sequence[Metric]) -> dict[str, Column]:
    headline, *others = metrics
    name, label = headline.name, headline.label
    of_headline = {
        name: (f"test/{name}", GLOBAL, f"test {label}"),
        f"{name}_batch_statistics": (
            f"test/{name}_batch_statistics",
            GLOBAL,
            "with test-batch statistics",
        ),
        f"{name}_true_statistics": (f"test/{name}_true_statistics", GLOBAL, "with true statistics"),
        f"{name}_averaged": (f"test/{name}_averaged", GLOBAL, "averaged"),
        f"validation_{name}": (f"validation/{name}", GLOBAL, f"validation {label}"),
        "client_mean": (f"clients/{name}_mean", PER_CLIENT, "mean"),
        "client_worst_tenth": (f"clients/{name}_worst_tenth", PER_CLIENT, "worst tenth"),
        "client_spread": (f"clients/{name}_std", PER_CLIENT, "spread"),
    }
    columns = {key: Column(source, headline, *rest) for key, (source, *rest) in of_headline.items()}
    for metric in others:
        if not metric.by_class:
            columns[metric.name] = Column(f"test/{metric.name}", metric, GLOBAL, metric.label)
    return columns


def _scored_runs(group: SeedGroup) -> list[Run]:
    """Unfinished runs count only while no seed has finished. Diverged runs never count."""
    runs = group.runs_that_are("finished") or group.runs_that_are("unfinished")
    return [run for run in runs if len(curve(run))]


def _scores(group: SeedGroup, columns: dict[str, Column]) -> dict[str, Any]:
    runs = _scored_runs(group)
    row: dict[str, Any] = {}
    for name, column in columns.items():
        values = pd.Series([score_of(run, column.source) for run in runs], dtype=float)
        row |= {name: values.mean(), f"{name}_std": values.std(ddof=1)}
    row["seeds"] = len(runs)
    row["evaluations"] = max((len(last_evaluations(curve(run))) for run in runs), default=0)
    return row | {s: len(group.runs_that_are(s)) for s in ("finished", "unfinished", "diverged")}


def _costs(group: SeedGroup) -> dict[str, float]:
    """The seeds' mean of the bytes uploaded, and their largest epsilon."""
    runs = _scored_runs(group)
    sent = pd.Series([uploaded_bytes(run).max() for run in runs], dtype=float)
    spent = pd.Series([run.metric("privacy/epsilon").max() for run in runs], dtype=float)
    return {"upload_bytes": sent.mean(), "epsilon": spent.max()}


def _checked_target(headline: Metric, target: float) -> float:
    if headline.is_fraction and not 0 < target <= 1:
        raise InputError(
            f"target={target} must be the {headline.label} as a fraction, above 0 and at most 1, "
            "such as 0.9."
        )
    if not math.isfinite(target):
        raise InputError(f"target={target} must be a finite {headline.label}.")
    return target


def _default_target(headline: Metric, rows: dict[SeedGroup, dict[str, Any]]) -> float:
    """Returns a value that is a tenth worse than the best score, and short to write."""
    merits = [headline.sign * row[headline.name] for row in rows.values() if row["seeds"]]
    if not merits:
        return math.nan
    best = max(merits)
    if headline.is_fraction and headline.higher_is_better:
        return max(math.floor(90 * best + 1e-9), 1) / 100
    return float(f"{headline.sign * (best - abs(best) / 10):.3g}")


def _rounds_to(target: float, group: SeedGroup) -> dict[str, Any]:
    sign, curves = group.runs[0].headline.sign, map(curve, _scored_runs(group))
    # float32 can round a score that equals the target to just short of it.
    hits = [each.index[sign * (each - target) >= -1e-7 * abs(target)] for each in curves]
    rounds = pd.Series([hit[0] for hit in hits if len(hit)], dtype=float)
    return {
        "target": target,
        "rounds_to_target": rounds.mean(),
        "rounds_to_target_std": rounds.std(ddof=1),
        "seeds_at_target": len(rounds),
    }
