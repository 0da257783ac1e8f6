"""`table.tex`, compiled by real TeX engines where they are installed."""

import shutil
import subprocess

import pandas as pd
import pytest

from normfed.report.latex import as_latex
from tests.report.workdirs import tidy, write_run

SYMBOLS = r"[a]*--\x{y}_50%&$#~^<>|"
FONT = "WenQuanYi Micro Hei"  # has Latin, Cyrillic and Chinese; Debian's fonts-wqy-microhei


def latex(folder, *names):
    extra = {"test/accuracy_batch_statistics": 0.9}
    for i, name in enumerate(["digits", *names]):
        for seed in range(2):
            fields = {"data.directory": name, "seed": seed, "statistics.policy": "fedbn"}
            write_run(folder / f"{i}-{seed}", [0.5 + seed / 10], fields, extra=extra)
    return as_latex(tidy(folder))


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
    assert r" & \multicolumn{2}{c}{Global model} & " in table
    assert r"layer + fedbn, data directory a\_b & 55.00 $\pm$ 7.07$^\dagger$ & 90.00" in table


def test_a_plain_table_compiles_with_pdflatex(tmp_path):
    table = latex(tmp_path / "runs", SYMBOLS)
    text = typeset("pdflatex", r"\usepackage{booktabs,adjustbox}", table, tmp_path)
    assert "55.00 ± 7.07†" in text and r"[a]*--\x{y}" in text and "<>|" in text


def test_a_table_with_other_scripts_compiles_as_its_first_line_says(tmp_path):
    if not output_of("fc-list", FONT):
        pytest.skip(f"the font {FONT} is not installed")
    preamble = rf"\usepackage{{booktabs,adjustbox,fontspec}}\setmainfont{{{FONT}}}"
    text = typeset("xelatex", preamble, latex(tmp_path / "runs", "данные", "数据"), tmp_path)
    assert "directory данные" in text and "directory 数据" in text


def test_the_headings_are_words_also_with_one_setting_and_several_sections(tmp_path):
    for name in "a", "b":
        for norm, score in ("batch", 0.2), ("layer", 0.5):
            fields = {"model.norm": norm, "data.name": name}
            record = {"trivial": {"accuracy": 0.1}}
            write_run(tmp_path / "runs" / name / norm, [score], fields, record=record)
    table = as_latex(tidy(tmp_path / "runs"))
    assert r"method & test accuracy & lead over batch & rounds to 45\% \\" in table
    assert r"trivial score & 10.00 &" in table and "('" not in table
    text = typeset("pdflatex", r"\usepackage{booktabs,adjustbox}", table, tmp_path)
    assert "b, mlp: Test accuracy of the global model" in text
