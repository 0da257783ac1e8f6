"""The table as terminal text, CSV and LaTeX."""

import itertools
import textwrap
from collections.abc import Iterable
from typing import Any

import pandas as pd

from normfed.report import _wording
from normfed.report._cells import printable
from normfed.report._scores import Table

_LATEX = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*-"}  # `\\` would take [ and * as arguments; -- is a ligature
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "±": r"$\pm$",
        "†": r"$^\dagger$",
    }
)


def as_text(table: Table) -> str:
    """ASCII apart from the user's own names, for any terminal and log file."""
    columns, rows = _wording.details(table)
    groups = [g if i == 0 or g != columns[i - 1][0] else "" for i, (g, _) in enumerate(columns)]
    lines = [["", *groups], ["norm", *(name.removeprefix("with ") for _, name in columns)]]
    lines += [[cell.label, *map(_ascii, row)] for cell, row in rows.items()]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    body = ["  ".join(map(str.ljust, line, widths)).rstrip() for line in lines]
    notes = [textwrap.fill(_ascii(note), 100) for note in _wording.notes(table)]
    return "\n".join([*body, "", *notes])


def as_csv(table: Table) -> str:
    """One row a cell, with accuracies as fractions."""
    names = dict.fromkeys(name for cell in table.cells for name in cell.fields)
    rows = [
        {
            "norm": cell.norm,
            **{name: cell.fields.get(name) for name in names},
            **row,
            "has_global_model": cell.has_global_model,
            "runs": "; ".join(run.name for run in cell.runs),
        }
        for cell, row in table.rows.items()
    ]
    frame = pd.DataFrame(rows, dtype=object).rename(columns=_inert).map(_inert)
    return frame.to_csv(index=False, lineterminator="\n")


def as_latex(table: Table) -> str:
    """The overview and the details, as two tables for `\\input`."""
    overview, details = _wording.overview(table), _wording.details(table)
    body = []
    for setting, entries in overview.rows.items():
        accuracies = [_bold(e.accuracy) if e.best else _latex(e.accuracy) for e in entries]
        body.append(_row([_latex(setting), *accuracies]))
        if any(entry.rounds for entry in entries):
            label = _latex(f"rounds to {_wording.percent(table.target)}")
            body.append(_row([rf"\quad {label}", *(_latex(entry.rounds) for entry in entries)]))
    caption = " ".join(["Test accuracy of the global model.", *_wording.notes(table)])
    first = _tabular(overview.columns, body, caption)

    body = [_row(map(_latex, [cell.label, *row])) for cell, row in details.rows.items()]
    caption = "All scores. Global and per-client accuracy are taken on different test data."
    second = _tabular(details.columns, body, caption)
    return f"% Needs \\usepackage{{booktabs,adjustbox}}\n{first}\n{second}"


def _tabular(columns: list[tuple[str, str]], body: list[str], caption: str) -> str:
    groups = [
        rf"\multicolumn{{{len(list(members))}}}{{c}}{{{_latex(name)}}}"
        for name, members in itertools.groupby(group for group, _ in columns)
    ]
    names = [_latex(name) for _, name in columns]
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex(caption)}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
        rf"\begin{{tabular}}{{l{'c' * len(columns)}}}",
        r"\toprule",
        *(_row(["", *heading]) for heading in (groups, names) if any(heading)),
        r"\midrule",
        *body,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{adjustbox}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _row(entries: Iterable[str]) -> str:
    return " & ".join(entries) + r" \\"


def _latex(text: str) -> str:
    return text.translate(_LATEX)


def _bold(text: str) -> str:
    return rf"\textbf{{{_latex(text)}}}"


def _ascii(text: str) -> str:
    return text.replace("±", "+-").replace(_wording.NO_GLOBAL_MODEL, "^")


def _inert(value: Any) -> Any:
    """A spreadsheet runs text that starts with one of =+-@ as a formula."""
    if not isinstance(value, str):
        return value
    # Where the decimal mark is a comma, spreadsheets split at semicolons.
    parts = printable(value).split(";")
    return ";".join(f"'{p}" if p.lstrip().startswith(tuple("=+-@")) else p for p in parts)
