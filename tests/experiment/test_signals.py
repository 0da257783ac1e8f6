"""Signals and volumes, from arrays to a trained model."""

import runpy
from pathlib import Path

import numpy as np
import pytest

from normfed import data, experiment, report
from normfed.config.choices import with_changes
from normfed.config.rules import Rules
from normfed.errors import InputError
from normfed.experiment import preprocessing
from normfed.experiment.data import divide
from tests.experiment import tiny

RNG = np.random.default_rng(0)
Y = np.arange(120) % 2
# Only the second channel, in a unit a million times smaller than the first, tells the class.
SIGNALS = RNG.normal([500, 0], [1e3, 1e-3], (120, 12, 2)) + Y[:, None, None] * [0, 3e-3]
VOLUMES = RNG.integers(0, [200, 4], (120, 4, 5, 6, 2)) + Y[:, None, None, None, None] * [0, 4]
PRESET = Path(__file__).parents[2] / "configs/activity.py"


def dataset(x, **options):
    return data.from_arrays(x[:80], Y[:80], x[80:], Y[80:], np.arange(80) // 20, **options)


@pytest.mark.parametrize(
    ("shape", "low", "options", "stored"),
    [
        ((128, 6), 0, {}, (128, 6)),
        ((100, 1), 0, {}, (100, 1)),
        ((64, 32), -9, {}, (64, 32)),
        ((6, 128), 0, {"channel_axis": 1}, (128, 6)),
        ((6, 128), 0, {"channel_axis": -1}, (6, 128)),
        ((64, 32), 0, {}, (64, 32, 1)),
        ((31, 23), -9, {}, (31, 23, 1)),
        ((128, 6), 0, {"inputs": "pixels"}, (128, 6, 1)),
        ((128, 6), 0, {"rules": Rules(judge_arrays=False)}, (128, 6, 1)),
        ((5, 6, 7, 2), 0, {}, (5, 6, 7, 2)),
        ((1, 5, 6, 7), 0, {}, (5, 6, 7, 1)),
        ((2, 5, 6, 7), 0, {"channel_axis": 1}, (5, 6, 7, 2)),
        ((8, 8, 8), 0, {}, (8, 8, 8, 1)),
        ((8, 8, 8), 0, {"channel_axis": -1}, (8, 8, 8)),
        ((8, 8, 8), 0, {"rules": Rules(judge_arrays=False)}, (8, 8, 8)),
    ],
)
def test_what_an_array_is_taken_for(shape, low, options, stored):
    x = RNG.integers(low, 200, (120, *shape))
    is_first = options.get("channel_axis") == 1 or shape[0] == 1
    expected = (np.moveaxis(x, 1, -1) if is_first else x).reshape(120, *stored)
    np.testing.assert_array_equal(dataset(x, **options).test.x, expected[80:])
    np.testing.assert_array_equal(dataset(x, unseen="3", **options).unseen[0].x, expected[60:80])


@pytest.mark.parametrize(
    ("shape", "dtype", "stored"),
    [((16, 8), bool, (16, 8, 1)), ((12, 64), "u1", (12, 64, 1)), ((200, 4), "u1", (200, 4))],
)
def test_pixels_stay_images_unless_they_are_too_narrow_to_show_anything(shape, dtype, stored):
    assert dataset(RNG.integers(0, 2, (120, *shape)).astype(dtype)).train.x.shape[1:] == stored


@pytest.mark.parametrize(("low", "reading"), [(0, "grey images of 64x16"), (-1, "signals of 64")])
def test_a_reading_that_only_the_values_decide_is_warned_of(low, reading, caplog):
    dataset(RNG.uniform(low, 1, (120, 64, 16)))
    assert any(reading in each.message for each in caplog.records if each.levelname == "WARNING")


def test_channels_that_could_be_anywhere_are_refused():
    with pytest.raises(InputError, match=r"does not show where its channels are"):
        dataset(SIGNALS.swapaxes(1, 2))
    with pytest.raises(InputError, match=r"data.channel_axis=3 must be 1"):
        dataset(VOLUMES, channel_axis=3)


@pytest.mark.parametrize(("x", "model"), [(SIGNALS, "cnn1d"), (VOLUMES, "cnn3d")])
def test_they_bring_their_model_and_are_scaled_by_channel(x, model):
    settings = tiny.settings(experiment.default_config(), dataset=dataset(x))
    assert settings.model.name == model
    offset, factor = preprocessing.fit(settings, divide(settings, dataset(x)), None).scaling
    values = x[:80].reshape(-1, 2)
    np.testing.assert_allclose([offset, 1 / factor], [values.mean(0), values.std(0)], rtol=1e-5)


@pytest.mark.parametrize("x", [SIGNALS, VOLUMES])
@pytest.mark.parametrize("change", [{"resize": 8}, {"crop_padding": 2}, {"flip": True}])
def test_what_is_only_for_images_is_refused(x, change):
    ((name, value),) = change.items()
    with pytest.raises(InputError, match=f"data.{name}"):
        tiny.set_up(with_changes({}, {f"data.{name}": value}), dataset=dataset(x))


@pytest.mark.slow
@pytest.mark.parametrize(("x", "norm"), [(SIGNALS, "batch"), (VOLUMES, "layer")])
def test_a_run_learns_predicts_and_has_diagnostics(x, norm, tmp_path):
    changes = {"rounds": 12, "diagnostics.every": 12, "model.norm": norm, "client.batch_size": 10}
    result = experiment.run(with_changes({}, changes), tmp_path, dataset=dataset(x), report=False)
    accuracy = np.mean(result.predict(x[80:]).argmax(-1) == Y[80:])
    assert accuracy == pytest.approx(result.metrics[-1]["test/accuracy"]) and accuracy > 0.9
    rows = report.load_diagnostics(tmp_path)
    shifts = rows.set_index("layer").filter(like="shift")
    assert {"conv1", "norm1", "conv2", "norm2"} <= set(shifts.dropna().index)
    assert shifts.shape[1] == 4 and 0 < shifts.min(axis=None) < shifts.max(axis=None) < np.inf


def test_the_presets_docstring_makes_a_file_that_it_reads(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for split, people in ("train", [1, 3]), ("test", [2, 4]):
        (folder := Path("UCI HAR Dataset", split, "Inertial Signals")).mkdir(parents=True)
        for name in (f"{sensor}_{a}" for sensor in ("total_acc", "body_gyro") for a in "xyz"):
            np.savetxt(folder / f"{name}_{split}.txt", RNG.normal(size=(12, 128)))
        np.savetxt(folder.parent / f"y_{split}.txt", np.arange(12) % 6 + 1, "%d")
        np.savetxt(folder.parent / f"subject_{split}.txt", np.repeat(people, 6), "%d")
    preset = runpy.run_path(PRESET)
    lines = preset["__doc__"].partition("makes the file:")[2].splitlines()
    exec("\n".join(line[4:] for line in lines if line.startswith("    ")), {})
    settings = tiny.settings(with_changes(preset["get_config"]()))
    found = divide(settings, data.load(settings.data.name))
    assert (found.train.x.shape, found.client_names) == ((12, 128, 6), ("1", "3"))


@pytest.mark.slow
def test_the_preset_passes_four_fifths_on_other_people(real_data, tmp_path):
    if not (path := real_data / "har.npz").exists():
        pytest.skip(f"NORMFED_TEST_DATA has no {path.name}")
    changes = {"data.name": str(path), "rounds": 5, "eval_every": 5, "diagnostics.every": 0}
    config = with_changes(runpy.run_path(PRESET)["get_config"](), changes)
    assert experiment.run(config, tmp_path, report=False).metrics[-1]["test/accuracy"] > 0.8
