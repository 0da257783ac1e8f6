import functools

import jax
import numpy as np
import pytest

from normfed import federated
from normfed.federated import policies
from tests.federated import toy


@functools.partial(jax.jit, static_argnums=3)
def flax_score(variables, x, y, train):
    logits, _ = toy.Net().apply(variables, x, train, mutable=True)
    return toy.cross_entropy(logits, y).mean(), (logits.argmax(-1) == y).mean()


def expected(variables, rows, train=False):
    loss, accuracy = map(float, flax_score(variables, toy.X[rows], toy.Y[rows], train))
    return pytest.approx({"loss": loss, "accuracy": accuracy}, rel=1e-5)


@pytest.mark.parametrize(("devices", "batch_size"), [(1, 5), (3, 2), (4, 64)])
def test_every_example_is_scored_once(devices, batch_size):
    evaluator = federated.Evaluator(toy.federation(devices=devices), batch_size)
    score = evaluator.metrics(toy.initial(), evaluator.place(toy.X, toy.Y))
    assert score == expected(toy.initial(), np.arange(52))


def test_batch_statistics_ignore_the_padding():
    evaluator = federated.Evaluator(toy.federation(), 64)
    score = evaluator.metrics(toy.initial(), evaluator.place(toy.X, toy.Y), batch_statistics=True)
    assert score == expected(toy.initial(), np.arange(52), train=True)


def test_files_sorted_by_class_are_shuffled_before_batch_statistics():
    y = np.repeat([0, 1], 128).astype("i4")
    x = np.tile(2.0 * y[:, None] - 1, 5).astype("f4")
    # Every unit passes on the sign of the input, which a batch of one class would erase.
    variables = toy.tree(lambda leaf: np.full_like(leaf, leaf.ndim - 1), toy.initial())
    for name in toy.NORMS:
        variables["params"][name]["scale"][:] = 1
    variables["params"]["BatchNorm_0"]["kernel"][:] = [-1, 1, 0]
    evaluator = federated.Evaluator(toy.federation(), 32)
    score = evaluator.metrics(variables, evaluator.place(x, y), batch_statistics=True)
    assert score["accuracy"] == 1


def test_no_test_batch_is_left_with_a_few_examples_for_its_statistics():
    evaluator = federated.Evaluator(toy.federation(), 51)
    score = evaluator.metrics(toy.initial(), evaluator.place(toy.X, toy.Y), batch_statistics=True)
    halves = np.split(np.random.default_rng(0).permutation(52), 2)
    losses = [flax_score(toy.initial(), toy.X[rows], toy.Y[rows], True)[0] for rows in halves]
    assert score["loss"] == pytest.approx(np.mean(losses), rel=1e-5)


@pytest.mark.slow
def test_each_client_is_scored_with_its_own_variables():
    federation = toy.federation(policy=policies.fedbn())
    variables, state, population, _ = toy.train(federation, 1, cohort_size=4, batch_size=4)
    evaluator = federated.Evaluator(federation, 4)
    test_sets = {client: toy.CLIENTS[client] for client in (6, 0, 1, 2, 3, 4, 5)}
    scores = evaluator.client_metrics(variables, state, evaluator.place(toy.X, toy.Y), test_sets)
    own = [
        expected(federation.variables(state, population, i), rows) for i, rows in test_sets.items()
    ]
    assert scores == own


def test_a_batch_size_above_the_number_of_examples_costs_nothing(caplog):
    evaluator = federated.Evaluator(toy.federation(), 10**9)
    with jax.log_compiles():
        score = evaluator.metrics(toy.initial(), evaluator.place(toy.X, toy.Y))
    assert score == expected(toy.initial(), np.arange(52))
    assert "int32[2,32,56]" in caplog.text  # Two devices, with 32 rows of a head and 52 examples.


def test_small_splits_share_one_shape_and_their_padding_is_not_scored():
    evaluator = federated.Evaluator(toy.federation(), 8)
    placed = {size: evaluator.place(toy.X[:size], toy.Y[:size]) for size in (3, 20, 52)}
    assert len({held.examples.x.shape for held in placed.values()}) == 1
    for size, held in placed.items():
        assert evaluator.metrics(toy.initial(), held) == expected(toy.initial(), np.arange(size))
