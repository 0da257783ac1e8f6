"""What the report says of each client and of calibration, from files that are written by hand."""

import json

import numpy as np
import pytest

from normfed import report
from normfed.metric import ACCURACY, AUROC, CALIBRATION_ERROR
from normfed.report import calibration, clients, figures
from tests.report.workdirs import format_2, tidy, write_run

NATURAL = {"partition.kind": "natural"}


def write(
    folder, scores, fields=NATURAL, seed=0, error=0.1, unseen=(), headline=AUROC, examples=50
):
    """`scores` has each client's headline by its id."""
    metrics = dict.fromkeys([headline, ACCURACY, CALIBRATION_ERROR])
    record = format_2() | {"format_version": 3, "metrics": [each._asdict() for each in metrics]}
    extra = {"test/auroc": 0.8, "test/calibration_error": error}
    write_run(folder, fields=fields | {"seed": seed}, extra=extra, record=record)
    count = len(scores)
    columns = {
        "client": list(scores),
        "examples": [examples] * count,
        "train_examples": [30] * count,
    }
    columns |= {"unseen": [name in unseen for name in scores], "accuracy": [0.25] * count}
    content = {"round": 1, "columns": columns | {headline.name: list(scores.values())}}
    (folder / "client_scores.json").write_text(json.dumps(content))


def row_of(runs):
    return clients.table(runs)[1].droplevel(0, axis=1).iloc[0].to_dict()


def test_a_few_clients_are_named_as_text_and_one_without_auroc_is_left_out(tmp_path):
    for seed, north in enumerate([0.5, 0.7]):
        scores = {"<b>north": north, 7: 0.9, "zurich": None, "new": 0.1}
        write(tmp_path / f"runs/{seed}", scores, seed=seed, unseen=["new"])
    runs = tidy(tmp_path / "runs")
    assert row_of(runs) == {
        **{"mean": "75.00", "spread": "15.00", "worst tenth": "60.00"},
        **{"<b>north": "60.00", "7": "90.00", "zurich": "-", "new": "10.00 (unseen)"},
    }
    assert clients.sentences(runs).endswith(
        "AUROC of 60.00% for layer (mean 75.00%, with client <b>north last). There is no AUROC for "
        "client zurich, whose test examples are of one class."
    )
    assert "zurich" in clients.as_text(runs)[1]
    report.build(tmp_path / "runs", tmp_path)
    page = (tmp_path / "report.html").read_text()
    assert "&lt;b&gt;north</th>" in page and "<b>north" not in page
    assert (tmp_path / "figures/by_client.png").exists()


def test_many_clients_are_shown_from_the_worst_which_for_an_error_is_the_highest(tmp_path):
    write(tmp_path / "run", {i: i / 100 for i in range(20)}, headline=CALIBRATION_ERROR)
    runs = tidy(tmp_path)
    assert row_of(runs) == {"mean": "9.50", "spread": "5.77", "worst tenth": "18.50"}
    assert not clients.as_text(runs)
    (drawing,) = figures._by_client(runs)
    drawn = drawing.sheet.figure.axes[0].lines[0].get_ydata()
    np.testing.assert_allclose(drawn[[0, 8, 12, 100]], [19, 18, 17, 0])


def test_clients_that_each_seed_makes_anew_are_not_averaged_by_their_numbers(tmp_path):
    write(tmp_path / "a", {0: 0.6, 1: 0.8}, {})
    write(tmp_path / "b", {0: 0.9, 1: 0.5}, {}, seed=1)
    runs = tidy(tmp_path)
    assert [row_of(runs)[name] for name in ("0", "1", "worst tenth")] == ["60.00", "80.00", "55.00"]
    assert "those of seed 0" in clients.table(runs)[0]


def test_if_no_client_has_the_headline_the_next_metric_is_shown(tmp_path):
    write(tmp_path / "run", {"a": None, "b": None})
    text = clients.sentences(tidy(tmp_path))
    assert "accuracy of 25.00%" in text and "no AUROC for clients a and b" in text


def test_calibration_is_compared_seed_by_seed(tmp_path):
    for norm, errors in {"batch": [0.11, 0.23], "layer": [0.01, 0.11]}.items():
        for seed, error in enumerate(errors):
            write(tmp_path / f"{norm}{seed}", {}, {"model.norm": norm}, seed, error)
    # The differences are 10 and 12 points, and Student's factor for two seeds is 12.706.
    assert calibration.sentence(tidy(tmp_path)).endswith(
        "is 6.00% for layer and 17.00% for batch, a difference of 11.00 points (95% interval -1.71 "
        "to 23.71)."
    )


def test_load_clients_keeps_the_ids_as_they_are_spelled(tmp_path):
    write(tmp_path / "run", {"007": 0.5, 7: None, "NA": 1})
    table = report.load_clients(tmp_path, "model.norm")
    assert table.client.tolist() == ["007", 7, "NA"] and set(table["model.norm"]) == {"layer"}
    assert table.auroc.tolist() == pytest.approx([0.5, np.nan, 1], nan_ok=True)


def test_a_score_from_a_handful_of_examples_is_called_uncertain(tmp_path):
    write(tmp_path / "run", {"north": 0.5, "south": 0.9}, examples=4)
    assert "client north has 4 and client south has 4" in clients.sentences(tidy(tmp_path))
