"""Workdirs of format 4 go on as they began. `stored/cases.py` says how they were written."""

import json
import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from normfed import experiment
from normfed.errors import InputError
from tests.experiment import tiny
from tests.experiment.stored import cases

STORED = Path(cases.__file__).parent
EXPECTED = json.loads((STORED / "expected.json").read_text())


@pytest.fixture(autouse=True)
def copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))


@pytest.mark.parametrize("case", cases.CASES)
@pytest.mark.slow
def test_it_predicts_the_same(case):
    found = cases.predict(case, Path(case) / EXPECTED[case]["run"])
    np.testing.assert_allclose(found, EXPECTED[case]["predictions"], rtol=1e-4, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in cases.CASES if case != "private-table"])
def test_the_same_program_resumes_it_and_adds_a_seed_to_its_row(case):
    runs = cases.launch(case, case, 3, [0, 1], report=True)
    later = EXPECTED[case]["later"]
    assert [run.name for run in runs] == list(later)
    for run in runs:
        found, expected = cases.scores(run), later[run.name]
        if case == "private" and run.name == "seed=1":
            # That commit gave a later seed a schedule of its own, and so a row of its own.
            found, expected = found[:6], expected[:6]
        if case == "swapped" and run.name == "seed=1":
            # Rounding decides this run's third round: on that commit itself, a learning rate that
            # is larger by a millionth moves it by 4e-3, and the rounds before by under 1e-4.
            assert len(found) == len(expected)
            found, expected = found[:4], expected[:4]
        if case == "text":
            # A bias before a batch norm has no gradient but its rounding, which Adam turns into
            # whole steps. So the test loss depends on the devices, and the training loss does not.
            found, expected = found[::2], expected[::2]
        np.testing.assert_allclose(found, expected, rtol=1e-3)
    assert pd.read_csv(f"{case}/table.csv").finished.tolist() == [2] * (len(runs) // 2)


def test_a_new_variant_of_a_stored_sweep_stays_comparable_and_gets_its_own_rate():
    config = experiment.default_config()
    config.update_from_flattened_dict(cases.COMMON | cases.CASES["tuned"] | {"rounds": 0})
    (folder,) = experiment.compare(
        config, "tuned", {"adam": {"server.optimizer": "adam"}}, report=False
    )
    new = experiment.load(folder).config
    assert (new.client.last_batch, new.server.learning_rate) == ("short", 0.01)


def test_another_experiment_beside_a_stored_sweep_takes_nothing_from_it():
    with pytest.raises(InputError, match=r"holds runs on patients\.csv.*data\.name=digits"):
        experiment.sweep(tiny.config({"rounds": 0}), "table", {"seed": [7]}, report=False)
    config = tiny.config({"rounds": 0, "data.name": "digits"})
    (folder,) = experiment.sweep(config, "table", {"seed": [7]}, report=False)
    assert experiment.load(folder).config.client.last_batch == "even"
    assert json.loads((folder / "config.json").read_text())["rules_off"] == []


@pytest.mark.parametrize("rounds", [2, 3])
def test_a_run_that_leaked_its_private_layers_is_written_without_them(rounds, caplog):
    folder = Path("private-fedbn/seed=0")
    old = experiment.load(folder)
    assert "exact mean" in caplog.text
    assert np.any(old.variables["params"]["BatchNorm_0"]["scale"] != 1)

    if rounds == 2:
        (folder / "model.msgpack").unlink()
    cases.launch("private-fedbn", folder.parent, rounds, [0])
    assert "written again" in caplog.text
    caplog.clear()
    new = experiment.load(folder)
    assert "exact mean" not in caplog.text
    np.testing.assert_array_equal(new.variables["params"]["BatchNorm_0"]["scale"], 1)
    np.testing.assert_array_equal(new.variables["batch_stats"]["BatchNorm_0"]["mean"], 0)
    kernels = (each.variables["params"]["Dense_0"]["kernel"] for each in (old, new))
    assert np.array_equal(*kernels) == (rounds == 2)
    assert new.metrics[:2] == old.metrics


def test_a_private_run_whose_columns_came_from_the_clients_trains_no_further():
    before = tiny.files(Path("private-table"))
    with pytest.raises(InputError, match=r"privacy\.public_data"):
        cases.launch("private-table", "private-table", 3, [0])
    assert tiny.files(Path("private-table")) == before | {Path("private-table/seed=0/.lock"): b""}
