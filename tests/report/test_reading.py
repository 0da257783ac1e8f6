import json

import pandas as pd
import pytest

from normfed import report
from normfed.errors import InputError
from normfed.report import loading
from normfed.workdir.runs import find_runs
from tests.report.workdirs import write_diagnostics, write_run


def test_metrics_of_a_run_and_of_a_sweep(tmp_path):
    write_run(tmp_path / "a", [None, 0.5])
    write_run(tmp_path / "deep" / "b", [0.25])
    write_run(tmp_path / "empty", [])
    write_run(tmp_path / "missing", None)
    table = report.load_metrics(str(tmp_path)).fillna(-1)
    assert table.values.tolist() == [["a", 1, -1, 0], ["a", 2, 0.5, 0], ["deep/b", 1, 0.25, 0]]
    assert list(report.load_metrics(tmp_path / "deep" / "b").run) == ["b"]
    assert report.load_metrics(tmp_path / "missing").empty


def test_diagnostics_join_files_whose_columns_differ(tmp_path):
    run = write_run(tmp_path / "a")
    assert list(report.load_diagnostics(run))[:4] == ["run", "round", "layer", "client"]
    write_diagnostics(run, [{"round": 1, "layer": "conv", "client": 4, "weight_norm": 2.0}])
    write_diagnostics(run, [{"round": 2, "layer": "norm", "statistics_mean_gap": 0.5}])
    table = report.load_diagnostics(tmp_path)
    assert table.client.dtype == "Int32" and list(table.client) == [4, pd.NA]
    assert list(table.run) == ["a", "a"]
    assert list(table.statistics_mean_gap.fillna(-1)) == [-1, 0.5]


def test_each_run_is_found_once(tmp_path):
    write_run(tmp_path / "a")
    (tmp_path / "loop").symlink_to(tmp_path)
    (tmp_path / "config.json").write_text("another program's")
    assert [run.name for run in find_runs([tmp_path, str(tmp_path / "a")])] == ["a"]


def test_what_cannot_be_read_is_named_in_one_line(tmp_path):
    def fails(workdirs, message):
        with pytest.raises(InputError, match=f"^[^\n]*{message}[^\n]*$"):
            report.build(workdirs, tmp_path / "out")
        assert not (tmp_path / "out").exists()

    fails([], "no run")
    fails([tmp_path], "no run")
    run = write_run(tmp_path / "a")
    fails([run, tmp_path / "typo"], "typo")
    (run / "diagnostics").mkdir()
    (run / "diagnostics" / "00000001.parquet").write_text("torn")
    fails([run], "parquet is damaged")
    (run / "metrics.jsonl").write_text('{"round": ')
    fails([run], "metrics.jsonl is damaged")
    (run / "config.json").write_text(json.dumps({"format_version": 99, "config": {}}))
    fails([run], "Upgrade")


def test_the_cohort_means_by_hand(tmp_path):
    run = write_run(tmp_path / "a")
    columns = "layer", "client", "examples", "weight_norm", "weight_share", "gradient_cosine"
    rows = [
        ("z", 0, 10, 1.0, 0.5, 0.5),
        ("z", 1, 30, 3.0, 0.5, -0.5),  # 3/4 of the examples, so a relative share of 2/3
        ("a", 0, 10, 4.0, 0.25, 0.0),
        ("a", 1, 30, 4.0, 0.75, 0.0),
    ]
    rows = [dict(zip(columns, row, strict=True), round=1) for row in rows]
    write_diagnostics(run, [*rows, {"round": 1, "layer": "norm", "statistics_mean_gap": 0.3}])
    means = loading.cohort_means(*find_runs(run))
    by_round, by_layer = means.by_round, means.by_layer
    assert list(by_layer.index) == ["z", "a"]  # the model's order
    assert list(by_layer.weight_norm) == [2, 4]
    assert list(by_layer.gradient_cosine) == [0.5, 0]
    assert list(by_layer.weight_share) == pytest.approx([2 / 3, 1])
    assert by_round.loc[1, ["weight_norm", "norms/statistics_mean_gap"]].tolist() == [3, 0.3]


def test_a_long_run_is_thinned_but_keeps_its_fully_measured_rounds(tmp_path):
    run = write_run(tmp_path / "a", [0.5] * 1003, {"diagnostics.every": 17})
    row = {"layer": "a", "client": 0, "examples": 1, "weight_norm": 1.0}
    shifts = {i: None if i % 17 else 1.0 for i in range(1, 1004)}
    write_diagnostics(run, [row | {"round": i, "shift": each} for i, each in shifts.items()])
    by_round = loading.cohort_means(*find_runs(run)).by_round
    assert len(by_round) <= 102 and {1, 1003} <= set(by_round.index)
    assert by_round["shift"].count() >= 25
