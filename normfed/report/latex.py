"""The tables as LaTeX."""

import re

import pandas as pd

from normfed.report import scores
from normfed.report.tables import Bold, comparisons, details, notes, spans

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
        "§": r"$^\S$",
        "‡": r"$^\ddagger$",
    }
)
_NEEDS = r"% Needs \usepackage{booktabs,adjustbox}"
_NEEDS_FOR_UNICODE = (
    r"% Needs XeLaTeX, \usepackage{booktabs,adjustbox,fontspec}, "
    r"and a \setmainfont that has these characters: "
)


def as_latex(runs: pd.DataFrame) -> str:
    """The tables of every section, for `\\input`.

    The first line is a comment that says what they need. pdfLaTeX stops at most characters beyond
    ASCII unless the document loads a package for their script, so these need another engine.
    """
    tables = []
    for own in scores.sections(runs):
        prefix = f"{section}: " if (section := own.section.iloc[0]) else ""
        remarks, metric = notes(own), scores.headline(own).label
        for title, table in comparisons(own).items():
            tables.append(_latex_table(table, " ".join([f"{prefix}{title}.", *remarks])))
            remarks = []
        caption = f"All scores. Global and per-client {metric} are taken on different test data."
        tables.append(_latex_table(details(own), prefix + caption))
    text = "\n".join(tables)
    beyond_ascii = "".join(sorted({c for c in text if not c.isascii()}))
    return f"{_NEEDS_FOR_UNICODE + beyond_ascii if beyond_ascii else _NEEDS}\n{text}"


def _latex_table(table: pd.DataFrame, caption: str) -> str:
    upper = [rf"\multicolumn{{{n}}}{{c}}{{{_latex(text)}}}" for text, n in spans(table)]
    head = [["", *upper]] if any(text for text, _ in table.columns) else []
    head.append(["method", *(_latex(name) for _, name in table.columns)])
    body = [map(_latex, row) for row in table.itertuples(name=None)]
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_latex(caption)}}}",
        r"\begin{adjustbox}{max width=\linewidth}",
        rf"\begin{{tabular}}{{l{'c' * len(table.columns)}}}",
        r"\toprule",
        *(" & ".join(row) + r" \\" for row in head),
        r"\midrule",
        *(" & ".join(row) + r" \\" for row in body),
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{adjustbox}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"


def _latex(text: str) -> str:
    # A hyphen before a number is its sign.
    safe = re.sub(r"(?:^|(?<= )|(?<=\{\[\}))\{-\}(?=\d)", "$-$", text.translate(_LATEX_ESCAPES))
    return rf"\textbf{{{safe}}}" if isinstance(text, Bold) else safe
