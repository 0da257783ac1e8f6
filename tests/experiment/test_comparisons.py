import json
import logging

import pandas as pd
import pytest

from normfed import experiment, report
from normfed.errors import InputError
from normfed.experiment import rounds
from normfed.workdir.runs import find_runs
from tests.experiment import tiny
from tests.report.workdirs import csv, tidy

RATE = "client.learning_rate"
VARIANTS = {"plain": {}, "half step": {"server.learning_rate": 0.5}}
SEEDS = {"seed": [0, 1]}


def compare(folder, variants=VARIANTS, changes=None, **options):
    config = tiny.config({"data.validation_fraction": 0.2, "rounds": 2} | (changes or {}))
    with tiny.shared_programs():
        return experiment.compare(config, folder, variants, report=False, **options)


@pytest.fixture
def rigged(monkeypatch):
    """Validation is best at a step of 0.1, and the test score is best where that is worst."""

    def evaluate(setup, *_):
        step = setup.settings.client.learning_rate * setup.settings.server.learning_rate
        return {"validation/accuracy": 0.9 - abs(step - 0.1), "test/accuracy": abs(step - 0.1)}

    monkeypatch.setattr(rounds, "evaluate", evaluate)


@pytest.mark.slow
def test_only_the_winner_on_validation_gets_more_seeds_and_a_row(rigged, tmp_path, caplog):
    folders = compare(tmp_path, tune={RATE: [1e30, 0.05, 0.1, 0.2]}, sweep=SEEDS)
    assert [folder.name for folder in folders] == [
        f"variant={name},{RATE}={rate},seed={seed}"
        for name, rate in [("plain", 0.1), ("half%20step", 0.2)]
        for seed in (0, 1)
    ]
    assert len(find_runs(tmp_path)) == 10 and "edge" not in caplog.text
    table = csv(tmp_path)
    assert table[["variant", RATE, "seeds"]].values.tolist() == [
        ["plain", 0.1, 2],
        ["half step", 0.2, 2],
    ]
    assert set(table.baseline) == {"plain"} and table.lead[1] == 0
    metrics = report.load_metrics(tmp_path)
    assert set(metrics.query("chosen and variant == 'plain'")[RATE]) == {0.1}
    assert set(metrics.query("not chosen and variant == 'plain'")[RATE]) == {0.05, 0.2}


@pytest.mark.slow
def test_a_wider_range_keeps_the_finished_runs_and_replaces_the_winner(rigged, tmp_path, caplog):
    compare(tmp_path, {"a": {}}, tune={RATE: [0.01, 0.03]}, sweep=SEEDS)
    warning = f"{RATE}=0.03 is at the edge of its range: it is the highest"
    assert warning in caplog.text and warning in " ".join(report.format_table(tmp_path).split())
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("model.msgpack")}
    compare(tmp_path, {"a": {}}, tune={RATE: [0.01, 0.1, 0.3]}, sweep=SEEDS)
    assert before == {path: path.stat().st_mtime_ns for path in before}
    assert csv(tmp_path)[[RATE, "seeds"]].values.tolist() == [[0.03, 2], [0.1, 2]]
    assert "edge" not in report.format_table(tmp_path)
    assert [run.config[RATE] for run in tidy(tmp_path).trials.iloc[-1]] == [0.01, 0.1, 0.3]


def test_a_later_launch_at_a_fixed_rate_takes_nothing_from_the_tuned_seeds(rigged, tmp_path):
    tuned = compare(tmp_path, {"a": {}}, tune={RATE: [0.1, 0.3]}, sweep={"seed": [0, 1, 2]})
    compare(tmp_path, {"a": {}}, {RATE: 0.2}, sweep={"seed": [0]})
    assert all(json.loads((each / "comparison.json").read_text())["chosen"] for each in tuned)
    assert sorted(csv(tmp_path)[[RATE, "seeds"]].values.tolist()) == [[0.1, 3], [0.2, 1]]


def test_further_seeds_take_the_earlier_choice_and_are_not_tuned_again(rigged, tmp_path):
    compare(tmp_path, {"a": {}}, tune={RATE: [0.1, 0.3]}, sweep={"seed": [0]})
    rows = []
    compare(tmp_path, {"a": {}}, tune={RATE: [0.1, 0.3]}, sweep={"seed": [5]}, callback=rows.append)
    assert {row["run"] for row in rows} == {f"variant=a,{RATE}=0.1,seed=5"}
    assert csv(tmp_path)[[RATE, "seeds"]].values.tolist() == [[0.1, 2]]


def test_an_interrupted_tuning_names_no_winner_and_goes_on(rigged, tmp_path):
    def stop(row):
        if "0.2" in row["run"]:
            raise ConnectionError

    options = {"tune": {RATE: [0.05, 0.1, 0.2]}, "sweep": SEEDS}
    with pytest.raises(ConnectionError):
        compare(tmp_path, {"a": {}}, callback=stop, **options)
    assert len(csv(tmp_path)) == 3 and "Tuning has not ended" in report.format_table(tmp_path)
    rows = []
    compare(tmp_path, {"a": {}}, callback=rows.append, **options)
    assert [row["round"] for row in rows] == [2, 1, 2]  # The first round was saved.
    assert list(csv(tmp_path)[RATE]) == [0.1]


@pytest.mark.slow
def test_a_variant_whose_values_all_diverge_stays_in_the_table(tmp_path, caplog):
    variants = {"a": {}, "fixed": {RATE: 0.1}}
    compare(tmp_path, variants, tune={RATE: [1e30, 1e31]}, sweep=SEEDS, baseline="fixed")
    assert "Every value has diverged" in caplog.text
    table = csv(tmp_path)
    assert table[["variant", "seeds", "diverged"]].values.tolist() == [["a", 0, 1], ["fixed", 2, 0]]
    assert set(table.baseline) == {"fixed"}


@pytest.mark.parametrize(("tune", "tasks"), [({}, 4), ({RATE: [0.1, 0.2]}, 2)])
@pytest.mark.slow
def test_a_job_array_gives_the_table_of_one_launch(rigged, tmp_path, tune, tasks):
    compare(tmp_path / "whole", tune=tune, sweep=SEEDS)
    for index in reversed(range(tasks)):
        compare(tmp_path / "array", tune=tune, sweep=SEEDS, index=index)
    pd.testing.assert_frame_equal(csv(tmp_path / "whole"), csv(tmp_path / "array"))
    with pytest.raises(InputError, match=f"0 to {tasks - 1}"):
        compare(tmp_path / "array", tune=tune, sweep=SEEDS, index=tasks)


def test_each_swept_setting_is_tuned_by_itself(rigged, tmp_path):
    compare(tmp_path, {}, tune={RATE: [0.1, 0.2]}, sweep={"server.learning_rate": [0.5, 1.0]})
    assert csv(tmp_path).set_index("server.learning_rate")[RATE].to_dict() == {0.5: 0.2, 1.0: 0.1}


def test_a_field_is_tuned_only_for_the_variants_that_use_it(tmp_path, caplog):
    variants = {"a": {}, "b": {"client.correction": "fedprox"}}
    with caplog.at_level(logging.INFO, "absl"):
        compare(tmp_path, variants, tune={"client.proximal_mu": [0.1, 0.2]}, index=0)
    (run,) = find_runs(tmp_path)
    assert run.name == "variant=a" and "Run 1 of 1" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"variants": {}}, "needs variants"),
        ({"variants": {"a": {}, "b": {RATE: 0.05}}}, "have the same config"),
        ({"variants": {"a": {}, "A": {RATE: 0.1}}}, "letter case"),
        ({"variants": {"a": {"seed": 1}}}, "sets the seed"),
        ({"variants": {"a": {"statistics.freeze_round": 2}}}, "to no effect"),
        ({"variants": {"a": {}, "b": {"server.clients_per_round": 9}}}, "In the run variant=b"),
        ({"sweep": {"server.learning_rate": [1.0]}}, "cannot set it"),
        ({"tune": {"seed": [0, 1]}}, "cannot be tuned"),
        ({"tune": {RATE: 0.1}}, "needs a list"),
        ({"tune": {RATE: [0.1]}, "sweep": {RATE: [0.1]}}, "both tuned and swept"),
        ({"tune": {"client.proximal_mu": [0.1]}}, "has no effect"),
        ({"tune": {RATE: [0.1]}, "changes": {"data.validation_fraction": 0.0}}, "validation_frac"),
        ({"baseline": "other"}, "not one of: plain, half step"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        compare(tmp_path / "runs", **options)
    assert not (tmp_path / "runs").exists()


def test_a_variants_name_stays_text(tmp_path):
    name = "=1+1/../<b>_%"
    (folder,) = compare(tmp_path, {name: {}})
    assert folder.parent.name == tmp_path.name
    assert json.loads((folder / "comparison.json").read_text())["variant"] == name
    assert list(csv(tmp_path).variant) == [f"'{name}"]
