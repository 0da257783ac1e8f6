"""The table in words. The page, the terminal and LaTeX all lay out these same strings."""

import math
from typing import NamedTuple

from normfed.report._cells import Cell, effective_fields, fingerprint, printable, rank
from normfed.report._runs import Run
from normfed.report._scores import MOST_EVALUATIONS, Table

MISSING = "-"
NO_GLOBAL_MODEL, INCOMPLETE = "†", "*"

_BATCH_STATISTICS = "accuracy_batch_statistics"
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
    """One place in the overview. `rounds` is empty where they are not counted."""

    accuracy: str = ""
    rounds: str = ""
    best: bool = False


class Overview(NamedTuple):
    """Global accuracy, with a row a setting and a column a norm.

    Attributes:
      columns: the norm, and a remark on which statistics it is tested with.
      rows: by setting.
    """

    columns: list[tuple[str, str]]
    rows: dict[str, list[Entry]]


class Details(NamedTuple):
    """Every score, with a row a cell. A column has a group and a name."""

    columns: list[tuple[str, str]]
    rows: dict[Cell, list[str]]


def overview(table: Table) -> Overview:
    both_ways = {c.norm for c in table.cells if not math.isnan(table.rows[c][_BATCH_STATISTICS])}
    columns = []
    for norm in sorted({cell.norm for cell in table.cells}, key=rank):
        if norm in both_ways:
            columns += [(norm, "running statistics"), (norm, "test-batch statistics")]
        else:
            columns += [(norm, "test-batch statistics" if norm == "batch_fixed" else "")]

    rows = {}
    for setting in dict.fromkeys(cell.setting for cell in table.cells):
        cells = {cell.norm: cell for cell in table.cells if cell.setting == setting}
        best, entries = table.best(list(cells.values())), []
        for norm, remark in columns:
            if (cell := cells.get(norm)) is None:
                entries.append(Entry())
            elif norm in both_ways and remark == "test-batch statistics":
                entries.append(Entry(_text(table, cell, _BATCH_STATISTICS)))
            else:
                rounds = _text(table, cell, "rounds_to_target") if table.rows[cell]["seeds"] else ""
                entries.append(Entry(_text(table, cell, "accuracy"), rounds, cell in best))
        rows[setting or _model_name(next(iter(cells.values())))] = entries
    return Overview(columns, rows)


def details(table: Table) -> Details:
    texts = {name: [_text(table, cell, name) for cell in table.cells] for name in _HEADINGS}
    names = [name for name in texts if name == "accuracy" or set(texts[name]) != {MISSING}]
    target = percent(table.target)
    columns = [(_HEADINGS[name][0], _HEADINGS[name][1].format(target=target)) for name in names]
    rows = {
        cell: [*(texts[name][i] for name in names), _seeds(cell)]
        for i, cell in enumerate(table.cells)
    }
    return Details([*columns, ("", "seeds")], rows)


def notes(table: Table) -> list[str]:
    """What a reader must know to use the numbers."""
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
    lines = [
        f"Accuracy in percent. A run's score is {last}. "
        + ("± is the standard deviation over seeds." if several else "One seed, so no deviation."),
        f"The target is {percent(table.target)}{origin}. Rounds are counted to the first "
        "evaluation at or above it.",
    ]
    if not all(cell.has_global_model for cell in table.cells):
        lines.append(
            f"{NO_GLOBAL_MODEL} For reporting only: under local and fedbn there is no global "
            "model, and this is the clients' weighted mean. Judge these by the per-client scores."
        )
    if any(row["seeds"] and row["finished"] < len(c.runs) for c, row in table.rows.items()):
        lines.append(
            f"{INCOMPLETE} Not every seed finished. The score is that of the finished runs, or "
            "while there is none, of the unfinished ones so far. Diverged runs never count."
        )
    return lines


def headline(table: Table) -> str:
    """The answer in a sentence, where the runs can be ranked."""
    best = table.best(table.cells)
    if not best or len({fingerprint(cell.runs[0], "data") for cell in table.cells}) > 1:
        return ""
    names = " and ".join(cell.label for cell in best)
    line = f"Highest global test accuracy: {names} ({_text(table, best[0], 'accuracy')}%)."
    top = table.rows[best[0]]
    if top["seeds"] == 1:
        return f"{line} With one seed, a small lead may be chance."
    others = {c: row for c, row in table.rows.items() if table.is_ranked(c) and c not in best}
    close = [c.label for c, r in others.items() if top["accuracy"] - r["accuracy"] < _noise(top, r)]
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


def _noise(*rows: dict) -> float:
    return max(row["accuracy_std"] for row in rows if row["seeds"] > 1)


def _model_name(cell: Cell) -> str:
    return printable(effective_fields(cell.runs[0]).get("model.name", "model"))


def _text(table: Table, cell: Cell, column: str) -> str:
    row = table.rows[cell]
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
    if _HEADINGS[column][0] == "Global model" and not cell.has_global_model:
        text += NO_GLOBAL_MODEL
    return text + (INCOMPLETE if row["finished"] < len(cell.runs) else "")


def _plus_minus(mean: float, deviation: float, form: str) -> str:
    return f"{mean:{form}}" + ("" if math.isnan(deviation) else f" ± {deviation:{form}}")


def _seeds(cell: Cell) -> str:
    finished = len(cell.runs_that_are("finished"))
    if finished == len(cell.runs):
        return str(finished)
    parts = [f"{finished} finished"] if finished else []
    for name in ("unfinished", "diverged"):
        if runs := cell.runs_that_are(name):
            rounds = [run.status["round"] if name == "diverged" else run.reached for run in runs]
            span = " to ".join(map(str, sorted({min(rounds), max(rounds)})))
            parts.append(f"{len(runs)} {name} (round {span})")
    return ", ".join(parts)
