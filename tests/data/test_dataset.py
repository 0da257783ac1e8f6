import copy
import pickle

import numpy as np
import pytest

from normfed import data
from normfed.errors import InputError


def numbered(y, client=None):
    """A split whose x is each example's position."""
    x = np.arange(len(y), dtype=np.float32)[:, None]
    return data.Split(x, np.array(y, np.int32), client)


def test_hold_out_takes_its_fraction_of_each_class_and_loses_nothing():
    split = numbered(np.repeat([0, 1, 2], [100, 40, 20]))
    rest, held = data.hold_out(split, 0.25, seed=0)
    assert np.bincount(held.y).tolist() == [25, 10, 5]
    assert sorted([*rest.x[:, 0], *held.x[:, 0]]) == list(range(160))
    for part in rest, held:
        np.testing.assert_array_equal(part.y, split.y[part.x[:, 0].astype(int)])


def test_hold_out_depends_on_the_seed_alone():
    split = numbered([0, 1] * 50)
    first, again, other = (data.hold_out(split, 0.2, seed)[1].x.tolist() for seed in (1, 1, 2))
    assert first == again != other


def test_hold_out_leaves_every_client_an_example():
    client = np.repeat(np.arange(5, dtype=np.int32), [1, 1, 2, 6, 30])
    rest, held = data.hold_out(numbered([0, 1] * 20, client), 0.8, seed=0)
    assert len(held.y) == 32
    assert set(rest.client) == {0, 1, 2, 3, 4}
    np.testing.assert_array_equal(held.client, client[held.x[:, 0].astype(int)])


@pytest.mark.parametrize(("fraction", "count"), [(0, 0), (0.001, 1), (0.999, 8)])
def test_hold_out_at_the_extremes(fraction, count):
    assert len(data.hold_out(numbered([0, 1] * 5), fraction, seed=0)[1].y) == count


@pytest.mark.parametrize("fraction", [-0.1, 1, 20, float("nan")])
def test_hold_out_refuses_what_is_no_fraction(fraction):
    with pytest.raises(InputError, match="fraction"):
        data.hold_out(numbered([0, 1] * 5), fraction, seed=0)


@pytest.mark.parametrize("split", ["train", "test"])
@pytest.mark.parametrize("field", ["x", "y", "client"])
def test_fingerprint_sees_one_changed_value(split, field):
    def make():
        splits = (numbered([0, 1] * 5, np.zeros(10, np.int32)) for _ in range(2))
        return data.Dataset(*splits, ("a", "b"))

    dataset = make()
    assert data.fingerprint(dataset) == data.fingerprint(make())
    getattr(getattr(dataset, split), field)[4] += 1
    assert data.fingerprint(dataset) != data.fingerprint(make())


def with_clients():
    split = numbered([0, 1] * 2, np.array([0, 0, 1, 1], np.int32))
    return data.Dataset(split, split, ("a", "b"), client_names=("oslo", "rome"))


def test_a_data_set_unpacks_as_the_example_of_an_own_task_shows():
    train, test, names = dataset = with_clients()
    assert train is dataset.train and test is dataset.test and names == ("a", "b")


def test_client_names_leave_the_released_fingerprint_as_it_was():
    assert data.fingerprint(with_clients()) == "66feac300c55af2622365201d7b90f92"  # from 3c50666


@pytest.mark.parametrize(
    "duplicate",
    [
        lambda dataset: pickle.loads(pickle.dumps(dataset)),
        copy.copy,
        copy.deepcopy,
    ],
)
def test_copies_keep_the_client_names(duplicate):
    other = duplicate(with_clients())
    assert type(other) is data.Dataset
    assert (other.class_names, other.client_names) == (("a", "b"), ("oslo", "rome"))
