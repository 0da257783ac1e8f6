import dataclasses
import json
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from etils import epath

from normfed import data, experiment, report
from normfed.errors import InputError
from normfed.workdir import checkpoints, diagnostics, files
from tests.experiment import tiny


def interrupt(folder):
    """Leaves what a kill during the last save does: logs that are ahead of the checkpoint."""
    (folder / "checkpoints/4.npz").rename(folder / "checkpoints/.4.npz.0123.partial")
    (folder / "model.msgpack").unlink()
    (folder / "status.json").write_text('{"state": "unfinished"}')
    return folder


@pytest.mark.parametrize(
    ("policy", "optimizer", "correction"),
    [
        ("average", "sgd", "scaffold"),
        ("pooled", "momentum", "fedprox"),
        ("local", "adam", "none"),
        ("fedbn", "yogi", "scaffold"),
        ("recompute", "adagrad", "none"),
        ("freeze", "momentum", "none"),
        ("sync", "adam", "scaffold"),
        ("shared", "yogi", "none"),
        ("hybrid", "adagrad", "fedprox"),
    ],
)
@pytest.mark.slow
def test_every_policy_and_optimizer_resumes_exactly(policy, optimizer, correction, tmp_path):
    changes = {
        "statistics.policy": policy,
        "server.optimizer": optimizer,
        "server.learning_rate": 0.02,
        "client.correction": correction,
        "client.momentum": 0.5,
    }
    whole = tiny.run(tmp_path / "whole", changes)
    folder = interrupt(shutil.copytree(tmp_path / "whole", tmp_path / "resumed"))
    resumed = tiny.run(folder, changes)

    tiny.assert_same_run(folder, tmp_path / "whole")
    assert resumed.metrics[:2] == whole.metrics[:2]  # with their timings: it did not start again
    assert bool(whole.client_variables) == (policy in ("local", "fedbn", "hybrid"))
    jax.tree.map(np.testing.assert_array_equal, resumed.client_variables, whole.client_variables)
    tables = (report.load_diagnostics(r.workdir).drop(columns="run") for r in (resumed, whole))
    pd.testing.assert_frame_equal(*tables)
    assert sorted(path.name for path in (folder / "checkpoints").iterdir()) == ["2.npz", "4.npz"]


@pytest.mark.slow
def test_raising_rounds_extends_a_run_and_moves_no_schedule(tmp_path, monkeypatch):
    monkeypatch.setattr(diagnostics, "_ROWS_IN_A_FILE", 10)
    changes = {"statistics.policy": "freeze", "client.schedule": "exponential"}
    tiny.run(tmp_path / "extended", changes | {"rounds": 2})
    tiny.run(tmp_path / "extended", changes | {"rounds": 5})
    spelled_out = {"rounds": 5, "statistics.freeze_round": 2, "client.decay_rounds": 2}
    tiny.run(tmp_path / "whole", changes | spelled_out)
    tiny.assert_same_run(tmp_path / "extended", tmp_path / "whole")
    assert len(list((tmp_path / "extended/diagnostics").iterdir())) == 3
    assert (
        report.load_diagnostics(tmp_path / "extended")["round"].value_counts().tolist() == [6] * 5
    )


def test_relaunching_a_finished_run_changes_nothing(finished):
    before = tiny.files(finished)
    assert len(tiny.run(finished).metrics) == 4
    assert tiny.files(finished) == before


@pytest.mark.slow
def test_a_run_resumes_on_fewer_devices(finished, original, monkeypatch):
    three = jax.devices()[:3]
    monkeypatch.setattr(jax, "devices", lambda: three)
    resumed = tiny.run(interrupt(finished))
    expected = experiment.load(original).variables
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-4), resumed.variables, expected
    )


def other_digits():
    digits = data.load("digits")
    return dataclasses.replace(digits, train=digits.train._replace(y=np.roll(digits.train.y, 1)))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"client.learning_rate": 0.1}, {}, "client.learning_rate=0.05, not 0.1"),
        ({"seed": 1}, {}, "seed=0, not 1"),
        ({"rounds": 3}, {}, "at round 4 already"),
        ({}, {"dataset": other_digits()}, "different content in data.name"),
        ({}, {"model": tiny.Tiny(width=13)}, "different content in model"),
    ],
)
@pytest.mark.slow
def test_a_change_to_the_training_is_refused(changes, options, message, finished):
    before = tiny.files(finished)
    with pytest.raises(InputError, match=message):
        tiny.run(finished, changes, **options)
    assert tiny.files(finished) == before


def test_a_workdir_in_use_is_refused(finished):
    with files.locked(epath.Path(finished)), pytest.raises(InputError, match="in use"):
        tiny.run(finished)


@pytest.mark.slow
def test_divergence_names_round_and_client_and_keeps_the_checkpoint(tmp_path):
    # The rate is multiplied by 1e38 after two rounds.
    changes = {"client.schedule": "step", "client.decay_rounds": 2, "client.decay_rate": 1e38}
    for _ in range(2):  # a second launch only repeats the verdict
        with pytest.raises(experiment.DivergedError, match=r"round 3: client \d.* round 2 is kept"):
            tiny.run(tmp_path, changes)
    assert len(tiny.rows(tmp_path)) == 2
    assert checkpoints.restore(epath.Path(tmp_path)).round == 2
    with pytest.raises(InputError, match="diverged"):
        experiment.load(tmp_path)


def test_a_later_format_is_refused(finished):
    record = json.loads((finished / "config.json").read_text())
    (finished / "config.json").write_text(json.dumps(record | {"format_version": 99}))
    with pytest.raises(InputError, match="format version 99"):
        experiment.load(finished)


@pytest.mark.parametrize(
    "fixture", sorted((Path(__file__).parent / "formats").iterdir()), ids=lambda p: p.name
)
@pytest.mark.slow
def test_a_workdir_of_every_released_format_opens_and_goes_on(fixture, tmp_path):
    """These folders are never rewritten. `next_round.json` is what their own release trained."""
    folder = shutil.copytree(fixture, tmp_path / "run")
    old = experiment.load(folder)
    first_layer = {"1": ("conv1", (3, 3, 1, 16)), "1-own-model": ("Dense_0", (64, 12))}
    name, shape = first_layer.get(fixture.name, first_layer["1-own-model"])
    is_nnx = fixture.name == "3-nnx"
    layer = old.variables["body"]["layers"][0] if is_nnx else old.variables["params"][name]
    assert layer["kernel"].shape == shape
    assert old.client_variables

    before = tiny.files(folder)
    experiment.run(old.config, folder, report=False)
    assert tiny.files(folder) | {folder / ".lock": b""} == before | {folder / ".lock": b""}

    old.config.rounds += 1
    new = experiment.run(old.config, folder, report=False)
    assert new.metrics[:-1] == old.metrics
    for name, value in json.loads((fixture / "next_round.json").read_text()).items():
        assert new.metrics[-1][name] == pytest.approx(value, rel=1e-3)
    assert set(report.load_diagnostics(folder)["round"]) == {1, 2, 3}
