import flax.linen as nn
import jax
import numpy as np
import pytest

from normfed import federated
from normfed.errors import InputError
from tests.federated import toy

DECAY = 0.6


def weighted_mean(models):
    weights = DECAY ** np.arange(len(models))[::-1]
    return toy.mean(models, weights / weights.sum())


def test_the_average_is_that_of_a_plain_loop_and_has_its_own_statistics():
    federation = toy.federation(average_decay=DECAY)
    final, state, population, _ = toy.train(federation, 3, cohort_size=4, batch_size=4)
    models = [toy.fedavg(toy.Net(), toy.initial(), n, 4, 4, 1)[0] for n in (1, 2, 3)]
    toy.assert_close(final, models[-1])  # Training has not seen the average.
    averaged = federation.averaged_variables(state, population)
    toy.assert_close(averaged["params"], weighted_mean(models)["params"])

    # Flax's own pass over the last cohort's examples moves the statistics a tenth of the way.
    x = toy.X[np.concatenate([toy.CLIENTS[i] for i in toy.cohort(3, 4)[0]])]
    zeros = toy.tree(np.zeros_like, averaged["batch_stats"])
    _, moved = toy.Net().apply({**averaged, "batch_stats": zeros}, x, True, mutable="batch_stats")
    toy.assert_close(averaged["batch_stats"], toy.tree(lambda s: 10 * s, moved["batch_stats"]))


def test_weights_that_train_with_frozen_statistics_keep_them():
    federation = toy.federation(average_decay=DECAY, policy=federated.policies.freeze(1))
    _, state, population, _ = toy.train(federation, 2, cohort_size=4, batch_size=4)
    averaged = federation.averaged_variables(state, population)
    toy.assert_close(averaged["batch_stats"], toy.initial()["batch_stats"])


def test_a_decay_of_one_is_refused():
    with pytest.raises(InputError, match="average_decay=1"):
        toy.federation(average_decay=1)


class Deep(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        for _ in range(10):
            x = x + nn.tanh(nn.BatchNorm(not train, momentum=0)(nn.Dense(5)(x)))
        return nn.Dense(3)(x)


def test_a_deep_models_true_statistics_take_one_pass_and_are_flaxs(monkeypatch):
    monkeypatch.setattr("normfed.federated.round.true_statistics", None)
    variables = jax.jit(Deep().init, static_argnums=2)(jax.random.key(0), toy.X, True)
    model = federated.adapt(Deep(), variables, (5,), check_padding=False)
    federation = federated.Federation(model, federated.Algorithm(0.1), devices=jax.devices()[:2])
    # Seven clients of one to four batches leave a slot empty, and most batches padded.
    population = federation.populate(toy.X, toy.Y, toy.CLIENTS, batch_size=4, epochs=2)
    state = federation.init(variables)._replace(round=1)
    measured = federation.with_true_statistics(variables, state, population)
    _, expected = Deep().apply(variables, toy.X, True, mutable="batch_stats")
    toy.assert_close(measured["batch_stats"], expected["batch_stats"])
