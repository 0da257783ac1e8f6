import json
import threading

import jax
import numpy as np
import pandas as pd
import pytest
from jax._src import compiler

from normfed import data, experiment
from normfed.errors import InputError
from normfed.experiment import build
from tests.experiment import tiny


@pytest.mark.slow
def test_seeds_share_a_compilation_and_finished_runs_are_skipped(original, tmp_path, caplog):
    with jax.log_compiles():
        zero, one = experiment.sweep(tiny.config(), tmp_path, {"seed": [0, 1]}, report=False)
    compiled = [line for line in caplog.messages if line.startswith("Compiling")]
    assert sum(",8,8,1]" in line and "uint8" in line for line in compiled) == 2  # round, evaluation
    tiny.assert_same_run(zero, original)
    assert tiny.rows(one) != tiny.rows(zero)

    before = tiny.files(tmp_path)
    experiment.sweep(tiny.config(), tmp_path, {"seed": [1, 0]}, report=False)
    assert tiny.files(tmp_path) == before


@pytest.mark.slow
def test_a_diverged_run_is_recorded_and_the_rest_go_on(tmp_path):
    bad, good = experiment.sweep(tiny.config(), tmp_path, {"client.learning_rate": [1e38, 0.05]})
    status = json.loads((bad / "status.json").read_text())
    assert (status["state"], status["round"]) == ("diverged", 1)
    assert len(experiment.load(good).metrics) == 4
    assert "diverged" in (tmp_path / "report.html").read_text()


def test_every_run_is_checked_before_the_first_trains(tmp_path):
    with pytest.raises(InputError, match=r"In the run model\.name=cnn.*16x16"):
        experiment.sweep(tiny.config(), tmp_path, {"model.name": ["mlp", "cnn"]})
    assert not tiny.files(tmp_path)


def test_an_index_picks_one_run_and_values_cannot_leave_the_workdir(tmp_path, monkeypatch):
    values = {"seed": [0, 1], "data.name": ["digits", "../../b.npz"]}
    (tmp_path / "a/b").mkdir(parents=True)
    monkeypatch.chdir(tmp_path / "a/b")
    digits = data.load("digits")
    np.savez(tmp_path / "b.npz", x_train=digits.train.x, y_train=digits.train.y)
    config, tmp_path = tiny.config({"rounds": 0}), tmp_path / "runs"
    (folder,) = experiment.sweep(config, tmp_path, values, index=3)
    assert [path.name for path in tmp_path.iterdir()] == ["data.name=..%2F..%2Fb.npz,seed=1"]
    assert experiment.load(folder).config.seed == 1
    with pytest.raises(InputError, match="runs 0 to 3"):
        experiment.sweep(config, tmp_path, values, index=4)


@pytest.mark.parametrize("model", [None, tiny.Tiny()], ids=["by name", "from Python"])
@pytest.mark.parametrize(
    "values", [{"model.norm": ["batch", "layer"]}, {"model.num_groups": [2, 4]}]
)
def test_sweeping_the_norm_of_an_own_model_is_refused(model, values, tmp_path):
    with pytest.raises(InputError, match=r"swept.*no effect.*model\.replace_norms=true"):
        experiment.sweep(tiny.config(), tmp_path, values, model=model)
    assert not tiny.files(tmp_path)


@pytest.mark.slow
def test_the_report_follows_a_seed_that_was_added_by_its_index(tmp_path):
    config = tiny.config({"rounds": 0})
    experiment.sweep(config, tmp_path, {"seed": [0]})
    experiment.sweep(config, tmp_path, {"seed": [0, 1]}, index=1)
    experiment.sweep(config, tmp_path, {"seed": [0, 1]})
    assert pd.read_csv(tmp_path / "table.csv").finished.tolist() == [2]
    assert "seed=1" in (tmp_path / "report.html").read_text()


@pytest.mark.slow
def test_runs_that_differ_in_plain_numbers_compile_once_and_train_with_their_own(tmp_path, caplog):
    fixed = {"rounds": 1, "client.momentum": 0.5, "client.correction": "fedprox"}
    values = {"client.proximal_mu": [0.1, 5.0], "server.learning_rate": [1.0, 0.25, 0.5]}
    with jax.log_compiles():
        folders = experiment.sweep(tiny.config(fixed), tmp_path, values, report=False)
    compiled = [line for line in caplog.messages if line.startswith("Compiling")]
    assert sum(",8,8,1]" in line and "uint8" in line for line in compiled) == 2  # round, evaluation

    # The last layer's bias starts at zero, so it is the server's rate times the mean update.
    biases = [experiment.load(folder).variables["params"]["Dense_1"]["bias"] for folder in folders]
    np.testing.assert_allclose(biases[1:3], [0.25 * biases[0], 0.5 * biases[0]], rtol=1e-5)
    assert np.linalg.norm(biases[3]) < 0.8 * np.linalg.norm(biases[0])  # FedProx holds it back.


@pytest.mark.slow
def test_what_trains_tells_apart_the_runs_of_an_own_model(tmp_path):
    config = tiny.config({"rounds": 0})
    folders = experiment.sweep(config, tmp_path, {"model.trainable": ["head", "norms"]})
    assert pd.read_csv(tmp_path / "table.csv")["model.trainable"].tolist() == ["head", "norms"]
    with pytest.raises(InputError, match=r"holds a run with model\.trainable='head'"):
        experiment.run(tiny.config({"rounds": 0, "model.trainable": ""}), folders[0])


@pytest.mark.slow
def test_compiled_programs_do_not_pile_up_over_a_sweep(tmp_path, monkeypatch):
    monkeypatch.setattr(build, "MOST_PROGRAMS", 4)
    client, live = jax.local_devices()[0].client, []
    config, values = tiny.config({"rounds": 1}), {"client.batch_size": range(20, 26)}

    def count(row):
        live.append(len(client.live_executables()))

    experiment.sweep(config, tmp_path, values, report=False, callback=count)
    assert max(live[3:]) <= max(live[:3])  # Each run compiles at least a round and an evaluation.


@pytest.mark.slow
def test_each_round_is_compiled_once_and_beside_the_training(tmp_path, monkeypatch):
    compile, rounds = compiler.compile_or_get_cached, []

    def noting(backend, computation, *args, **options):
        if "all_gather" in str(computation):  # The evaluation has no collective.
            rounds.append(threading.current_thread() is threading.main_thread())
        return compile(backend, computation, *args, **options)

    monkeypatch.setattr(compiler, "compile_or_get_cached", noting)
    config, values = tiny.config({"rounds": 1}), {"client.batch_size": [27, 28], "seed": [0]}
    _, second = experiment.sweep(config, tmp_path, values, report=False)
    assert rounds == [False, False]
    experiment.sweep(config, tmp_path, values, report=False)
    assert len(rounds) == 2  # Finished runs compile nothing.

    alone = tiny.config({"rounds": 1, "client.batch_size": 28})
    experiment.run(alone, tmp_path / "alone", report=False)
    tiny.assert_same_run(second, tmp_path / "alone")
