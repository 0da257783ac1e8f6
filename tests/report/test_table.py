import io

import pandas as pd
import pytest

from normfed import report
from normfed.errors import InputError
from normfed.report import _cells, _formats, _runs, _scores, _wording
from tests.report.workdirs import write_run

DIVERGED = {"state": "diverged", "round": 7, "client": 3}


def tabulate(folder, target=None):
    return _scores.tabulate(_cells.group(_runs.find_runs(folder)), target)


def csv(folder, target=None):
    return pd.read_csv(io.StringIO(_formats.as_csv(tabulate(folder, target))))


def test_seeds_form_one_cell_with_their_mean_and_deviation(tmp_path):
    for seed, curve in enumerate([[0.1, 0.6, 0.5], [0.1, 0.2, 0.6], [0.6, 0.6, 0.7]]):
        write_run(tmp_path / str(seed), curve, {"seed": seed})
    (row,) = csv(tmp_path, target=0.6).itertuples()
    assert (row.accuracy, row.accuracy_std) == pytest.approx((0.6, 0.1))
    assert (row.rounds_to_target, row.rounds_to_target_std, row.seeds) == (2, 1, 3)
    assert "60.00 +- 10.00" in report.format_table([tmp_path])


@pytest.mark.parametrize("length, count, score", [(4, 1, 0.04), (8, 2, 0.075), (60, 5, 0.58)])
def test_the_score_is_the_mean_of_the_last_evaluations(tmp_path, length, count, score):
    write_run(tmp_path / "a", [*(i / 100 for i in range(1, length + 1)), None])
    (row,) = csv(tmp_path).itertuples()
    assert (row.evaluations, row.accuracy) == pytest.approx((count, score))
    said = f"last {count} evaluations" if count > 1 else "its last evaluation"
    assert said in report.format_table(tmp_path)


def test_the_target_is_stated_and_seeds_that_miss_it_are_counted(tmp_path):
    write_run(tmp_path / "a", [0.1, 0.9])
    write_run(tmp_path / "b", [0.1, 0.6], {"seed": 1})
    text = report.format_table(tmp_path)  # 0.9 x 0.75 = 0.675
    assert "rounds to 67%" in text and "2 (1 of 2 seeds)" in text
    text = report.format_table(tmp_path, target=0.95)
    assert "rounds to 95%" in text and "not reached" in text
    with pytest.raises(InputError, match="target=95"):
        report.format_table(tmp_path, target=95)


def test_every_field_that_differs_is_named(tmp_path):
    for i, (rate, centralized) in enumerate([(10, False), (9, False), (9, True)]):
        fields = {"client.learning_rate": rate, "partition.centralized": centralized}
        write_run(tmp_path / str(i), fields=fields)
    assert [cell.label for cell in tabulate(tmp_path).cells] == [
        "layer, client.learning_rate=9, partition.centralized=False",
        "layer, client.learning_rate=9, partition.centralized=True",
        "layer, client.learning_rate=10, partition.centralized=False",
    ]


@pytest.mark.parametrize(
    "first, second, labels",
    [
        ({}, {}, ["layer, repeat=1", "layer, repeat=2"]),
        ({"data": "a"}, {"data": "b"}, ["layer, data.fingerprint=a", "layer, data.fingerprint=b"]),
        ({"model": "A()"}, {}, ["own model, model.name=A", "layer, model.name=mlp"]),
        (
            {"model": "A(n=1)"},
            {"model": "A(n=2)"},
            ["own model, model=A(n=1)", "own model, model=A(n=2)"],
        ),
    ],
)
def test_runs_with_one_config_are_still_told_apart(tmp_path, first, second, labels):
    write_run(tmp_path / "a", **first)
    write_run(tmp_path / "b", **second)
    assert [cell.label for cell in tabulate(tmp_path).cells] == labels


def test_only_finished_runs_count_once_there_is_one(tmp_path):
    write_run(tmp_path / "a", [0.8])
    write_run(tmp_path / "b", [0.1, 0.2], {"seed": 1}, status=None)
    write_run(tmp_path / "c", [0.3], {"seed": 2}, status=DIVERGED)
    write_run(tmp_path / "d", [0.9], {"model.norm": "none"}, status=DIVERGED)
    write_run(tmp_path / "e", [0.4], {"model.norm": "group"}, status="unfinished")
    write_run(tmp_path / "f", None, {"model.norm": "rms"}, status=None)
    none, layer, group, rms = _wording.details(tabulate(tmp_path)).rows.values()
    assert layer[0] == "80.00*" and group[0] == "40.00*"
    assert layer[-1] == "1 finished, 1 unfinished (round 2), 1 diverged (round 7)"
    assert (none[0], rms[0]) == ("diverged", "unfinished")


def test_only_real_global_models_are_ranked(tmp_path):
    extra = {"test/accuracy_batch_statistics": 0.9, "clients/accuracy_mean": 0.99}
    fedbn = {"model.norm": "batch", "statistics.policy": "fedbn"}
    write_run(tmp_path / "a", [0.3], {"model.norm": "batch"}, extra=extra)
    write_run(tmp_path / "b", [0.6])
    write_run(tmp_path / "c", [0.7], fedbn, extra=extra)
    table = tabulate(tmp_path)
    columns, rows = _wording.overview(table)
    assert columns == [
        ("batch", "running statistics"),
        ("batch", "test-batch statistics"),
        ("layer", ""),
    ]
    assert [[(entry.accuracy, entry.best) for entry in row] for row in rows.values()] == [
        [("30.00", False), ("90.00", False), ("60.00", True)],
        [("70.00†", False), ("90.00†", False), ("", False)],
    ]
    assert "layer, statistics.policy=average (60.00%)" in _wording.headline(table)
    assert list(csv(tmp_path).has_global_model) == [True, True, False]
    assert r"\textbf{60.00}" in _formats.as_latex(table)


def test_a_lead_within_the_noise_is_called_so(tmp_path):
    for norm, scores in {"layer": (0.6, 0.8), "group": (0.6, 0.7), "none": (0.1, 0.2)}.items():
        for seed, score in enumerate(scores):
            write_run(tmp_path / f"{norm}{seed}", [score], {"model.norm": norm, "seed": seed})
    assert _wording.headline(tabulate(tmp_path)).endswith("over seeds: group.")


def test_names_stay_text(tmp_path):
    write_run(tmp_path / "=1+1", fields={"data.name": "@SUM(A1);=2\x1b[2J"})
    write_run(tmp_path / "b", fields={"data.name": r"\input{x}_50%&$"})
    row = csv(tmp_path).iloc[0]
    assert (row["runs"], row["data.name"]) == ("'=1+1", r"'@SUM(A1);'=2\x1b[2J")
    assert r"\textbackslash{}input\{x\}\_50\%\&\$" in _formats.as_latex(tabulate(tmp_path))
    assert "\x1b" not in report.format_table(tmp_path)
