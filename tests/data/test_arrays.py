import numpy as np
import pytest

from normfed import data
from normfed.errors import InputError

X = np.random.default_rng(0).integers(0, 256, (24, 5, 6, 3), np.uint8)
Y = np.arange(24) % 12


def assert_identical(actual, expected):
    np.testing.assert_array_equal(actual, expected, strict=True)


@pytest.mark.parametrize(
    ("saved", "expected"),
    [
        pytest.param(X, X, id="clean"),
        pytest.param(X.astype(np.int64), X, id="int64"),
        pytest.param(X.astype(">u2"), X, id="big-endian"),
        pytest.param(X.tolist(), X, id="lists"),
        pytest.param(np.asfortranarray(X), X, id="fortran"),
        pytest.param(X.transpose(0, 3, 1, 2), X, id="channels-first"),
        pytest.param(X[..., 0], X[..., :1], id="no-channel"),
        pytest.param(X[:, None, :, :, 0], X[..., :1], id="one-channel-first"),
        pytest.param(X[:, :3], X[:, :3], id="both-axes-could-be-channels"),
        pytest.param(X > 99, np.where(X > 99, 255, 0).astype(np.uint8), id="bool"),
        pytest.param(X / 256, X / np.float32(256), id="float64"),
        pytest.param(X.astype(np.float16), X.astype(np.float32), id="float16"),
        pytest.param(X.astype(int) - 9, X.astype(np.float32) - 9, id="negative"),
        pytest.param(X[:, 0, 0] / 256, X[:, 0, 0] / np.float32(256), id="table"),
    ],
)
def test_examples_as_people_save_them(saved, expected):
    dataset = data.from_arrays(saved, Y, saved, Y)
    assert_identical(dataset.train.x, expected)
    assert_identical(dataset.test.x, expected)


def test_channel_axis_overrides_the_guess():
    square = X[:, :3, :3]
    first = square.transpose(0, 3, 1, 2)
    assert_identical(data.from_arrays(first, Y, first, Y, channel_axis=1).train.x, square)
    short = X[:, :4, :, :2]
    assert_identical(data.from_arrays(short, Y, short, Y, channel_axis=-1).train.x, short)


def test_both_splits_get_one_type():
    dataset = data.from_arrays(X.astype(int), Y, X.astype(int) + 300, Y)
    assert dataset.train.x.dtype == dataset.test.x.dtype == np.float32


LETTERS = np.array(list("abcdefghijkl"))


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(Y[:, None], id="column"),
        pytest.param(Y[None], id="row"),
        pytest.param(np.eye(12)[Y], id="one-hot"),
        pytest.param(np.eye(15, dtype=bool)[Y], id="one-hot-with-spare-columns"),
        pytest.param(Y.astype(float), id="floats"),
        pytest.param(Y * 7 - 20, id="gaps"),
        pytest.param(Y + 2**60, id="huge"),
        pytest.param(Y.astype(str), id="numerals"),
        pytest.param(LETTERS[Y], id="strings"),
        pytest.param(LETTERS[Y].astype(bytes), id="bytes"),
        pytest.param(LETTERS[Y].astype(object), id="pandas-strings"),
        pytest.param([*LETTERS, *(f" {letter} " for letter in LETTERS)], id="padded"),
    ],
)
def test_labels_as_people_save_them(saved):
    dataset = data.from_arrays(X, saved, X, saved)
    assert_identical(dataset.train.y, Y.astype(np.int32))
    assert_identical(dataset.test.y, Y.astype(np.int32))
    assert dataset.num_classes == 12


def test_splits_share_one_numbering_of_classes_and_clients():
    dataset = data.from_arrays(
        X[:3], [30, 10, 20], X[:2], ["30", "20"], ["zoe", "al", "bo"], ["zoe", "cy"]
    )
    assert dataset.class_names == ("10", "20", "30")
    assert (dataset.train.y.tolist(), dataset.test.y.tolist()) == ([2, 0, 1], [2, 1])
    assert (dataset.train.client.tolist(), dataset.test.client.tolist()) == ([3, 0, 1], [3, 2])
    assert dataset.client_names == ("al", "bo", "cy", "zoe")


def test_client_names_are_the_users_own_ids():
    ids = np.array([170, 9, 1000])[Y % 3]
    dataset = data.from_arrays(X, Y % 3, client_train=ids)  # with a hold-out
    assert dataset.client_names == ("9", "170", "1000")
    for split in dataset.train, dataset.test:
        owners = [dataset.client_names[code] for code in split.client]
        assert owners == [("170", "9", "1000")[label] for label in split.y]
    assert data.from_arrays(X, Y).client_names == ()


def test_missing_test_split_is_a_fixed_logged_hold_out(caplog):
    first, second = data.from_arrays(X, Y % 2), data.from_arrays(X, Y % 2)
    assert (len(first.train.y), len(first.test.y)) == (19, 5)
    assert_identical(first.test.x, second.test.x)
    assert {x.tobytes() for x in [*first.train.x, *first.test.x]} == {x.tobytes() for x in X}
    assert "holding out 5 of its 24" in caplog.text


@pytest.mark.parametrize(
    ("change", "warning"),
    [
        ({}, None),
        ({"y_test": Y + 1}, "no training example: 12"),
    ],
)
def test_doubtful_data_gets_a_warning(change, warning, caplog):
    data.from_arrays(**{"x_train": X, "y_train": Y, "x_test": X, "y_test": Y} | change)
    assert warning in caplog.text if warning else not caplog.text


def with_value(value):
    x = X / 255
    x[7, 1, 2, 0] = value
    return x


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"x_train": with_value(np.nan), "x_test": X / 255}, "x_train has non-finite.*index 7"),
        ({"x_train": X / 255, "x_test": with_value(1e300)}, "x_test has non-finite"),
        ({"y_train": Y[:-1]}, "x_train has 24 examples but y_train has 23"),
        ({"client_train": Y[:5]}, "x_train has 24 examples but client_train has 5"),
        ({"x_test": X[:, :, :5]}, r"\(5, 6, 3\) but test examples \(5, 5, 3\)"),
        ({"x_train": [X[0], X[1, :2]]}, "x_train differ in size"),
        ({"x_train": X[None, None]}, "x_train has shape"),
        ({"x_train": X[:0]}, "x_train is empty"),
        ({"x_train": X.astype(str)}, "real numbers"),
        ({"x_train": X * 1j}, "real numbers"),
        ({"x_test": X / 255}, "uint8 but x_test is float64"),
        ({"y_train": Y + 0.5}, "y_train holds 0.5"),
        ({"y_train": np.where(Y, Y, np.nan)}, "y_train holds nan"),
        ({"y_train": np.array([np.nan, *"ab" * 11, "a"], object)}, "y_train holds missing"),
        ({"y_train": [None, *Y[1:]]}, "y_train holds missing"),
        ({"y_train": ["", *"ab" * 11, "a"]}, "empty string"),
        ({"y_train": np.full((24, 2), 0.5)}, "not one-hot"),
        ({"y_train": np.ones((24, 2))}, "not one-hot"),
        ({"y_train": Y * 0}, "at least two classes"),
        ({"y_test": LETTERS[Y]}, "none of the training labels"),
        ({"y_test": None}, "x_test but no y_test"),
        ({"client_test": Y}, "client_test but no client_train"),
        ({"channel_axis": 2}, "data.channel_axis"),
        ({"x_train": np.broadcast_to(X[:1], (10**9, 5, 6, 3))}, "the limit is"),
    ],
)
def test_bad_data_is_refused_in_one_line(change, cause):
    with pytest.raises(InputError, match=cause) as refusal:
        data.from_arrays(**{"x_train": X, "y_train": Y, "x_test": X, "y_test": Y} | change)
    assert "\n" not in str(refusal.value)
