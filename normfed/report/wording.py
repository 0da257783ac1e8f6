"""Turns the table's numbers into text, which the page, the terminal and LaTeX then lay out."""

import math
from typing import NamedTuple

from normfed.metric import Metric
from normfed.report.grouping import (
    SeedGroup,
    effective_fields,
    fingerprint,
    norm_colours,
    printable,
)
from normfed.report.scores import GLOBAL, MOST_EVALUATIONS, PER_CLIENT, Table
from normfed.workdir.runs import Run

MISSING = "-"
NO_GLOBAL_MODEL, INCOMPLETE = "†", "*"

_ROUNDS = "rounds_to_target"
_RUNNING, _TEST_BATCH = "running statistics", "test-batch statistics"


class Entry(NamedTuple):
    """One norm's result in one setting. `rounds` is empty if there are no rounds to the target."""

    score: str = ""
    rounds: str = ""
    best: bool = False


class Overview(NamedTuple):
    """The global scores, with a row for each setting and a column for each norm.

    Attributes:
      columns: the norm, and which statistics it is tested with, if it has any. A norm that is
        tested in both ways has two columns.
      rows: the entries of each setting.
    """

    columns: list[tuple[str, str]]
    rows: dict[str, list[Entry]]


class Details(NamedTuple):
    """Every score, with a row for each group of seeds. A column is a section and a name."""

    columns: list[tuple[str, str]]
    rows: dict[SeedGroup, list[str]]


def overview(table: Table) -> Overview:
    columns = [
        (norm, statistics)
        for norm in norm_colours(table.groups)
        for statistics in _ways_of_testing(table, norm)
    ]
    rows = {}
    for setting in dict.fromkeys(group.setting for group in table.groups):
        groups = {group.norm: group for group in table.groups if group.setting == setting}
        best = table.best(list(groups.values()))
        rows[setting or _model_name(next(iter(groups.values())))] = [
            _entry(table, groups[norm], statistics, best) if norm in groups else Entry()
            for norm, statistics in columns
        ]
    return Overview(columns, rows)


def details(table: Table) -> Details:
    def section(name: str) -> dict[str, tuple[str, str]]:
        return {key: (name, c.heading) for key, c in table.columns.items() if c.section == name}

    rounds = {_ROUNDS: (GLOBAL, f"rounds to {target(table)}")}
    headings = section(GLOBAL) | rounds | section(PER_CLIENT)
    texts = {name: [_text(table, group, name) for group in table.groups] for name in headings}
    names = [name for name in texts if name == table.headline.name or set(texts[name]) != {MISSING}]
    columns = [headings[name] for name in names]
    rows = {
        group: [*(texts[name][i] for name in names), _seeds(group)]
        for i, group in enumerate(table.groups)
    }
    return Details([*columns, ("", "seeds")], rows)


def notes(table: Table) -> list[str]:
    """Returns the notes below the table, which say how its numbers were computed."""
    counts = sorted({row["evaluations"] for row in table.rows.values()} - {0})
    if not counts:
        return ["There is no score: no run has been evaluated, or those that were have diverged."]
    last = f"the mean of its last {counts[-1]} evaluations"
    if counts == [1]:
        last = "its last evaluation"
    elif len(counts) > 1:
        last = f"the mean of the last quarter of its evaluations, at most {MOST_EVALUATIONS}"
    higher = table.headline.higher_is_better
    origin = " (nine tenths of the best score)" if higher else " (a tenth above the best score)"
    origin = origin if table.target_is_default else ""
    several = any(row["seeds"] > 1 for row in table.rows.values())
    spread = "There is one seed, so no deviation is given."
    if several:
        spread = "± is the standard deviation over seeds."
    lines = [
        f"{_units(table)} A run's score is {last}. {spread}",
        f"The target is {target(table)}{origin}. Rounds are counted to the first "
        f"evaluation at or {'above' if higher else 'below'} it.",
    ]
    if not all(group.traits.has_global_model for group in table.groups):
        lines.append(
            f"{NO_GLOBAL_MODEL} The clients keep part of the model to themselves, so there is no "
            "global model. This is the score of their weighted mean, a model that no client uses. "
            "Judge these runs by their per-client scores."
        )
    if any(row["seeds"] and row["finished"] < len(g.runs) for g, row in table.rows.items()):
        lines.append(
            f"{INCOMPLETE} Not every seed finished. The score is that of the finished runs. If "
            "none has finished, it is that of the unfinished runs so far. Diverged runs never "
            "count."
        )
    return lines


def headline(table: Table) -> str:
    """Names the best result, or returns nothing if the runs cannot be compared."""
    best = table.best(table.groups)
    if not best or len({fingerprint(group.runs[0], "data") for group in table.groups}) > 1:
        return ""
    names = " and ".join(group.label for group in best)
    metric, top = table.headline, table.rows[best[0]]
    value = _text(table, best[0], metric.name) + ("%" if metric.is_fraction else "")
    extreme = "Highest" if metric.higher_is_better else "Lowest"
    line = f"{extreme} global test {metric.label}: {names} ({value})."
    if top["seeds"] == 1:
        return f"{line} With one seed, a small difference may be chance."
    close = [
        other.label
        for other in table.groups
        if table.is_ranked(other)
        and other not in best
        and table.merit(best[0]) - table.merit(other) < _noise(table, best[0], other)
    ]
    if len(close) > 2:
        return f"{line} {len(close)} others lie within the deviation over seeds."
    return f"{line} Within the deviation over seeds: {' and '.join(close)}." if close else line


def state(run: Run) -> str:
    if run.state == "diverged":
        client = run.status.get("client")
        where = "the server" if client is None else f"client {client}"
        return f"diverged in round {run.status['round']} on {where}"
    if run.state == "finished":
        return "finished"
    return f"unfinished, at round {run.reached} of {run.config['rounds']}"


def target(table: Table) -> str:
    metric = table.headline
    return f"{metric.scale * table.target:g}{'%' if metric.is_fraction else ''}"


def axis(metric: Metric, prefix: str = "") -> str:
    """Returns the label of an axis that shows this metric."""
    return f"{prefix} {metric.label}".strip() + (f" ({metric.unit})" if metric.unit else "")


def capitalized(text: str) -> str:
    """`str.capitalize` would turn RMSE into Rmse."""
    return text[:1].upper() + text[1:]


def _units(table: Table) -> str:
    """Returns sentences on the units of the table's scores, and on those where lower is better."""
    metrics = [metric for metric in table.metrics if not metric.by_class]
    sentences = []
    for unit in dict.fromkeys(metric.unit for metric in metrics if metric.unit):
        labels = [metric.label for metric in metrics if metric.unit == unit]
        verb, name = "are" if labels[1:] else "is", "percent" if unit == "%" else unit
        sentences.append(f"{capitalized(_listed(labels))} {verb} in {name}.")
    if errors := [metric.label for metric in metrics if not metric.higher_is_better]:
        sentences.append(f"For {_listed(errors)}, lower is better.")
    return " ".join(sentences)


def _listed(names: list[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))


def _with_batch_statistics(table: Table) -> str:
    return f"{table.headline.name}_batch_statistics"


def _ways_of_testing(table: Table, norm: str) -> list[str]:
    """Returns the statistics that the norm's runs are tested with, or "" if they use none."""
    groups = [group for group in table.groups if group.norm == norm]
    always = [group.traits.tests_with_batch_statistics for group in groups]
    if all(always):
        return [_TEST_BATCH]
    also = [not math.isnan(table.rows[group][_with_batch_statistics(table)]) for group in groups]
    return [_RUNNING, _TEST_BATCH] if any(always + also) else [""]


def _entry(table: Table, group: SeedGroup, statistics: str, best: list[SeedGroup]) -> Entry:
    if group.traits.tests_with_batch_statistics:
        if statistics == _RUNNING:
            return Entry()
    elif statistics == _TEST_BATCH:
        return Entry(_text(table, group, _with_batch_statistics(table)))
    rounds = _text(table, group, _ROUNDS) if table.rows[group]["seeds"] else ""
    return Entry(_text(table, group, table.headline.name), rounds, group in best)


def _noise(table: Table, *groups: SeedGroup) -> float:
    """Returns the largest standard deviation over seeds among these groups."""
    rows = [table.rows[group] for group in groups]
    return max(row[f"{table.headline.name}_std"] for row in rows if row["seeds"] > 1)


def _model_name(group: SeedGroup) -> str:
    return printable(effective_fields(group.runs[0]).get("model.name", "model"))


def _text(table: Table, group: SeedGroup, column: str) -> str:
    row = table.rows[group]
    mean, deviation = row[column], row[f"{column}_std"]
    if not row["seeds"] and column == table.headline.name and not row["finished"]:
        return "unfinished" if row["unfinished"] else "diverged"
    if column == _ROUNDS and row["seeds"]:
        spread = "" if math.isnan(deviation) else f" ± {deviation:.0f}"
        text = f"{mean:.0f}{spread}" if row["seeds_at_target"] else "not reached"
        if 0 < row["seeds_at_target"] < row["seeds"]:
            text += f" ({row['seeds_at_target']} of {row['seeds']} seeds)"
    elif math.isnan(mean):
        return MISSING
    else:
        text = table.columns[column].metric.format(mean, deviation)
    is_global = column == _ROUNDS or table.columns[column].section == GLOBAL
    if is_global and not group.traits.has_global_model:
        text += NO_GLOBAL_MODEL
    return text + (INCOMPLETE if row["finished"] < len(group.runs) else "")


def _seeds(group: SeedGroup) -> str:
    finished = len(group.runs_that_are("finished"))
    if finished == len(group.runs):
        return str(finished)
    parts = [f"{finished} finished"] if finished else []
    for name in ("unfinished", "diverged"):
        if runs := group.runs_that_are(name):
            rounds = [run.status["round"] if name == "diverged" else run.reached for run in runs]
            span = " to ".join(map(str, sorted({min(rounds), max(rounds)})))
            parts.append(f"{len(runs)} {name} (round {span})")
    return ", ".join(parts)
