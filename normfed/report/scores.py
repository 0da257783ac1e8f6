"""The DataFrame of runs, of which every table, figure and sentence is a function.

`tidy` gives it a row for each run, with these columns:

    run                 the `Run`, for its curves and its record
    section             its data set and model; empty if all runs have the same
    method, setting     what is compared, and where; `label` is both, and joins the seeds
    stem, *_fields      what those names are made of; `fields` has all that differ or were tuned
    seed, state         `state` is finished, unfinished or diverged
    metrics             those of the section's task; the first is the headline
    accuracy, ...       the scores, under the names that `columns` lists
    score               the headline: the global model's, or without one the clients' mean
    bound               `floor` if every client trained alone, `ceiling` if all were joined
    trivial             the headline of the best constant prediction
    target, baseline    what `rounds_to_target` and the leads are measured against
    trials, edges       if its values won a tuning, the runs that took part, and any warnings

All other functions here take the rows of one section.
"""

import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import special

from normfed.errors import InputError, look_up
from normfed.metric import Metric, scored
from normfed.report import grouping, tuning
from normfed.report.words import amount, printable
from normfed.workdir.runs import Run

GLOBAL, PER_CLIENT, UNSEEN = "Global model", "Per client", "Unseen clients"
UNSEEN_FORMS = "", "_adapted", "_tuned"
FLOOR, CEILING = "floor", "ceiling"
STATES = ["finished", "unfinished", "diverged"]


class Lead(NamedTuple):
    """A mean over seeds with Student's 95% interval, whose ends are NaN for fewer than two."""

    mean: float = math.nan
    low: float = math.nan
    high: float = math.nan
    seeds: int = 0

    def __neg__(self) -> "Lead":
        return Lead(-self.mean, -self.high, -self.low, self.seeds)

    def in_sentence(self, metric: Metric) -> str:
        """Such as `2.10 points (95% interval 0.90 to 3.30)`."""
        ends = " to ".join(metric.format(end + 0.0) for end in (self.low, self.high))
        basis = "one seed" if self.seeds < 2 else f"95% interval {ends}"
        return f"{amount(metric, self.mean)} ({basis})"

    def as_change(self, metric: Metric) -> str:
        """Such as `gains 2.10 points (one seed)`, or `loses` if it is negative."""
        if self.mean < 0:
            return f"loses {(-self).in_sentence(metric)}"
        return f"gains {self.in_sentence(metric)}"


def tidy(
    runs: Sequence[Run], target: float | None = None, baseline: str | None = None
) -> pd.DataFrame:
    """Returns the DataFrame of these runs. The other arguments are those of `report.build`."""
    if target is not None and len({run.headline.name for run in runs}) > 1:
        raise InputError("One target cannot serve these runs, as their tasks have other metrics.")
    frames = [
        _section(own, target, baseline).assign(section=title)
        for title, own in grouping.sections(runs).items()
    ]
    frame = pd.concat(frames, ignore_index=True)
    if baseline is not None:
        look_up("baseline", printable(baseline), dict.fromkeys(frame.method))
    return frame


def sections(runs: pd.DataFrame) -> list[pd.DataFrame]:
    return [own for _, own in runs.groupby("section", sort=False)]


def headline(runs: pd.DataFrame) -> Metric:
    """The metric by which the runs are ranked."""
    return runs.metrics.iloc[0][0]


def columns(metrics: Sequence[Metric]) -> pd.DataFrame:
    """For each score: its `source` in `metrics.jsonl`, `whose` it is, `heading` and `metric`."""
    first, *others = metrics
    name, label = first.name, first.label
    forms = {
        "": f"test {label}",
        "_batch_statistics": "with test-batch statistics",
        "_true_statistics": "with true statistics",
        "_averaged": "averaged",
    }
    rows = {name + end: (f"test/{name}{end}", GLOBAL, text, first) for end, text in forms.items()}
    rows |= {
        f"validation_{name}": (f"validation/{name}", GLOBAL, f"validation {label}", first),
        "client_mean": (f"clients/{name}_mean", PER_CLIENT, "mean", first),
        "client_worst_tenth": (f"clients/{name}_worst_tenth", PER_CLIENT, "worst tenth", first),
        "client_spread": (f"clients/{name}_std", PER_CLIENT, "spread", first),
    }
    rows |= {m.name: (f"test/{m.name}", GLOBAL, m.label, m) for m in others if not m.by_class}
    rows |= {f"unseen_{name}{e}": (f"unseen/{name}{e}", UNSEEN, label, first) for e in UNSEEN_FORMS}
    return pd.DataFrame(rows.values(), list(rows), ["source", "whose", "heading", "metric"])


def measure(curves: pd.DataFrame, metrics: Sequence[Metric]) -> dict[str, float]:
    """A run's scores, from its metrics by round. One that the last evaluation lacks is NaN."""
    sources = columns(metrics).source
    curves = curves.reindex(columns=list(sources)).astype(float).set_axis(sources.index, axis=1)
    rounds = scored(curves[metrics[0].name]).index
    means = curves.loc[rounds].mean().where(curves.loc[rounds[-1:]].notna().any())
    return {**means, "evaluations": rounds.nunique()}


def uploaded_bytes(run: Run) -> pd.Series:
    """The total so far, by round. It is empty if a round lacks its count."""
    sent = run.metric("upload/bytes")
    return sent.cumsum() if len(sent) == len(run.metrics) else sent[:0]


def summarize(runs: pd.DataFrame) -> pd.DataFrame:
    """A row for each label, with the seeds' means, their deviations and the leads.

    Unfinished runs count only while no seed has finished, and diverged runs never. The columns that
    are no numbers are those of the first seed. A row is `ranked` if it can win.
    """
    name = headline(runs).name
    table = runs.drop_duplicates("label").set_index("label", drop=False).rename_axis(None)
    has_finished = runs.label.isin(runs.label[runs.state == "finished"])
    counts = runs.state.eq(np.where(has_finished, "finished", "unfinished")) & (
        runs.evaluations > 0
    )
    averaged = [*columns(runs.metrics.iloc[0]).index, "score", "rounds_to_target", "upload_bytes"]
    numbers = runs.reindex(columns=[*averaged, "epsilon", "evaluations"])[counts]
    seeds = numbers.groupby(runs.label[counts])
    tallies = {
        "seeds": seeds.size(),
        "seeds_at_target": seeds["rounds_to_target"].count(),
        "evaluations": seeds["evaluations"].max(),
    } | {state: runs.state.eq(state).groupby(runs.label).sum() for state in STATES}
    parts = [
        table.drop(columns=numbers.columns, errors="ignore"),
        seeds[averaged].mean(),
        seeds[averaged].std().add_suffix("_std"),
        seeds["epsilon"].max(),
        pd.DataFrame(tallies, table.index).fillna(0).astype(int),
    ]
    shared = table[has_test_score(table)]
    baselines = shared[shared.method == shared.baseline].set_index("setting").label
    others = shared[shared.method != shared.baseline].setting.map(baselines).dropna()
    for prefix, column in ("lead", name), ("lead_averaged", f"{name}_averaged"):
        names = [prefix, f"{prefix}_low", f"{prefix}_high", f"{prefix}_seeds"]
        parts.append(pd.DataFrame(leads(runs, others.items(), column), others.index, names, float))
    table = pd.concat([part.reindex(table.index) for part in parts], axis=1)
    complete = table.unfinished + table.diverged == 0
    can_win = table[name].notna() & table.has_global_model & ~table.undecided
    # The ceiling is what federated methods are measured by, and not one of their rivals.
    can_win &= (table.bound == "") | ~table.setting.isin(table.setting[table.bound == ""])
    return table.assign(complete=complete, ranked=complete & can_win)


def has_test_score(runs: pd.DataFrame) -> pd.Series:
    """For each row, whether its test score is that of models which the clients really use."""
    return runs.has_global_model | (runs.bound == FLOOR)


def judged_column(row: pd.Series) -> str:
    """The column of a method's `score`, in which any run that it is compared with is read too."""
    return row.metrics[0].name if row.has_global_model else "client_mean"


def by_seed(runs: pd.DataFrame, column: str) -> pd.DataFrame:
    """The finished runs' scores, with a row for each seed and a column for each label."""
    finished = runs.assign(value=runs[column].where(runs.state == "finished"))
    return finished.pivot(index="seed", columns="label", values="value")


def interval(values: pd.Series) -> Lead:
    """The mean of one value for each seed."""
    count, mean = int(values.count()), float(values.mean())
    if count < 2:
        return Lead(mean, seeds=count)
    # `stdtrit` is the quantile function of `scipy.stats.t`, which takes a second to import.
    half_width = float(special.stdtrit(count - 1, 0.975) * values.sem())
    return Lead(mean, mean - half_width, mean + half_width, count)


def leads(
    runs: pd.DataFrame, pairs: Iterable[tuple[str, str]], column: str, other_column: str = ""
) -> list[Lead]:
    """For each pair of labels, the first one's lead, signed so that more is better.

    A seed gives every method the same partition, cohorts and batches. So the differences are taken
    seed by seed, and what a seed does to both methods alike drops out.
    """
    ours, theirs = by_seed(runs, column), by_seed(runs, other_column or column)
    sign, data = headline(runs).sign, dict(zip(runs.label, runs.fingerprint, strict=True))
    return [
        interval(sign * (ours[a] - theirs[b])) if data[a] == data[b] else Lead() for a, b in pairs
    ]


def lead(runs: pd.DataFrame, label: str, other: str, suffix: str = "") -> Lead:
    """The lead in the test score. A suffix such as `_averaged` picks another form for `label`."""
    name = headline(runs).name
    return leads(runs, [(label, other)], name + suffix, name)[0]


def least_difference(metric: Metric, score: float) -> float:
    """Without an interval, a lead counts from two points, or from 5% of an error."""
    return 0.02 if metric.is_fraction else 0.05 * abs(score)


def is_trivial(table: pd.DataFrame) -> pd.Series:
    """For each row of a summary, whether its global model does not beat the trivial score."""
    metric = headline(table)
    margin = metric.sign * (table[metric.name] - table.trivial)
    return table.has_global_model & (margin <= 1e-6 * table.trivial.abs())


def judge(runs: pd.DataFrame) -> dict[str, tuple[str, dict[str, Lead]]]:
    """By setting: the label that is best on validation, and its leads on the test set.

    Without a validation split it is the best on the test set. A setting is left out unless at least
    two of its methods have finished, all on the same data.
    """
    metric, table, verdicts = headline(runs), summarize(runs), {}
    for setting, ranked in table[table.ranked].groupby("setting", sort=False):
        if len(ranked) > 1 and ranked.fingerprint.nunique() == 1:
            merits = ranked[f"validation_{metric.name}"]
            front = (metric.sign * (ranked[metric.name] if merits.hasnans else merits)).idxmax()
            others = ranked.index.drop(front)
            margins = leads(runs, [(front, other) for other in others], metric.name)
            verdicts[setting] = front, dict(zip(others, margins, strict=True))
    return verdicts


def winners(runs: pd.DataFrame) -> set[str]:
    """The labels that beat the trivial score, and lead every other in their setting for sure."""
    trivial = is_trivial(summarize(runs))
    return {
        front
        for front, margins in judge(runs).values()
        if all(each.low > 0 for each in margins.values()) and not trivial[front]
    }


def _section(found: Sequence[Run], target: float | None, baseline: str | None) -> pd.DataFrame:
    by_name = {metric.name: metric for run in found for metric in run.task_metrics}
    metrics = [
        m._replace(label=printable(m.label), unit=printable(m.unit)) for m in by_name.values()
    ]
    runs = grouping.name_runs(found)
    runs = runs.join(pd.DataFrame(_row(run, metrics, found) for run in runs.run))
    metric = metrics[0]
    runs = runs.assign(
        score=runs[metric.name].where(runs.has_global_model, runs.client_mean),
        # A run that recorded none has that of any other run on the same data.
        trivial=runs.trivial.fillna(runs.groupby("fingerprint").trivial.transform("first")),
        baseline=_baseline(runs, baseline),
    )
    goal = _default_target(runs) if target is None else _checked_target(metric, target)

    def rounds_to_goal(run: Run) -> float:
        curve = run.metric(f"test/{metric.name}")
        # float32 can round a score that equals the target to just short of it.
        return min(curve.index[metric.sign * (curve - goal) >= -1e-7 * abs(goal)], default=math.nan)

    reached = runs.run.map(rounds_to_goal).astype(float)
    return runs.assign(target=goal, target_is_default=target is None, rounds_to_target=reached)


def _row(run: Run, metrics: Sequence[Metric], found: Sequence[Run]) -> dict[str, object]:
    rivals, trials = [], []
    if run.part and run.tuned and run.chosen:
        rivals, candidates = grouping.rivals(run, found), run.part.candidates
        # The values of other launches have not competed, unless this one named them too.
        trials = [
            each
            for each in rivals
            if each.config["seed"] == run.part.tuning_seed
            and each.tuned.keys() == run.tuned.keys()
            and all(each.config.get(name) in values for name, values in candidates.items())
        ]
    return {
        "seed": run.config["seed"],
        "state": run.state,
        "fingerprint": run.fingerprint("data"),
        "has_global_model": run.traits.has_global_model,
        "bound": FLOOR * run.config["partition.local"]
        + CEILING * run.config["partition.centralized"],
        "undecided": bool(run.tuned) and run.chosen is None,
        "trials": trials,
        "edges": tuning.edge_warnings(run, rivals) if trials else [],
        "metrics": metrics,
        **measure(run.metrics, metrics),
        "trivial": run.record.get("trivial", {}).get(run.headline.name, math.nan),
        "upload_bytes": uploaded_bytes(run).max(),
        "epsilon": run.metric("privacy/epsilon").max(),
    }


def _baseline(runs: pd.DataFrame, asked: str | None) -> str:
    """By default the one that the launch named, or else the first that has a global model."""
    if asked is not None and printable(asked) in set(runs.method):
        return printable(asked)
    shared = runs[has_test_score(runs)]
    named = pd.Series([printable(run.part.baseline) for run in runs.run if run.part], dtype=object)
    candidates = [
        method
        for name in named.value_counts().index
        for column in ("method", "stem")
        for method in shared.method[shared[column] == name]
    ]
    return [*candidates, *runs.method[runs.has_global_model], *runs.method][0]


def _checked_target(metric: Metric, target: float) -> float:
    if metric.is_fraction and not 0 < target <= 1:
        raise InputError(
            f"target={target} must be the {metric.label} as a fraction, above 0 and at most 1, "
            "such as 0.9."
        )
    if not math.isfinite(target):
        raise InputError(f"target={target} must be a finite {metric.label}.")
    return target


def _default_target(runs: pd.DataFrame) -> float:
    """Returns a value that is a tenth worse than the best global model's, and short to write."""
    metric, table = headline(runs), summarize(runs)
    best = (metric.sign * table[metric.name][table.has_global_model]).max()
    if math.isnan(best):
        return math.nan
    if metric.is_fraction and metric.higher_is_better:
        return max(math.floor(90 * best + 1e-9), 1) / 100
    return float(f"{metric.sign * (best - abs(best) / 10):.3g}")
