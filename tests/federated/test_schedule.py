import numpy as np
import pytest

from normfed.federated.parallel import schedule
from normfed.federated.parallel.schedule import Batching


def test_cohorts_depend_on_seed_and_round_and_reach_everyone():
    cohorts = [schedule.sample_cohort(0, round, 20, 5).tolist() for round in range(1, 60)]
    assert all(len(set(cohort)) == 5 for cohort in cohorts)
    assert set(np.concatenate(cohorts)) == set(range(20))
    assert schedule.sample_cohort(0, 1, 20, 5).tolist() == cohorts[0]
    assert schedule.sample_cohort(1, 1, 20, 5).tolist() != cohorts[0]


def test_each_epoch_has_every_example_once_in_a_new_order():
    examples = np.arange(100, 110)
    epochs = schedule.client_batches(0, 1, 7, examples, Batching(4, 2, even=False)).reshape(2, 12)
    for epoch in epochs:
        assert sorted(epoch[:10]) == examples.tolist()
        assert epoch[10:].tolist() == [-1, -1]
    assert epochs[0].tolist() != epochs[1].tolist()


def test_seed_round_and_client_each_change_the_order():
    keys = [(0, 1, 0), (1, 1, 0), (0, 2, 0), (0, 1, 1)]
    assert (
        len({schedule.client_batches(*key, np.arange(30), Batching(8)).tobytes() for key in keys})
        == 4
    )


def test_an_empty_client_has_no_batches():
    assert schedule.client_batches(0, 1, 0, np.arange(0), Batching(4, 3)).shape == (0, 4)


@pytest.mark.parametrize(
    ("size", "batch_size", "expected"),
    [(18, 16, [9, 9]), (10, 4, [4, 3, 3]), (8, 4, [4, 4]), (3, 2, [2, 1]), (1, 16, [1])],
)
def test_even_batches_are_as_many_and_differ_by_one_at_most(size, batch_size, expected):
    even, short = (
        schedule.client_batches(0, 1, 0, np.arange(size), Batching(batch_size, 2, even=even))
        for even in (True, False)
    )
    assert even.shape == short.shape
    assert (even >= 0).tolist() == [[i < n for i in range(batch_size)] for n in 2 * expected]
    assert even[even >= 0].tolist() == short[short >= 0].tolist()
