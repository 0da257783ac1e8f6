"""What arrays are taken for, and what the model then sees under the default scaling."""

import numpy as np
import pytest
from sklearn.preprocessing import StandardScaler

from normfed import data
from normfed.config.rules import CURRENT, Rules
from normfed.errors import InputError

RNG = np.random.default_rng(0)
Y = np.arange(200) % 2
PIXELS = RNG.integers(0, 256, (200, 16, 16, 1), np.uint8)
SERIES = RNG.normal([0, 50, -2], [1, 20, 0.01], (200, 12, 3))


def seen(x, rules=CURRENT, **options):
    dataset = data.from_arrays(x, Y, x, Y, rules=rules, **options)
    scaling = data.fit_scaling(dataset.train.x, inputs=dataset.inputs, rules=rules)
    return np.asarray(data.scale(dataset.test.x, scaling))


def standardized(x):
    return StandardScaler().fit_transform(x.reshape(-1, x.shape[-1]).astype(float)).reshape(x.shape)


@pytest.mark.parametrize(
    "x",
    [
        pytest.param(RNG.integers(0, 2, (200, 9)), id="flags"),
        pytest.param(RNG.integers(0, 2, (200, 256), np.uint8), id="a-square-number-of-flags"),
        pytest.param(RNG.random((200, 9)) > 0.5, id="booleans"),
        pytest.param(RNG.normal([0, 5e4], [1, 2e4], (200, 2)), id="income"),
        pytest.param(RNG.uniform([0, 1.75e9], [1, 1.75e9 + 300], (200, 2)), id="seconds"),
        pytest.param(RNG.integers(0, 300, (200, 2)) + 1_750_000_000, id="whole-seconds"),
    ],
)
def test_rows_are_standardized(x):
    np.testing.assert_allclose(seen(x), standardized(x), atol=1e-5)


@pytest.mark.parametrize("x", [SERIES, SERIES + 1e6, PIXELS[:, 0, :12].repeat(3, 2) // [1, 2, 9]])
def test_each_channel_of_a_series_is_scaled_by_itself(x):
    np.testing.assert_allclose(seen(x, channel_axis=-1), standardized(x), atol=1e-4)
    np.testing.assert_allclose(seen(x.swapaxes(1, 2), channel_axis=1), standardized(x), atol=1e-4)


@pytest.mark.parametrize(
    ("x", "expected"),
    [
        pytest.param(PIXELS * 1.0, PIXELS / 127.5 - 1, id="floats-to-255"),
        pytest.param(PIXELS // 16, PIXELS // 16 / 7.5 - 1, id="four-bits"),
        pytest.param(PIXELS // 128, PIXELS // 128 * 2.0 - 1, id="zeros-and-ones"),
        pytest.param(PIXELS / 255, PIXELS / 255, id="floats-to-one"),
        pytest.param(PIXELS / 16, standardized(PIXELS), id="floats-to-16"),
        pytest.param(PIXELS * np.uint16(257), standardized(PIXELS), id="sixteen-bits"),
        pytest.param(PIXELS * 1e-9, standardized(PIXELS), id="tiny-floats"),
    ],
)
def test_images_reach_the_model_at_about_unit_size(x, expected):
    np.testing.assert_allclose(seen(x), expected, atol=1e-5)


@pytest.mark.parametrize("dtype", [np.uint8, np.int64, np.float64])
def test_flattened_images_stay_pixels(dtype):
    flat = PIXELS.reshape(200, -1)
    np.testing.assert_allclose(seen(flat.astype(dtype)), flat / 127.5 - 1, atol=1e-6)


def test_without_the_rules_the_type_alone_decides():
    rules = Rules(judge_arrays=False, center_before_rounding=False)
    far = SERIES + 1e9
    np.testing.assert_array_equal(seen(far, rules, channel_axis=-1), far.astype("f4")[..., None])
    np.testing.assert_array_equal(seen(SERIES[:, 0], rules), SERIES[:, 0].astype("f4"))
    np.testing.assert_allclose(seen(PIXELS // 16, rules), PIXELS // 16 / 127.5 - 1, atol=1e-6)


@pytest.mark.parametrize(
    ("y", "labels"),
    [
        (RNG.normal(50, 5, 200).round(1), "numbers"),
        (RNG.normal(50, 5, (200, 1)), "numbers"),
        (RNG.normal(50, 5, (200, 3)), "numbers"),
        (RNG.integers(20, 90, 200), "numbers"),
        (np.arange(200), "numbers"),
        (np.arange(200) % 50 + 1, "classes"),
        (np.arange(200) % 10 * 100.0, "classes"),
        (np.eye(30)[np.arange(200) % 30], "classes"),
        (RNG.integers(0, 2, (200, 4)), "flags"),
    ],
)
def test_the_kind_of_the_targets_is_judged(tmp_path, y, labels):
    np.savez(tmp_path / "a.npz", x=SERIES[:, 0], y=y)
    assert data.load(tmp_path / "a.npz").labels == labels


def test_named_labels_overrule_the_judgement():
    assert data.from_arrays(PIXELS, Y, labels="numbers").train.y.dtype == np.float32
    assert data.from_arrays(PIXELS, np.arange(200) % 40 * 3, labels="classes").num_classes == 40


def test_rows_of_tokens_need_no_named_labels(tmp_path):
    ids = RNG.integers(1, 9, (20, 6))
    np.savez(tmp_path / "a.npz", tokens_train=ids)
    assert data.load(tmp_path / "a.npz").labels == "tokens"
    assert data.from_arrays(ids[:, :-1], ids[:, 1:]).labels == "tokens"


def test_targets_that_float32_would_blur_are_refused():
    with pytest.raises(InputError, match="Subtract a constant such as 1750000"):
        data.from_arrays(PIXELS, 1.75e9 + np.arange(200))


@pytest.mark.parametrize("field", ["drop", "keep", "group"])
def test_only_a_table_has_columns(tmp_path, field):
    np.savez(tmp_path / "a.npz", x=PIXELS, y=Y)
    for name in "digits", tmp_path / "a.npz", "mnist":
        with pytest.raises(InputError, match=f"data.{field} is for tables only"):
            data.load(name, **{field: "age"})


def test_decoded_images_have_no_channel_axis_to_choose():
    with pytest.raises(InputError, match="channel_axis is for arrays only"):
        data.load("digits", channel_axis=1)
