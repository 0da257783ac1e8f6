"""Adapting to a new client, on a model whose weights are set by hand."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from normfed import federated, tasks
from normfed.federated.adaptation import Adapter, NewClient, Tuning

MEAN, VAR = (("batch_stats", "first", name) for name in ("mean", "var"))
KERNEL, BIAS = (("params", "head", name) for name in ("kernel", "bias"))


class Net(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.BatchNorm(not train, epsilon=0.0, name="first")(x)
        return nn.Dense(4, name="head")(nn.BatchNorm(not train, epsilon=0.0, name="second")(x))


def examples(labels):
    """Class k lies along axis k. Over all four, each feature has mean 0 and variance 1."""
    labels = np.array(labels)
    noise = np.random.default_rng(0).normal(0, 0.5, (len(labels), 4))
    return (2 * np.eye(4)[labels] - 0.5 + noise).astype("f4"), labels.astype("i4")


@pytest.fixture(scope="module")
def adapter_and_variables():
    variables = Net().init(jax.random.key(0), np.ones((2, 4), "f4"), False)
    model = federated.adapt(Net(), variables, (4,), check_padding=False)
    federation = federated.Federation(model, federated.Algorithm(0.1, trainable="head"))
    flat = jax.device_get(model.flatten(variables)) | {KERNEL: 2 * np.eye(4, dtype="f4")}
    return Adapter(federation, tasks.classification()), flat


@pytest.mark.parametrize("scale, offset", [(0.3, 0), (1, np.array([4, 0, -2, 0], "f4"))])
@pytest.mark.parametrize("count", [20, 150])
def test_a_shift_of_features_is_undone_at_the_first_norm(
    adapter_and_variables, scale, offset, count
):
    adapter, variables = adapter_and_variables
    x = examples(np.arange(count) % 4)[0] * scale + offset
    adapted = adapter.with_statistics(variables, NewClient(x))
    np.testing.assert_allclose(adapted[MEAN], x.mean(0, dtype="f8"), atol=1e-5)
    np.testing.assert_allclose(adapted[VAR], x.var(0, dtype="f8"), rtol=1e-4)
    assert all((adapted[key] == variables[key]).all() for key in variables.keys() - {MEAN, VAR})


@pytest.mark.parametrize("classes", [1, 2])
@pytest.mark.parametrize("count", [1, 4, 16, 200])
def test_a_client_with_few_classes_keeps_the_statistics(adapter_and_variables, classes, count):
    adapter, variables = adapter_and_variables
    x, _ = examples(np.arange(count) % classes)
    assert adapter.with_statistics(variables, NewClient(x)) is variables
    plain = adapter.with_statistics(variables, NewClient(x), always=True)
    np.testing.assert_allclose(plain[MEAN], x.mean(0, dtype="f8"), atol=1e-5)


def test_statistics_that_trained_as_constants_are_not_judged_by_their_distance(
    adapter_and_variables,
):
    adapter, variables = adapter_and_variables
    # The head has learned to take off what the stored means no longer do.
    drifted = variables | {
        MEAN: np.array([-6, 0, 0, 0], "f4"),
        BIAS: np.array([-12, 0, 0, 0], "f4"),
    }
    client = NewClient(examples([0] * 64)[0])
    assert adapter.with_statistics(drifted, client) is not drifted
    assert adapter.with_statistics(drifted, client, frozen=True) is drifted


def test_tuning_is_sgd_on_the_trainable_parameters(adapter_and_variables):
    adapter, variables = adapter_and_variables
    x, y = examples([0, 1, 2, 3, 1])
    y = (y + 1) % 4
    tuned = adapter.tuned(variables, NewClient(x, y), Tuning(3, 8, "sgd", 0.1, 0.5))

    inputs, weights, velocity = np.c_[x, np.ones(5)], np.r_[2 * np.eye(4), np.zeros((1, 4))], 0
    for _ in range(3):
        predicted = np.exp(inputs @ weights)
        errors = predicted / predicted.sum(1, keepdims=True) - np.eye(4)[y]
        velocity = 0.5 * velocity + inputs.T @ errors / 5
        weights = weights - 0.1 * velocity
    np.testing.assert_allclose(np.r_[tuned[KERNEL], [tuned[BIAS]]], weights, atol=1e-5)
    assert all((tuned[key] == variables[key]).all() for key in variables.keys() - {KERNEL, BIAS})


def test_steps_are_kept_although_they_harm_the_first_batch(adapter_and_variables):
    adapter, variables = adapter_and_variables
    x, y = examples([0] * 6)
    y[np.random.default_rng(0).permutation(6)[1:]] = 1  # Only the first keeps its class.
    tuned = adapter.tuned(variables, NewClient(x, y), Tuning(6, 1, "sgd", 0.1, 0.0))
    assert tuned[BIAS][1] > 0.1 > -0.1 > tuned[BIAS][0]


def test_steps_that_overflow_are_not_kept(adapter_and_variables):
    adapter, variables = adapter_and_variables
    client = NewClient(*examples([0, 1, 2]))
    assert adapter.tuned(variables, client, Tuning(3, 8, "sgd", np.inf, 0.0)) is variables


def test_clients_of_any_size_share_the_programs(adapter_and_variables):
    adapter, variables = adapter_and_variables

    def adapt(count):
        client = NewClient(*examples(np.arange(count) % 4), id=count)
        adapted = adapter.with_statistics(variables, client, always=True)
        adapter.with_statistics(adapted, client)
        adapter.tuned(adapted, client, Tuning(2, 8, "sgd", 1 / count, 0.0))
        return adapter._measure._cache_size(), adapter._step._cache_size()

    assert adapt(5) == adapt(70) == adapt(700)
