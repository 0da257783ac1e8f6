"""`table.tex`, compiled by real TeX engines where they are installed."""

import shutil
import subprocess

import pandas as pd
import pytest

from normfed.report import formats, grouping, scores
from normfed.workdir.runs import find_runs
from tests.report.workdirs import write_run

SYMBOLS = r"[a]*--\x{y}_50%&$#~^<>|"
FONT = "WenQuanYi Micro Hei"  # has Latin, Cyrillic and Chinese; Debian's fonts-wqy-microhei


def latex(folder, *names):
    extra = {"test/accuracy_batch_statistics": 0.9}
    for i, name in enumerate(["digits", *names]):
        for seed in range(2):
            fields = {"data.name": name, "seed": seed, "statistics.policy": "fedbn"}
            write_run(folder / f"{i}-{seed}", [0.5 + seed / 10], fields, extra=extra)
    return formats.as_latex(scores.make_table(grouping.group_seeds(find_runs(folder))))


def output_of(*command, folder=None):
    if not shutil.which(command[0]):
        pytest.skip(f"{command[0]} is not installed")
    return subprocess.run(command, cwd=folder, capture_output=True, errors="replace").stdout


def typeset(engine, preamble, table, folder):
    """Returns the text in the PDF."""
    if len(output_of("kpsewhich", "booktabs.sty", "adjustbox.sty", "fontspec.sty").split()) < 3:
        pytest.skip("a LaTeX package is not installed")
    (folder / "table.tex").write_text(table, "utf-8")
    body = r"\begin{document}\input{table}\end{document}"
    (folder / "paper.tex").write_text(r"\documentclass{article}" + preamble + body)
    log = output_of(engine, "-interaction=nonstopmode", "-halt-on-error", "paper", folder=folder)
    assert "Output written" in log, log
    assert "Missing character" not in (folder / "paper.log").read_text(errors="replace")
    return output_of("pdftotext", "paper.pdf", "-", folder=folder)


def test_the_first_line_names_another_engine_only_for_letters_beyond_ascii(tmp_path):
    plain = latex(tmp_path / "plain", SYMBOLS)
    assert plain.isascii() and plain.startswith("% Needs \\usepackage{booktabs,adjustbox}\n")
    for i, letter in enumerate("ж数α"):
        first_line = latex(tmp_path / str(i), letter).splitlines()[0]
        assert first_line.startswith("% Needs XeLaTeX") and first_line.endswith(letter)


def test_a_heading_spans_its_columns_whatever_the_users_pandas_options(tmp_path):
    options = ["styler.format.escape", "latex", "styler.latex.environment", "longtable"]
    options += ["styler.sparse.columns", False, "styler.render.max_rows", 1]
    with pd.option_context(*options):
        table = latex(tmp_path / "styled", "a_b")
    assert table == latex(tmp_path / "plain", "a_b")
    assert r" & \multicolumn{3}{c}{Global model} & " in table
    assert r"layer + fedbn, data a\_b & 55.00 $\pm$ 7.07$^\dagger$ & 90.00" in table


def test_a_plain_table_compiles_with_pdflatex(tmp_path):
    table = latex(tmp_path / "runs", SYMBOLS)
    text = typeset("pdflatex", r"\usepackage{booktabs,adjustbox}", table, tmp_path)
    assert "55.00 ± 7.07†" in text and r"[a]*--\x{y}" in text and "<>|" in text


def test_a_table_with_other_scripts_compiles_as_its_first_line_says(tmp_path):
    if not output_of("fc-list", FONT):
        pytest.skip(f"the font {FONT} is not installed")
    preamble = rf"\usepackage{{booktabs,adjustbox,fontspec}}\setmainfont{{{FONT}}}"
    text = typeset("xelatex", preamble, latex(tmp_path / "runs", "данные", "数据"), tmp_path)
    assert "data данные" in text and "data 数据" in text
