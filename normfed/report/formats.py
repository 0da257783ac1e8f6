"""Formats the table as terminal text, CSV and LaTeX."""

import re
import textwrap
from collections.abc import Sequence
from typing import Any

import pandas as pd
from tabulate import tabulate

from normfed.report import verdicts, wording
from normfed.report.findings.finding import Finding
from normfed.report.leads import Lead
from normfed.report.names import printable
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
        "‡": r"$^\ddagger$",
    }
)
_NEEDS = r"% Needs \usepackage{booktabs,adjustbox}"
_NEEDS_FOR_UNICODE = (
    r"% Needs XeLaTeX, \usepackage{booktabs,adjustbox,fontspec}, "
    r"and a \setmainfont that has these characters: "
)


def as_text(table: Table) -> str:
    """Returns both tables and the notes. Only the user's own names can be other than ASCII."""
    overview, details = wording.overview(table), wording.details(table)
    # A terminal is too narrow for several settings side by side, so each gets a table.
    parts = []
    for setting in table.settings if len(table.groups) > 1 else ():
        places = [i for i, column in enumerate(overview.columns) if column[0] == setting]
        rows = [
            [g.method, *(overview.rows[g.method][i].text for i in places)]
            for g in table.in_setting(setting)
        ]
        parts.append(
            _text_table([setting or "method", *(overview.columns[i][1] for i in places)], rows)
        )

    header, previous = ["\nmethod"], ""
    for section, name in details.columns:
        header.append(f"{section if section != previous else ''}\n{name.removeprefix('with ')}")
        previous = section
    parts.append(_text_table(header, [[g.label, *row] for g, row in details.rows.items()]))
    notes = [textwrap.fill(_ascii(note), 100) for note in wording.notes(table)]
    return "\n\n".join([*parts, "\n".join(notes)])


def as_summary(table: Table, findings: Sequence[Finding]) -> str:
    """Returns the tables, and after them, where a terminal leaves them in view, the sentences."""
    paragraphs = [as_text(table), *(textwrap.fill(line, 100) for line in verdicts.headlines(table))]
    for finding in findings:
        command = f"\n    {finding.command}" if finding.command else ""
        paragraphs.append(textwrap.fill(finding.text, 100) + command)
    return "\n\n".join(paragraphs)


def as_csv(table: Table) -> str:
    """Returns one row for each group of seeds, with what the page shows in percent as fractions."""
    names = dict.fromkeys(name for group in table.groups for name in group.fields)
    has_variants = any(group.variant for group in table.groups)
    rows = [
        {
            "norm": group.norm,
            **({"variant": group.variant} if has_variants else {}),
            **{name: group.fields.get(name) for name in names},
            **row,
            "has_global_model": group.traits.has_global_model,
            "runs": "; ".join(run.name for run in group.runs),
            "method": group.method,
            "baseline": table.baseline,
            **_lead_columns("lead", table.lead(group)),
            **_lead_columns("lead_averaged", table.lead(group, "_averaged")),
        }
        for group, row in table.rows.items()
    ]
    return safe_csv(pd.DataFrame(rows, dtype=object))


def safe_csv(frame: pd.DataFrame) -> str:
    """Returns CSV in which a spreadsheet takes no text for a formula."""
    return (
        frame.rename(columns=_no_formula).map(_no_formula).to_csv(index=False, lineterminator="\n")
    )


def as_latex(table: Table) -> str:
    """Returns the overview and the details as two tables for `\\input`.

    The first line is a comment that says what they need. pdfLaTeX stops at most characters beyond
    ASCII unless the document loads a package for their script, so these need another engine.
    """
    overview, details = wording.overview(table), wording.details(table)
    rows = [
        [_latex(method), *(_bold(e.text) if e.bold else _latex(e.text) for e in entries)]
        for method, entries in overview.rows.items()
    ]
    metric = table.headline.label
    caption = " ".join([f"Test {metric} of the global model.", *wording.notes(table)])
    tables = _latex_table(overview.columns, rows, caption)

    rows = [[_latex(text) for text in (group.label, *row)] for group, row in details.rows.items()]
    caption = f"All scores. Global and per-client {metric} are taken on different test data."
    tables += "\n" + _latex_table(details.columns, rows, caption)

    beyond_ascii = "".join(sorted({c for c in tables if not c.isascii()}))
    return f"{_NEEDS_FOR_UNICODE + beyond_ascii if beyond_ascii else _NEEDS}\n{tables}"


def _text_table(header: list[str], rows: list[list[str]]) -> str:
    body = [[label, *map(_ascii, texts)] for label, *texts in rows]
    return tabulate(body, header, "plain", disable_numparse=True)


def _lead_columns(name: str, lead: Lead) -> dict[str, float]:
    return {name: lead.mean, f"{name}_low": lead.low, f"{name}_high": lead.high}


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
    # A hyphen before a number is its sign.
    return re.sub(r"(?:^|(?<= )|(?<=\{\[\}))\{-\}(?=\d)", "$-$", text.translate(_LATEX_ESCAPES))


def _bold(text: str) -> str:
    return rf"\textbf{{{_latex(text)}}}"


def _ascii(text: str) -> str:
    return (
        text.replace("±", "+-")
        .replace(wording.NO_GLOBAL_MODEL, "^")
        .replace(wording.TEST_BATCH, "~")
    )


def _no_formula(value: Any) -> Any:
    """Puts a quote before text that starts with one of =+-@, which a spreadsheet would run."""
    if not isinstance(value, str):
        return value
    # Where the decimal mark is a comma, a spreadsheet starts a new field at each semicolon.
    parts = printable(value).split(";")
    return ";".join(f"'{p}" if p.lstrip().startswith(tuple("=+-@")) else p for p in parts)
