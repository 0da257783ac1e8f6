"""Turns the table's numbers into text, which the page, the terminal and LaTeX then lay out."""

import math
from typing import NamedTuple

from normfed.report.grouping import (
    SeedGroup,
    effective_fields,
    fingerprint,
    norm_colours,
    printable,
)
from normfed.report.scores import MOST_EVALUATIONS, Table
from normfed.workdir.runs import Run

MISSING = "-"
NO_GLOBAL_MODEL, INCOMPLETE = "†", "*"

_BATCH_STATISTICS = "accuracy_batch_statistics"
_RUNNING, _TEST_BATCH = "running statistics", "test-batch statistics"
# For each column of the details, its section and its name.
_HEADINGS = {
    "accuracy": ("Global model", "test accuracy"),
    _BATCH_STATISTICS: ("Global model", "with test-batch statistics"),
    "validation_accuracy": ("Global model", "validation accuracy"),
    "rounds_to_target": ("Global model", "rounds to {target}"),
    "client_mean": ("Per client", "mean"),
    "client_worst_tenth": ("Per client", "worst tenth"),
    "client_spread": ("Per client", "spread"),
}


class Entry(NamedTuple):
    """One norm's result in one setting. `rounds` is empty if there are no rounds to the target."""

    accuracy: str = ""
    rounds: str = ""
    best: bool = False


class Overview(NamedTuple):
    """The global accuracies, with a row for each setting and a column for each norm.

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
    texts = {name: [_text(table, group, name) for group in table.groups] for name in _HEADINGS}
    names = [name for name in texts if name == "accuracy" or set(texts[name]) != {MISSING}]
    target = percent(table.target)
    columns = [(_HEADINGS[name][0], _HEADINGS[name][1].format(target=target)) for name in names]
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
    origin = " (nine tenths of the best score)" if table.target_is_default else ""
    several = any(row["seeds"] > 1 for row in table.rows.values())
    spread = "There is one seed, so no deviation is given."
    if several:
        spread = "± is the standard deviation over seeds."
    lines = [
        f"Accuracy is in percent. A run's score is {last}. {spread}",
        f"The target is {percent(table.target)}{origin}. Rounds are counted to the first "
        "evaluation at or above it.",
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
    line = f"Highest global test accuracy: {names} ({_text(table, best[0], 'accuracy')}%)."
    top = table.rows[best[0]]
    if top["seeds"] == 1:
        return f"{line} With one seed, a small difference may be chance."
    others = {g: row for g, row in table.rows.items() if table.is_ranked(g) and g not in best}
    close = [g.label for g, r in others.items() if top["accuracy"] - r["accuracy"] < _noise(top, r)]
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


def percent(fraction: float) -> str:
    return f"{100 * fraction:g}%"


def _ways_of_testing(table: Table, norm: str) -> list[str]:
    """Returns the statistics that the norm's runs are tested with, or "" if they use none."""
    groups = [group for group in table.groups if group.norm == norm]
    always = [group.traits.tests_with_batch_statistics for group in groups]
    if all(always):
        return [_TEST_BATCH]
    also = [not math.isnan(table.rows[group][_BATCH_STATISTICS]) for group in groups]
    return [_RUNNING, _TEST_BATCH] if any(always + also) else [""]


def _entry(table: Table, group: SeedGroup, statistics: str, best: list[SeedGroup]) -> Entry:
    if group.traits.tests_with_batch_statistics:
        if statistics == _RUNNING:
            return Entry()
    elif statistics == _TEST_BATCH:
        return Entry(_text(table, group, _BATCH_STATISTICS))
    rounds = _text(table, group, "rounds_to_target") if table.rows[group]["seeds"] else ""
    return Entry(_text(table, group, "accuracy"), rounds, group in best)


def _noise(*rows: dict) -> float:
    """Returns the largest standard deviation over seeds among these rows."""
    return max(row["accuracy_std"] for row in rows if row["seeds"] > 1)


def _model_name(group: SeedGroup) -> str:
    return printable(effective_fields(group.runs[0]).get("model.name", "model"))


def _text(table: Table, group: SeedGroup, column: str) -> str:
    row = table.rows[group]
    mean, deviation = row[column], row[f"{column}_std"]
    if not row["seeds"] and column == "accuracy" and not row["finished"]:
        return "unfinished" if row["unfinished"] else "diverged"
    if column == "rounds_to_target" and row["seeds"]:
        text = _plus_minus(mean, deviation, ".0f") if row["seeds_at_target"] else "not reached"
        if 0 < row["seeds_at_target"] < row["seeds"]:
            text += f" ({row['seeds_at_target']} of {row['seeds']} seeds)"
    elif math.isnan(mean):
        return MISSING
    else:
        text = _plus_minus(100 * mean, 100 * deviation, ".2f")
    if _HEADINGS[column][0] == "Global model" and not group.traits.has_global_model:
        text += NO_GLOBAL_MODEL
    return text + (INCOMPLETE if row["finished"] < len(group.runs) else "")


def _plus_minus(mean: float, deviation: float, form: str) -> str:
    return f"{mean:{form}}" + ("" if math.isnan(deviation) else f" ± {deviation:{form}}")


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
