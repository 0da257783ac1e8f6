"""Copies and groups stay on one side of a hold-out."""

import numpy as np
import pytest
from PIL import Image

from normfed import data
from normfed.config.rules import Rules
from normfed.data import groups
from normfed.errors import InputError

RNG = np.random.default_rng(0)
APART = Rules(keep_copies_together=False)
ORDER = RNG.permutation(np.arange(400) % 100)
LABELS = RNG.integers(0, 2, 100)
IMAGES = RNG.integers(0, 256, (100, 4, 4, 3), np.uint8)


def shared(one, other):
    return len({x.tobytes() for x in one.x} & {x.tobytes() for x in other.x})


@pytest.mark.parametrize(
    "x",
    [
        pytest.param(RNG.normal(size=(100, 20)), id="numbers"),
        pytest.param(RNG.normal(size=(100, 2)), id="two-numbers"),
        pytest.param(RNG.integers(0, 2, (100, 20)), id="flags"),
        pytest.param(np.c_[RNG.normal(size=100), RNG.integers(0, 2, (100, 4))], id="mixed"),
        pytest.param(IMAGES, id="images"),
    ],
)
@pytest.mark.parametrize("clients", [None, np.arange(400) % 7])
def test_copies_stay_on_one_side_of_test_and_validation(x, clients):
    train, test, _ = data.from_arrays(x[ORDER], LABELS[ORDER], client_train=clients)
    rest, validation = data.hold_out(train, 0.25, 0)
    assert (shared(train, test), shared(rest, validation)) == (0, 0)
    assert (len(test.y), len(validation.y)) == (80, 80)
    train, test, _ = data.from_arrays(x[ORDER], LABELS[ORDER], rules=APART)
    assert shared(train, test) > 40


def test_copies_in_class_folders_and_among_rows_of_tokens(tmp_path):
    for i, row in enumerate(ORDER[ORDER < 20]):
        (tmp_path / str(LABELS[row])).mkdir(exist_ok=True)
        Image.fromarray(IMAGES[row]).save(tmp_path / f"{LABELS[row]}/{i}.png")
    ids = RNG.integers(1, 30, (100, 9))[np.arange(400) % 100]
    for train, test, _ in data.load(tmp_path), data.from_arrays(ids, labels="tokens"):
        assert shared(train, test) == 0 and len(train.y) == 4 * len(test.y)


ANSWERS = RNG.integers(0, 3, (1000, 5))


@pytest.mark.parametrize(
    "x",
    [
        pytest.param(ANSWERS[:, :2] > 0, id="two-flags"),
        pytest.param(ANSWERS, id="answers"),
        pytest.param(np.eye(3)[ANSWERS].reshape(1000, -1), id="one-hot"),
        pytest.param(RNG.integers(20, 90, (1000, 1)), id="age"),
        pytest.param(np.c_[RNG.integers(20, 90, 1000), ANSWERS[:, :2]], id="age-and-answers"),
        pytest.param(RNG.normal(size=(1000, 9)) * (ANSWERS[:, :1] > 0), id="many-blank"),
    ],
)
def test_a_coarse_table_splits_as_usual(x):
    y = x[:, 0] > np.mean(x[:, 0])
    expected = data.from_arrays(x, y, rules=APART)
    np.testing.assert_array_equal(data.from_arrays(x, y).test.x, expected.test.x)


def test_groups_and_copies_are_joined():
    joined = groups.join(np.array([5, 5, 7, 7, 9, 2]), np.array([0, 1, 1, 2, 3, 4]))
    assert joined.tolist() == [0, 0, 0, 0, 1, 2]


def test_whole_groups_are_held_out_and_every_class_keeps_an_example():
    group = RNG.integers(0, 60, 300)
    y = RNG.integers(0, 2, 300)
    y[-1] = 2  # This class is first in no group.
    split = data.Split(np.arange(300.0)[:, None], y, group=group)
    for seed in range(20):
        rest, held = data.hold_out(split, 0.5, seed)
        assert not set(rest.group) & set(held.group)
        assert abs(len(held.y) - 150) <= 5 and set(rest.y) == {0, 1, 2}
    with pytest.raises(InputError, match="only one group"):
        data.hold_out(split._replace(group=y), 0.5, 0)


def test_groups_are_no_part_of_the_fingerprint():
    split = data.Split(IMAGES, LABELS)
    plain, grouped = (data.Dataset(s, s, ("a", "b")) for s in (split, split._replace(group=LABELS)))
    assert data.fingerprint(plain) == data.fingerprint(grouped)
