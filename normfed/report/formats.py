"""Formats the table as terminal text, CSV and LaTeX."""

import textwrap
from typing import Any

import pandas as pd
from tabulate import tabulate

from normfed.report import wording
from normfed.report.grouping import printable
from normfed.report.scores import Table

# pandas and tabulate escape too few characters: under LaTeX's default font encoding, < > and | come
# out as other signs. The braces keep a row's closing \\ from taking [ or * as its argument, and
# keep -- from becoming a dash.
_LATEX_ESCAPES = str.maketrans(
    {c: f"\\{c}" for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*-`"}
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
_NEEDS = r"% Needs \usepackage{booktabs,adjustbox}"
_NEEDS_FOR_UNICODE = (
    r"% Needs XeLaTeX, \usepackage{booktabs,adjustbox,fontspec}, "
    r"and a \setmainfont that has these characters: "
)


def as_text(table: Table) -> str:
    """Returns all scores and the notes. Only the user's own names can be other than ASCII."""
    columns, rows = wording.details(table)
    header, previous = ["\nnorm"], ""
    for section, name in columns:
        header.append(f"{section if section != previous else ''}\n{name.removeprefix('with ')}")
        previous = section
    body = [[group.label, *map(_ascii, row)] for group, row in rows.items()]
    notes = [textwrap.fill(_ascii(note), 100) for note in wording.notes(table)]
    return "\n".join([tabulate(body, header, "plain", disable_numparse=True), "", *notes])


def as_csv(table: Table) -> str:
    """Returns one row for each group of seeds, with what the page shows in percent as fractions."""
    names = dict.fromkeys(name for group in table.groups for name in group.fields)
    rows = [
        {
            "norm": group.norm,
            **{name: group.fields.get(name) for name in names},
            **row,
            "has_global_model": group.traits.has_global_model,
            "runs": "; ".join(run.name for run in group.runs),
        }
        for group, row in table.rows.items()
    ]
    frame = pd.DataFrame(rows, dtype=object).rename(columns=_no_formula).map(_no_formula)
    return frame.to_csv(index=False, lineterminator="\n")


def as_latex(table: Table) -> str:
    """Returns the overview and the details as two tables for `\\input`.

    The first line is a comment that says what they need. pdfLaTeX stops at most characters beyond
    ASCII unless the document loads a package for their script, so these need another engine.
    """
    overview, details = wording.overview(table), wording.details(table)
    rows = []
    for setting, entries in overview.rows.items():
        scores = [_bold(e.score) if e.best else _latex(e.score) for e in entries]
        rows.append([_latex(setting), *scores])
        if any(entry.rounds for entry in entries):
            label = _latex(f"rounds to {wording.target(table)}")
            rows.append([rf"\quad {label}", *(_latex(entry.rounds) for entry in entries)])
    metric = table.headline.label
    caption = " ".join([f"Test {metric} of the global model.", *wording.notes(table)])
    tables = _latex_table(overview.columns, rows, caption)

    rows = [[_latex(text) for text in (group.label, *row)] for group, row in details.rows.items()]
    caption = f"All scores. Global and per-client {metric} are taken on different test data."
    tables += "\n" + _latex_table(details.columns, rows, caption)

    beyond_ascii = "".join(sorted({c for c in tables if not c.isascii()}))
    return f"{_NEEDS_FOR_UNICODE + beyond_ascii if beyond_ascii else _NEEDS}\n{tables}"


def _latex_table(columns: list[tuple[str, str]], rows: list[list[str]], caption: str) -> str:
    """Each column has two headings. Each row is escaped already, and starts with its label."""
    headings = [[_latex(text) for text in ("", *line)] for line in zip(*columns, strict=True)]
    frame = pd.DataFrame(rows, columns=pd.MultiIndex.from_arrays(list(filter(any, headings))))
    # pandas joins equal neighbours among the upper headings, which tabulate cannot do. The options
    # keep the user's own pandas settings out of the file.
    options = "styler.format.escape", None, "styler.latex.environment", None
    with pd.option_context(*options):
        tabular = frame.style.hide(axis="index").to_latex(
            column_format="l" + "c" * len(columns),
            hrules=True,
            sparse_columns=True,
            multicol_align="c",
        )
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex(caption)}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
        tabular.strip(),
        r"\end{adjustbox}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _latex(text: str) -> str:
    return text.translate(_LATEX_ESCAPES)


def _bold(text: str) -> str:
    return rf"\textbf{{{_latex(text)}}}"


def _ascii(text: str) -> str:
    return text.replace("±", "+-").replace(wording.NO_GLOBAL_MODEL, "^")


def _no_formula(value: Any) -> Any:
    """Puts a quote before text that starts with one of =+-@, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    # Where the decimal mark is a comma, a spreadsheet starts a new field at each semicolon.
    parts = printable(value).split(";")
    return ";".join(f"'{p}" if p.lstrip().startswith(tuple("=+-@")) else p for p in parts)
