"""Whole runs on arrays, with nothing set that could follow from them."""

import numpy as np
import pytest

from normfed import data, experiment
from normfed.config.choices import with_changes
from tests.experiment import tiny

RNG = np.random.default_rng(0)
Y = RNG.integers(0, 2, 400)
NOISE = RNG.normal(size=(400, 6))
ROWS = np.c_[NOISE[:, :4] > 0, 5e4 + 2e4 * NOISE[:, 4], 1.75e9 + 200 * Y + 20 * NOISE[:, 5]]
SERIES = RNG.normal([0, 5e4, 0], [1, 2e4, 1e-3], (400, 5, 3)) + Y[:, None, None] * [0, 0, 5e-3]


def config():
    return with_changes(experiment.default_config(), {"rounds": 8, "diagnostics.every": 0})


@pytest.mark.parametrize(
    ("x", "axis"), [(ROWS, None), pytest.param(SERIES, -1, marks=pytest.mark.slow)]
)
@pytest.mark.slow
def test_a_feature_of_any_unit_is_learned_and_read_again_by_predict(tmp_path, x, axis):
    owners = np.arange(300) % 4
    dataset = data.from_arrays(x[:300], Y[:300], x[300:], Y[300:], owners, channel_axis=axis)
    result = experiment.run(config(), tmp_path, dataset=dataset, report=False)
    accuracy = np.mean(result.predict(x[300:]).argmax(-1) == Y[300:])
    assert accuracy == pytest.approx(result.metrics[-1]["test/accuracy"]) and accuracy > 0.95


def test_an_archive_brings_its_clients_and_its_task(tmp_path):
    owners = np.array(["oslo", "rome", "bern"])[np.arange(400) % 3]
    np.savez(tmp_path / "a.npz", x_train=NOISE, y_train=50 + NOISE[:, 0], client_train=owners)
    setup = tiny.set_up(with_changes(config(), {"data.name": str(tmp_path / "a.npz")}))
    assert setup.settings.task.kind == "regression"
    assert setup.data.client_names == ("bern", "oslo", "rome")


def test_the_validation_split_has_no_copy_of_a_training_example():
    dataset = data.from_arrays(np.tile(NOISE[:100], (4, 1)), np.tile(Y[:100], 4))
    changed = with_changes(config(), {"data.validation_fraction": 0.25})
    run_data = tiny.set_up(changed, dataset=dataset).data
    assert not set(run_data.train.x[:, 0]) & set(run_data.held_out["validation"].x[:, 0])
