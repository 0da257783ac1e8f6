import pytest

from normfed import report
from normfed.errors import InputError
from normfed.metric import scored_rounds
from normfed.report import tables
from normfed.report.latex import as_latex
from tests.report.workdirs import csv, format_2, overview, tidy, write_run

DIVERGED = {"state": "diverged", "round": 7, "client": 3}


def test_seeds_form_one_row_with_their_mean_and_deviation(tmp_path):
    for seed, curve in enumerate([[0.1, 0.6, 0.5], [0.1, 0.2, 0.6], [0.6, 0.6, 0.7]]):
        write_run(tmp_path / str(seed), curve, {"seed": seed})
    (row,) = csv(tmp_path, target=0.6).itertuples()
    assert (row.accuracy, row.accuracy_std) == pytest.approx((0.6, 0.1))
    assert (row.rounds_to_target, row.rounds_to_target_std, row.seeds) == (2, 1, 3)
    assert "60.00 +- 10.00" in report.format_table([tmp_path])


@pytest.mark.parametrize(
    "length, count, score, said",
    [
        (4, 1, 0.04, "its last evaluation"),
        (20, 2, 0.18, "over rounds 16 and 20."),
        (60, 4, 0.54, "over rounds 48, 52, ..., 60."),
    ],
)
def test_the_score_is_the_mean_over_the_last_fifth(tmp_path, length, count, score, said):
    write_run(tmp_path / "a", [*(i / 100 for i in range(1, length + 1)), None])
    (row,) = csv(tmp_path).itertuples()
    assert (row.evaluations, row.accuracy) == pytest.approx((count, score))
    assert said in report.format_table(tmp_path).replace("\n", " ")


@pytest.mark.parametrize(
    "rounds, first, step",
    [(1, 1, 1), (19, 19, 1), (200, 164, 4), (500, 410, 10), (5000, 4100, 100)],
)
def test_the_scored_rounds(rounds, first, step):
    assert list(scored_rounds(rounds)) == list(range(first, rounds + 1, step))


@pytest.mark.parametrize("every, score", [(1, 0.54), (2, 0.54), (4, 0.54), (10, 0.55), (60, 0.6)])
def test_only_a_missing_evaluation_moves_the_score(tmp_path, every, score):
    """With every tenth round, 50, 50, 60 and 60 stand in for 48, 52, 56 and 60."""
    write_run(tmp_path / "a", [None if i % every else i / 100 for i in range(1, 61)])
    assert csv(tmp_path).accuracy.item() == pytest.approx(score)
    assert ("nearest" in report.format_table(tmp_path)) == (every > 4)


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
    assert list(tidy(tmp_path).label.unique()) == [
        "layer, learning rate 9, not centralized",
        "layer, learning rate 9, centralized",
        "layer, learning rate 10, not centralized",
    ]


@pytest.mark.parametrize(
    "first, second, labels",
    [
        ({}, {}, ["layer, repeat 1", "layer, repeat 2"]),
        (
            {"data": "a"},
            {"data": "b"},
            ["digits, mlp, fingerprint a: layer", "digits, mlp, fingerprint b: layer"],
        ),
        ({"model": "A()"}, {}, ["digits, A: own model", "digits, mlp: layer"]),
        (
            {"model": f"A({'n' * 300}=1)"},
            {"model": f"A({'n' * 300}=2)"},
            ["own model, model A 1", "own model, model A 2"],
        ),
        (
            {"model": "A(n=1)"},
            {"model": "A(n=2)"},
            ["own model, model A(n=1)", "own model, model A(n=2)"],
        ),
    ],
)
def test_runs_with_one_config_are_still_told_apart(tmp_path, first, second, labels):
    write_run(tmp_path / "a", **first)
    write_run(tmp_path / "b", **second)
    runs = tidy(tmp_path)
    assert list((runs.section + ": " + runs.label).str.removeprefix(": ")) == labels


@pytest.mark.parametrize(
    "name, default, other, defaults",
    [
        ("client.weight_decay", 0.0, 0.1, {}),
        ("statistics.slow_momentum", 0.9, 0.5, {"statistics.slow_momentum": 0.9}),
    ],
)
def test_a_seed_from_before_a_field_existed_joins_those_with_its_default(
    tmp_path, name, default, other, defaults
):
    write_run(tmp_path / "old", [0.2])
    write_run(tmp_path / "new", [0.4], {"seed": 1, name: default}, record=format_2(defaults))
    (row,) = csv(tmp_path).itertuples()
    assert (row.seeds, row.accuracy) == (2, pytest.approx(0.3))
    write_run(tmp_path / "other", [0.9], {"seed": 2, name: other}, record=format_2(defaults))
    assert csv(tmp_path).set_index(name)["runs"].to_dict() == {default: "old; new", other: "other"}


def code(**changes):
    same = {"software": "s", "model": "m", "methods": "p", "shapes": "x", "outputs": [1.0, 2.0]}
    return same | changes


@pytest.mark.parametrize("seed", [0, 1])
@pytest.mark.parametrize(
    "edit", [{"model": "edited"}, {"methods": "edited"}, {"software": "new", "outputs": [2.0, 1.0]}]
)
def test_runs_with_different_code_are_neither_seeds_nor_repeats(tmp_path, edit, seed):
    write_run(tmp_path / "a", record=format_2(), code=code())
    write_run(tmp_path / "b", fields={"seed": seed}, record=format_2(), code=code(**edit))
    labels = list(tidy(tmp_path).label.unique())
    assert labels == ["layer, code 1", "layer, code 2"]


def test_the_same_code_under_newer_software_is_another_seed(tmp_path):
    write_run(tmp_path / "a", model="A()")  # format 1 recorded no code
    for seed, each in enumerate([code(), code(software="new", model="traced anew")], 1):
        fields = {"seed": seed}
        write_run(tmp_path / str(seed), fields=fields, record=format_2(), model="A()", code=each)
    assert list(csv(tmp_path).seeds) == [3]


def test_a_run_without_recorded_code_does_not_join_two_that_differ(tmp_path):
    write_run(tmp_path / "a", model="A()")
    for seed, name in enumerate("bcd", 1):
        each = code(model="edited" if name == "c" else "m")
        write_run(tmp_path / name, fields={"seed": seed}, record=format_2(), model="A()", code=each)
    assert list(csv(tmp_path).runs) == ["a", "b; d", "c"]


@pytest.mark.parametrize("depends, runs", [(True, ["a", "b"]), (False, ["a; b"])])
def test_the_planned_rounds_part_runs_only_if_training_depends_on_them(tmp_path, depends, runs):
    for seed, name in enumerate("ab"):
        record = format_2(planned_rounds=2 + seed, depends_on_planned_rounds=depends)
        write_run(tmp_path / name, fields={"seed": seed}, record=record)
    assert list(csv(tmp_path).runs) == runs


def test_traits_decide_the_marks_and_columns_whatever_the_methods_are_called(tmp_path):
    mine = format_2(has_global_model=False, tests_with_batch_statistics=True)
    write_run(tmp_path / "a", [0.9], {"model.norm": "mine"}, record=mine)
    write_run(tmp_path / "b", [0.4], {"model.norm": "yours"}, record=format_2())
    write_run(tmp_path / "c", [0.2], {"model.norm": "batch_fixed"})  # format 1 has no traits
    runs = tidy(tmp_path)
    found = tables.details(runs).iloc[:, 0].to_dict()
    assert found == {"batch_fixed": "20.00‡", "mine": "90.00†‡", "yours": "40.00"}
    assert overview(runs).iloc[:, 0].to_dict() == {"batch_fixed": "20.00‡", "yours": "40.00"}


def test_the_terminal_table_keeps_its_digits_and_aligns_wide_letters(tmp_path):
    write_run(tmp_path / "a", [0.5], {"model.norm": "1e3"})
    write_run(tmp_path / "b", [0.1], {"model.norm": "数据数据"})  # each letter takes two columns
    assert report.format_table(tmp_path, target=0.5).splitlines()[:3] == [
        "method    test accuracy    lead over 1e3    rounds to 50%",
        "1e3       50.00            baseline         1",
        "数据数据  10.00            -40.00           not reached",
    ]


def test_only_finished_runs_count_once_there_is_one(tmp_path):
    write_run(tmp_path / "a", [0.8])
    write_run(tmp_path / "b", [0.1, 0.2], {"seed": 1}, status=None)
    write_run(tmp_path / "c", [0.3], {"seed": 2}, status=DIVERGED)
    write_run(tmp_path / "d", [0.9], {"model.norm": "none"}, status=DIVERGED)
    write_run(tmp_path / "e", [0.4], {"model.norm": "group"}, status="unfinished")
    write_run(tmp_path / "f", None, {"model.norm": "rms"}, status=None)
    none, layer, group, rms = tables.details(tidy(tmp_path)).to_numpy()
    assert layer[0] == "80.00*" and group[0] == "40.00*"
    assert layer[-1] == "1 finished, 1 unfinished (round 2), 1 diverged (round 7)"
    assert (none[0], rms[0]) == ("diverged", "unfinished")


def test_names_stay_text(tmp_path):
    write_run(tmp_path / "=1+1", fields={"data.name": "@SUM(A1);=2\x1b[2J"})
    write_run(tmp_path / "b", fields={"data.name": r"\input{x}_50%&$"})
    row = csv(tmp_path).iloc[0]
    assert (row["runs"], row["data.name"]) == ("'=1+1", r"'@SUM(A1);'=2\x1b[2J")
    assert r"\textbackslash{}input\{x\}\_50\%\&\$" in as_latex(tidy(tmp_path))
    assert "\x1b" not in report.format_table(tmp_path)
