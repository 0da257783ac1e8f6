import flax.linen as nn
import jax
import numpy as np
import optax
import pytest
from flax import traverse_util

from normfed import federated
from normfed.config.rules import Rules
from normfed.federated.algorithm import Tunable
from tests.federated import toy

SAMPLING = {"cohort_size": 3, "batch_size": 4, "epochs": 2}


def steps(optimizer, gradients, start=1.0):
    weights = np.float32([start, start])
    state = optimizer.init(weights)
    for gradient in gradients:
        update, state = optimizer.update(np.float32(gradient), state, weights)
        weights = weights + update
    return weights


@pytest.mark.parametrize("name", ["sgd", "momentum", "adam", "yogi", "adagrad"])
@pytest.mark.parametrize(
    ("epsilon", "from_epsilon", "v"), [(1e-3, True, 1e-6), (1e-6, True, 1e-12), (1e-6, False, 1e-6)]
)
def test_server_optimizers_follow_reddi_et_al(name, epsilon, from_epsilon, v):
    gradients = np.array([[0.002, -1.0], [0.001, 0.5], [-0.01, 0.01]])
    weights, m = 1.0, 0.0
    for g in gradients:
        m = {"sgd": g, "adagrad": g, "momentum": 0.9 * m + g}.get(name, 0.9 * m + 0.1 * g)
        v = {"adam": 0.99 * v + 0.01 * g**2, "yogi": v - 0.01 * g**2 * np.sign(v - g**2)}.get(
            name, v + g**2
        )
        weights -= 0.1 * (m if name in ("sgd", "momentum") else m / (np.sqrt(v) + epsilon))
    rules = Rules(second_moment_from_epsilon=from_epsilon)
    actual = steps(federated.server_optimizer(name, 0.1, epsilon=epsilon, rules=rules), gradients)
    np.testing.assert_allclose(actual, weights, rtol=1e-5)


def test_each_epsilon_of_a_shared_program_starts_its_own_second_moment():
    def make(numbers):
        optimizer = federated.server_optimizer("adam", 0.1, **numbers)
        return federated.Algorithm(toy.RATE, server_optimizer=optimizer)

    first = federated.Federation(toy.model(), Tunable(make, {"epsilon": 0.1}))
    for federation, expected in (first, 1e-2), (first.with_numbers({"epsilon": 1e-5}), 1e-10):
        second_moment = federation.init(toy.initial()).server.optimizer[0].nu
        np.testing.assert_allclose(second_moment["alpha"]["bias"], expected, rtol=1e-6)


def test_client_optimizer_clips_then_decays_then_accumulates():
    optimizer = federated.client_optimizer(0.1, momentum=0.5, weight_decay=0.1, clip_norm=1.0)
    # [3, 4] clips to [0.6, 0.8]; with decay the first step is [0.7, 0.9], to [0.93, 0.91].
    expected = [0.93 - 0.1 * (0.35 + 0.093), 0.91 - 0.1 * (0.45 + 0.091)]
    np.testing.assert_allclose(steps(optimizer, [[3, 4], [0, 0]]), expected, rtol=1e-6)


class InputNorm(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(2)(nn.BatchNorm(not train, momentum=0.0)(x))


def test_statistics_never_pass_through_the_server_optimizer():
    x, y = np.float32([[-0.1], [0.1], [0.1], [-0.1]]), np.int32([0, 1, 1, 0])
    start = InputNorm().init(jax.random.key(0), x, True)
    algorithm = federated.Algorithm(0.1, server_optimizer=federated.server_optimizer("adam", 0.1))
    federation = federated.Federation(federated.adapt(InputNorm(), start, (1,)), algorithm)
    population = federation.populate(x, y, [[0, 1], [2, 3]], probe_size=0)
    state, _ = federation.round(federation.init(start), population)
    var = federation.variables(state, population)["batch_stats"]["BatchNorm_0"]["var"]
    np.testing.assert_allclose(var, 0.01, rtol=1e-6)


def reference(rounds, mu=0.0, scaffold=False, server_momentum=0.0, rate=lambda done: toy.RATE):
    params = toy.initial("layer")["params"]
    zeros = toy.tree(np.zeros_like, params)
    controls, server_velocity = [zeros] * 7, zeros
    for round in range(1, rounds + 1):
        ids, weights = toy.cohort(round, 3)
        c = toy.mean(controls, np.divide(toy.SIZES, sum(toy.SIZES)))
        models = []
        for client in ids:
            local, velocity, raw = params, zeros, []
            for rows in toy.batches(round, client, 4, 2):
                _, g = toy.flax_gradient(
                    toy.Net("layer"), {"params": local}, toy.X[rows], toy.Y[rows]
                )
                raw.append(g)
                velocity = toy.tree(
                    lambda v, g, w, received, c, own: 0.5 * v + g + mu * (w - received) + c - own,
                    *(velocity, g, local, params, c, controls[client]),
                )
                local = toy.tree(lambda w, v, r=round: w - rate(r - 1) * v, local, velocity)
            if scaffold:
                controls[client] = toy.mean(raw, [1 / len(raw)] * len(raw))
            models.append(local)
        server_velocity = toy.tree(
            lambda v, new, old: server_momentum * v + new - old,
            *(server_velocity, toy.mean(models, weights), params),
        )
        params = toy.tree(np.add, params, server_velocity)
    return {"params": params}


def with_momentum(rate):
    return federated.client_optimizer(rate, momentum=0.5)


def test_scaffold_starts_as_fedavg_and_then_corrects_under_momentum():
    federation = toy.federation(
        "layer", client_optimizer=with_momentum, correction=federated.scaffold()
    )
    toy.assert_close(toy.train(federation, 1, **SAMPLING)[0], reference(1))
    toy.assert_close(
        toy.train(federation, 4, **SAMPLING)[0], reference(4, scaffold=True), atol=1e-4
    )


def test_fedprox_with_a_schedule_and_server_momentum():
    algorithm = federated.Algorithm(
        optax.exponential_decay(0.1, 1, 0.5),
        with_momentum,
        federated.server_optimizer("momentum", 1.0),
        correction=federated.fedprox(0.7),
    )
    model = federated.adapt(toy.Net("layer"), toy.initial("layer"), (5,))
    variables, *_ = toy.train(federated.Federation(model, algorithm), 3, **SAMPLING)
    expected = reference(3, mu=0.7, server_momentum=0.9, rate=lambda done: 0.1 * 0.5**done)
    toy.assert_close(variables, expected, atol=1e-4)


@pytest.mark.parametrize("side", ["client", "server"])
def test_labels_by_flaxs_paths_freeze_a_layer(side):
    start = toy.initial("layer")
    labels = traverse_util.path_aware_map(
        lambda path, _: "frozen" if path[0] == "before_alpha" else "trained", start["params"]
    )

    def optimizer(rate):
        return optax.multi_transform(
            {"frozen": optax.set_to_zero(), "trained": optax.sgd(rate)}, labels
        )

    options = (
        {"client_optimizer": optimizer} if side == "client" else {"server_optimizer": optimizer(1)}
    )
    # The labels also cover the norms, which under fedbn never reach the server.
    federation = toy.federation("layer", policy=federated.policies.fedbn(), **options)
    params = toy.train(federation, 1)[0]["params"]
    _, gradient = toy.flax_gradient(toy.Net("layer"), start, toy.X, toy.Y)
    expected = toy.tree(lambda p, g: p - toy.RATE * g, start["params"], gradient)
    toy.assert_close(params, expected | {"before_alpha": start["params"]["before_alpha"]})
