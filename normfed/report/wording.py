"""Turns the table's numbers into text, which the page, the terminal and LaTeX then lay out."""

import math
from typing import NamedTuple

from normfed.metric import Metric
from normfed.report import names, tuning, verdicts
from normfed.report.grouping import SeedGroup
from normfed.report.names import listed
from normfed.report.run_scores import MOST_EVALUATIONS
from normfed.report.scores import GLOBAL, PER_CLIENT, Table
from normfed.workdir.runs import Run

MISSING = "-"
NO_GLOBAL_MODEL, INCOMPLETE, TEST_BATCH = "†", "*", "‡"

_ROUNDS = "rounds_to_target"


class Entry(NamedTuple):
    """One cell of the overview. The score of a setting's winner is `bold`."""

    text: str = ""
    bold: bool = False


class Overview(NamedTuple):
    """The comparison, with a row for each method. A column is a setting and a heading."""

    columns: list[tuple[str, str]]
    rows: dict[str, list[Entry]]


class Details(NamedTuple):
    """Every score, with a row for each group of seeds. A column is a section and a name."""

    columns: list[tuple[str, str]]
    rows: dict[SeedGroup, list[str]]


def overview(table: Table) -> Overview:
    cells: dict[tuple[str, str], dict[str, Entry]] = {}
    for setting in table.settings:
        verdict = verdicts.judge(table, setting)
        groups = table.in_setting(setting)
        entries = {
            g.method: _entries(table, g, verdict is not None and verdict.winner is g)
            for g in groups
        }
        for heading in next(iter(entries.values())):
            column = {method: own[heading] for method, own in entries.items()}
            if {entry.text for entry in column.values()} - {MISSING, "baseline"} or not cells:
                cells[setting, heading] = column
    methods = dict.fromkeys(group.method for group in table.groups)
    rows = {
        method: [column.get(method, Entry()) for column in cells.values()] for method in methods
    }
    return Overview(list(cells), rows)


def trials(table: Table) -> dict[SeedGroup, list[Entry]]:
    """For each tuned method, every value that was tried with its validation score."""

    def entry(group: SeedGroup, run: Run) -> Entry:
        values = {name: run.config.get(name) for name in group.tuned}
        score = tuning.validation_score(run)
        result = run.state if math.isnan(score) else table.headline.format(score)
        return Entry(
            f"{names.describe(values)}: {result}", run in group.runs and run.state == "finished"
        )

    return {g: [entry(g, run) for run in g.trials] for g in table.groups if g.trials}


def _entries(table: Table, group: SeedGroup, wins: bool) -> dict[str, Entry]:
    metric = table.headline

    def lead(suffix: str) -> str:
        if (found := table.lead(group, suffix)).seeds:
            return found.in_cell(metric)
        return "baseline" if group.method == table.baseline else MISSING

    texts = {
        f"lead over {table.baseline}": lead(""),
        "averaged": _text(table, group, f"{metric.name}_averaged"),
        "lead, both averaged": lead("_averaged"),
    }
    for name in dict.fromkeys(name for each in table.groups for name in each.tuned):
        texts[names.words(name)] = (
            names.value_text(group.fields[name]) if name in group.fields else MISSING
        )
    row = table.rows[group]
    texts["epsilon"] = MISSING if math.isnan(row["epsilon"]) else f"{row['epsilon']:.3g}"
    if any(each.runs[0].config["compression.kind"] != "none" for each in table.groups):
        sent = row["upload_bytes"] / 1e6
        texts["MB uploaded"] = (
            MISSING if math.isnan(sent) else f"{sent:,.{1 if sent >= 10 else 3}f}"
        )
    if len(table.settings) == 1 and not math.isnan(table.target):
        texts[f"rounds to {target(table)}"] = _text(table, group, _ROUNDS)
    first = {f"test {metric.label}": Entry(_text(table, group, metric.name), wins)}
    return first | {heading: Entry(text) for heading, text in texts.items()}


def details(table: Table) -> Details:
    def section(name: str) -> dict[str, tuple[str, str]]:
        return {key: (name, c.heading) for key, c in table.columns.items() if c.section == name}

    rounds = {_ROUNDS: (GLOBAL, f"rounds to {target(table)}")}
    headings = section(GLOBAL) | rounds | section(PER_CLIENT)
    texts = {name: [_text(table, group, name) for group in table.groups] for name in headings}
    kept = [name for name in texts if name == table.headline.name or set(texts[name]) != {MISSING}]
    columns = [headings[name] for name in kept]
    rows = {
        group: [*(texts[name][i] for name in kept), _seeds(group)]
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
    if any(table.lead(group).seeds > 1 for group in table.groups):
        lines.append(
            "A lead is the mean difference over the seeds that both methods finished, signed so "
            "that more is better, with Student's 95% interval in brackets. A score is bold if the "
            "interval of its lead over every other method lies above zero."
        )
    if private := [g for g, row in table.rows.items() if not math.isnan(row["epsilon"])]:
        deltas = dict.fromkeys(f"{group.runs[0].config['privacy.delta']:g}" for group in private)
        lines.append(
            f"Epsilon is for one client's data in one run, at delta {listed(deltas)}. "
            "It covers the released files: the global model with its statistics, its average and "
            "its preprocessing. These scores, the diagnostics and tuning are the simulator's view, "
            "which it does not cover. The noise comes from a known seed: this is a simulation."
        )
    if any(group.trials for group in table.groups):
        lines.append(
            "Tuned values were chosen for each method by their validation score on the first seed."
        )
    for group in table.groups:
        lines += [
            f"{group.label}: {text}" for text in tuning.edge_warnings(group.runs[0]) if group.trials
        ]
    if any(group.is_undecided for group in table.groups):
        lines.append("Tuning has not ended, so each value that was tried has a row. Launch again.")
    if any(group.traits.tests_with_batch_statistics for group in table.groups):
        lines.append(f"{TEST_BATCH} The model normalizes each test batch with its own statistics.")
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
        sentences.append(f"{capitalized(listed(labels))} {verb} in {name}.")
    if errors := [metric.label for metric in metrics if not metric.higher_is_better]:
        sentences.append(f"For {listed(errors)}, lower is better.")
    return " ".join(sentences)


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
    if column == table.headline.name and group.traits.tests_with_batch_statistics:
        text += TEST_BATCH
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
