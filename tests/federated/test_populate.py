"""What `Federation.populate` accepts, and what it refuses."""

import numpy as np
import pytest

from normfed.errors import InputError
from normfed.federated import policies
from tests.federated import toy

SITE = np.array(["a"] * 7 + ["b"] * 17)
X, Y = toy.X[:24], toy.Y[:24]


@pytest.mark.parametrize(
    "select",
    [
        lambda mask: mask,
        lambda mask: mask.tolist(),
        np.flatnonzero,
        np.nonzero,
        np.argwhere,
        lambda mask: set(np.flatnonzero(mask)),
        lambda mask: np.flatnonzero(mask).astype(float),
    ],
)
def test_every_usual_way_to_select_examples_gives_the_same_clients(select):
    population = toy.federation().populate(X, Y.tolist(), [select(s == SITE) for s in "ab"])
    assert [client.tolist() for client in population.clients] == [[*range(7)], [*range(7, 24)]]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"x": {"image": X, "age": X[:2]}}, r"x\['age'\] has 2 examples"),
        ({"x": {}}, "x is an empty dict"),
        ({"y": {"label": X}}, "y is a dict"),
        ({"x": [[1.0], [1.0, 2.0]]}, "items of x differ in shape"),
        ({"y": Y[:5]}, "x has 24 examples, but y has 5"),
        ({"y": SITE}, "y must be an array of numbers"),
        ({"y": Y + 0.5}, "one integer label for each example"),
        ({"y": Y + 1}, "label 3, but the model has 3 outputs"),
        ({"y": Y - 1}, "label -1"),
        ({"clients": [[24]]}, "must index the examples, from 0 to 23, but it holds 24"),
        ({"clients": [[-1]]}, "holds -1"),
        ({"clients": [[0], [2**32]]}, r"clients\[1\] .* holds 4294967296"),
        ({"clients": [[0.5]]}, "holds 0.5"),
        ({"clients": [[True, False]]}, "mask of 2 values, for 24 examples"),
        ({"clients": np.arange(24) % 2}, "To split by owner"),
        ({"clients": {"a": [0], "b": [1]}}, "not a dict"),
        ({"clients": []}, "clients is empty"),
        ({"cohort_size": 8}, "cohort_size=8"),
        ({"epochs": 0}, "epochs=0"),
        ({"epochs": 1.5}, "epochs=1.5"),
        ({"epochs": 10**9}, "from 1 to 10,000"),
        ({"batch_size": -1}, "batch_size=-1"),
        ({"last_batch": "drop"}, "last_batch='drop' is not one of: even, short"),
        ({"seed": -1}, "seed=-1"),
        ({"probe_size": -1}, "probe_size=-1"),
    ],
)
def test_what_does_not_fit_is_refused_with_its_cause(arguments, message):
    with pytest.raises(InputError, match=message):
        toy.federation().populate(**{"x": X, "y": Y, "clients": [range(24)]} | arguments)


@pytest.mark.parametrize(
    ("policy", "options"),
    [
        (policies.average(), {"batch_size": 1}),
        (policies.average(), {"clients": [[0], [1]], "batch_size": 16}),
        (policies.fedbn(), {"batch_size": 1}),
        (policies.freeze(2), {"batch_size": 1}),
        (policies.sync(), {"batch_size": 1}),
    ],
)
def test_batch_norm_over_a_single_value_is_refused(policy, options):
    with pytest.raises(InputError, match="batch size of 1, the batch norm alpha"):
        toy.federation(policy=policy).populate(X, Y, **{"clients": [[0, 1], [2]]} | options)


@pytest.mark.parametrize(
    ("norm", "policy", "options"),
    [
        ("layer", policies.average(), {}),
        ("batch", policies.average(), {"check_batches": False}),
        ("batch", policies.shared(), {}),
        ("batch", policies.hybrid(), {}),
        ("batch", policies.hbn(), {}),
        ("batch", policies.freeze(1), {}),
        ("batch", policies.sync(), {"max_steps": 1}),
    ],
)
def test_batches_of_one_are_taken_where_no_norm_erases_them(norm, policy, options):
    federation = toy.federation(norm, policy=policy)
    assert federation.populate(X, Y, [[0, 1], [2]], batch_size=1, **options).layout.widths == (1,)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("skip", [0, 1, 2, 3])  # At most one of these starts on a 64-byte boundary.
def test_cpu_devices_share_one_copy_of_the_examples(dtype, skip):
    x = np.arange(50_100, dtype=dtype)[skip : skip + 50_000].reshape(-1, 5)
    placed = toy.federation(devices=4).populate(x, np.zeros(len(x), int), [[0]]).examples.x
    assert len({shard.data.unsafe_buffer_pointer() for shard in placed.addressable_shards}) == 1
    np.testing.assert_array_equal(placed, [x] * 4)
