import tracemalloc

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from normfed import data
from normfed.errors import InputError

SYNTHETIC = [kind for kind in data.PARTITIONS if kind != "natural"]


def split_of(y, client=None):
    client = None if client is None else np.array(client, np.int32)
    return data.Split(np.zeros((len(y), 1), np.float32), np.array(y, np.int32), client)


def shuffled(class_sizes):
    labels = np.repeat(np.arange(len(class_sizes)), class_sizes)
    return split_of(np.random.default_rng(0).permutation(labels))


CIFAR = shuffled([5000] * 10)


def histograms(split, clients):
    return np.array([np.bincount(split.y[c], minlength=split.y.max() + 1) for c in clients])


def assert_each_example_once(split, clients):
    np.testing.assert_array_equal(np.sort(np.concatenate(clients)), np.arange(len(split.y)))


@pytest.mark.parametrize("kind", SYNTHETIC)
@settings(max_examples=40, deadline=None, derandomize=True)
@given(
    class_sizes=st.lists(st.integers(1, 40), min_size=1, max_size=5),
    alpha=st.sampled_from([1e-4, 0.1, 1e4]),
    draw=st.data(),
)
def test_no_example_is_lost_or_duplicated(kind, class_sizes, alpha, draw):
    split = shuffled([*class_sizes, 6])
    num_clients = draw.draw(st.integers(3, len(split.y) // 2))
    least = (
        1
        if kind in ("classes", "shards")
        else draw.draw(st.integers(1, len(split.y) // num_clients))
    )
    clients = data.partition(split, kind, num_clients=num_clients, alpha=alpha, min_examples=least)
    assert len(clients) == num_clients
    assert min(map(len, clients)) >= least
    assert_each_example_once(split, clients)


@pytest.mark.parametrize("kind", SYNTHETIC)
def test_ten_thousand_clients(kind):
    clients = data.partition(CIFAR, kind, num_clients=10_000)
    assert len(clients) == 10_000
    assert_each_example_once(CIFAR, clients)


@pytest.mark.parametrize("kind", SYNTHETIC)
def test_the_seed_decides(kind):
    first, again, other = (
        [c.tolist() for c in data.partition(CIFAR, kind, num_clients=10, seed=seed)]
        for seed in (3, 3, 4)
    )
    assert first == again != other


def test_iid_mixes_sorted_data_into_equal_shares():
    split = split_of(np.repeat([0, 1], [1000, 1001]))
    counts = histograms(split, data.partition(split, "iid", num_clients=4))
    assert counts.sum(axis=1).tolist() == [501, 500, 500, 500]
    np.testing.assert_allclose(counts, 250, atol=40)


def test_classes_gives_the_protocol_of_du_et_al():
    clients = data.partition(CIFAR, "classes", num_clients=100, examples_per_class=100)
    held = {tuple(row[row > 0]) for row in histograms(CIFAR, clients)}
    assert held == {(100, 100), (200,)}  # some draw one class twice
    assert len(np.unique(np.concatenate(clients))) == 20_000


def test_only_shards_may_span_classes():
    split = shuffled([30, 50, 20])

    def held(kind):
        clients = data.partition(split, kind, num_clients=4, classes_per_client=1)
        return sorted(histograms(split, clients).tolist())

    assert held("shards") == [[0, 5, 20], [0, 25, 0], [5, 20, 0], [25, 0, 0]]
    assert held("classes") == [[0, 0, 20], [0, 25, 0], [0, 25, 0], [30, 0, 0]]


def test_shards_of_a_given_size():
    clients = data.partition(CIFAR, "shards", num_clients=7, examples_per_class=300)
    assert [len(client) for client in clients] == [600] * 7
    assert len(np.unique(np.concatenate(clients))) == 4200


@pytest.mark.parametrize("alpha", [0.1, 1.0, 10.0])
def test_dirichlet_shares_have_the_variance_of_the_distribution(alpha):
    split = shuffled([1000] * 200)
    shares = (
        histograms(split, data.partition(split, "dirichlet", num_clients=10, alpha=alpha)) / 1000
    )
    assert shares.var() == pytest.approx(0.1 * 0.9 / (10 * alpha + 1), rel=0.12)


def test_dirichlet_meets_a_minimum_that_redrawing_would_not_and_stays_skewed():
    clients = data.partition(CIFAR, "dirichlet", num_clients=100, alpha=0.1, min_examples=160)
    assert min(map(len, clients)) >= 160
    assert_each_example_once(CIFAR, clients)
    counts = histograms(CIFAR, clients)
    topped_up = counts[counts.sum(axis=1) == 160]
    assert len(topped_up) > 10
    assert (topped_up.max(axis=1) / 160).mean() > 0.6  # 0.15 if they were filled at random


def test_quantity_skews_sizes_and_not_labels():
    counts = histograms(CIFAR, data.partition(CIFAR, "quantity", num_clients=400, alpha=2.0))
    sizes = counts.sum(axis=1)
    assert sizes.std() / sizes.mean() == pytest.approx(2**-0.5, rel=0.15)
    np.testing.assert_allclose(counts[sizes.argmax()] / sizes.max(), 0.1, atol=0.06)


def test_natural_follows_the_ids(caplog):
    split = split_of([0, 1, 0, 1, 0, 1], client=[4, 0, 4, 2, 4, 0])
    clients = data.partition(split, "natural", num_clients=100)
    assert [client.tolist() for client in clients] == [[1, 5], [3], [0, 2, 4]]
    clients = data.partition(split, "natural", num_clients=100, min_examples=2)
    assert [client.tolist() for client in clients] == [[1, 5], [0, 2, 4]]
    assert "drops 1 of 3 clients" in caplog.text


@pytest.mark.parametrize(
    ("kind", "options", "advice"),
    [
        ("dirichelt", {}, "iid, classes, shards, dirichlet, quantity, natural"),
        *((kind, {"num_clients": 101}, "more clients than the 100") for kind in SYNTHETIC),
        ("iid", {"num_clients": 0}, "num_clients=0"),
        ("dirichlet", {"min_examples": 11}, "min_examples to 10"),
        ("dirichlet", {"alpha": 0.0}, "alpha=0.0"),
        ("quantity", {"alpha": float("nan")}, "alpha=nan"),
        ("classes", {"num_clients": 4}, "cannot hold all 10 classes"),
        ("classes", {"examples_per_class": 6}, "need 20 shards of 6 examples.*makes 10"),
        ("classes", {"examples_per_class": 2, "min_examples": 5}, "below partition.min_examples"),
        ("classes", {"examples_per_class": -1}, "examples_per_class=-1"),
        ("shards", {"classes_per_client": 0}, "classes_per_client=0"),
        ("shards", {"num_clients": 51}, "102 shards"),
        ("natural", {}, "client_train"),
    ],
)
def test_impossible_partitions_say_what_to_change(kind, options, advice):
    with pytest.raises(InputError, match=advice):
        data.partition(shuffled([10] * 10), kind, **{"num_clients": 10} | options)


def test_client_test_sets_have_the_clients_class_proportions():
    train, test = split_of([0, 0, 0, 1, 2, 2, 3, 3]), shuffled([50, 50, 8])
    clients = [np.array(c, int) for c in ([0, 1, 2, 3], [4, 5, 6], [7], [])]
    sets = data.client_test_sets(train, clients, test, size=20, seed=0)
    # The test split has no class 3, and too few of class 2.
    assert histograms(test, sets).tolist() == [[15, 5, 0], [0, 0, 20], [0, 0, 0], [0, 0, 0]]
    assert [len(set(indices)) for indices in sets] == [20, 8, 0, 0]
    assert (np.diff(test.y[sets[0]]) < 0).any()  # not sorted by class


def test_client_test_sets_follow_natural_ids():
    train = split_of([0, 1, 0, 1], client=[5, 0, 2, 0])
    test = split_of([0, 0, 1, 1], client=[2, 1, 0, 2])
    clients = data.partition(train, "natural", num_clients=0)
    sets = data.client_test_sets(train, clients, test, size=20, seed=0)
    assert [indices.tolist() for indices in sets] == [[2], [0, 3], []]


@pytest.mark.parametrize(
    ("size", "num_clients", "cause"),
    [
        (0, 2, "at least one example"),
        (100_001, 2, "limit of 100,000"),
        (10**9, 2, "limit of 100,000"),
        (100_000, 2000, "2,000 clients .* limit of 100,000,000 .* Lower it to 50,000"),
    ],
)
def test_client_test_sets_of_impossible_sizes_are_refused(size, num_clients, cause):
    clients = [np.array([0])] * num_clients
    with pytest.raises(InputError, match=f"evaluation.examples_per_client={size}.*{cause}"):
        data.client_test_sets(CIFAR, clients, CIFAR, size=size, seed=0)


def test_client_test_sets_of_the_largest_size():
    sets = data.client_test_sets(CIFAR, [np.array([0])], CIFAR, size=100_000, seed=0)
    assert [len(indices) for indices in sets] == [100_000]


def test_client_test_sets_are_the_released_ones():
    train, test = split_of([0, 0, 1, 2, 1, 1, 3]), split_of([0, 1, 1, 0, 3, 1, 0, 0])
    clients = [np.array(c, int) for c in ([0, 1, 2], [3], [4, 5, 6], [0])]
    sets = data.client_test_sets(train, clients, test, size=4, seed=5)
    assert [indices.tolist() for indices in sets] == [[0, 7, 1, 3], [], [2, 5, 1, 4], [0, 7, 6, 3]]


def test_client_test_sets_take_memory_for_their_examples_not_for_clients_times_classes():
    split = split_of(np.arange(21_000))
    clients = np.array_split(np.arange(21_000), 700)
    tracemalloc.start()
    data.client_test_sets(split, clients, split, size=10, seed=0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 700 * 21_000  # One byte for each pair would be more.
