"""The report follows the metrics that a run has recorded, with no task's code at hand."""

import json

import pytest

from normfed import report
from normfed.errors import InputError
from normfed.report import figures, findings, tables
from normfed.report.latex import as_latex
from tests.report.workdirs import csv, format_2, tidy, write_run

METRICS = [
    {"name": "miss", "label": "<b>miss</b>", "higher_is_better": False, "unit": "m"},
    {"name": "hits", "label": "hits"},
    {"name": "hits_of", "label": "hits by class", "by_class": True},
]


def write(folder, norm, misses, seed=0):
    record = format_2() | {"format_version": 3, "metrics": METRICS}
    run = write_run(
        folder / f"{norm}{seed}", None, {"model.norm": norm, "seed": seed}, record=record
    )
    others = {"test/hits": 0.25, "test/hits_of/a/b": 0.5, "test/hits_of/c": None}
    rows = [
        {"round": i, "test/miss": miss, "clients/miss_worst_tenth": 2 * miss, **others}
        for i, miss in enumerate(misses, 1)
    ]
    (run / "metrics.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))


@pytest.fixture
def errors(tmp_path):
    for seed, offset in enumerate([-10, 10]):
        write(tmp_path, "layer", [900, 210, 205, 200 + offset], seed)
        write(tmp_path, "group", [900, 800, 700, 210 + offset], seed)
        write(tmp_path, "none", [900, 800, 700, 600 + offset], seed)
    return tmp_path


def test_the_lowest_error_wins(errors):
    table = tidy(errors)
    # In each seed layer's error is 10 below group's, though the seeds lie 20 apart.
    assert findings.headlines(table) == [
        "layer wins, with a test <b>miss</b> of 200.0. It leads group by 10.00 (95% interval 10.00 "
        "to 10.00), and none by more."
    ]
    assert r"\textbf{200.0 $\pm$ 14.1}" in as_latex(table)
    first, second, _ = tables.notes(table)
    assert first.startswith("<b>miss</b> is in m. Hits is in percent. For <b>miss</b>, lower is")
    assert second.startswith("The target is 220 (a tenth above") and "at or below" in second


def test_the_csv_has_the_tasks_columns_and_counts_rounds_down_to_the_target(errors):
    rows = csv(errors).set_index("norm")
    assert rows.loc["layer", ["miss", "hits", "client_worst_tenth"]].tolist() == [200, 0.25, 400]
    assert rows.rounds_to_target.dropna().to_dict() == {"layer": 2, "group": 4}
    assert not [name for name in rows if "accuracy" in name or "hits_of" in name]
    assert set(csv(errors, 800).rounds_to_target) == {2}
    with pytest.raises(InputError, match="target=inf"):
        tidy(errors, float("inf"))


def test_errors_are_drawn_in_their_units_and_fractions_in_percent(tmp_path):
    write(tmp_path, "layer", [900, 200])
    drawings = figures.draw(tidy(tmp_path))
    (axes,) = next(drawings).sheet.figure.axes
    assert axes.get_ylabel() == "test <b>miss</b> (m)"
    assert axes.lines[0].get_ydata().tolist() == [900, 200]
    assert axes.get_ylim()[1] > 900
    _, by_class = next(drawings).sheet.figure.axes
    assert [label.get_text() for label in by_class.get_xticklabels()] == ["a/b"]
    assert by_class.lines[0].get_ydata().tolist() == [50]


def test_runs_with_different_headlines_are_not_ranked_together(tmp_path):
    write(tmp_path, "layer", [3])
    write_run(tmp_path / "old")
    table = csv(tmp_path).fillna(-1)
    assert table[["section", "miss", "accuracy", "lead"]].values.tolist() == [
        ["digits, mlp, miss", 3, -1, -1],
        ["digits, mlp, accuracy", -1, 0.5, -1],
    ]
    with pytest.raises(InputError, match="One target cannot serve"):
        report.format_table(tmp_path, target=0.5)


@pytest.mark.slow
def test_the_page_speaks_of_the_task_and_keeps_its_labels_as_text(errors):
    report.build(errors, errors)
    page = (errors / "report.html").read_text("utf-8")
    assert "Test &lt;b&gt;miss&lt;/b&gt; of the global model" in page and "rounds to 220" in page
    assert "<b>" not in page and "test accuracy" not in page.lower()
    assert {path.stem for path in (errors / "figures").iterdir()} == {
        "score",
        "other_scores",
        "clients",
    }
