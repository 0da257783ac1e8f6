import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from normfed import diagnostics, federated, ops
from normfed.federated import policies
from tests.federated import toy


def layer(kernel, bias):
    return {"kernel": jnp.array(kernel, float), "bias": jnp.array(bias, float)}


def test_weight_norms():
    norms = diagnostics.weight_norms(
        layer([3, 4], [12]), layer([3, 1], [8]), layer([1, 2], [11]), 0.5
    )
    expected = {
        "weight_norm": 5,
        "bias_norm": 12,
        "update_norm": 5,
        "init_distance": 3,
        "effective_learning_rate": 0.5 / 169,
    }
    assert jax.tree.map(float, norms) == pytest.approx(expected)


def test_every_parameter_of_a_layer_counts():
    before = layer([3, 4], [0]) | {"lora_a": jnp.array([1.0])}
    after = before | {"lora_a": jnp.array([12.0])}
    norms = diagnostics.weight_norms(after, before, before, 1.69)
    assert (norms["update_norm"], norms["init_distance"], norms["weight_norm"]) == (11, 11, 13)
    assert norms["effective_learning_rate"] == pytest.approx(0.01)
    assert diagnostics.step_terms(before, before, after)["growth_inner"] == 2 * (9 + 16 + 12)


def test_step_terms():
    terms = diagnostics.step_terms(layer([3], [4]), layer([2], [0]), layer([-1], [2]))
    expected = {"gradient_cosine": 0.6, "growth_inner": 10, "growth_square": 5}  # 40 - 25 in all
    assert jax.tree.map(float, terms) == pytest.approx(expected)


def test_share():
    shares = diagnostics.share(jnp.array([9.0, 1.0, 5.0]), jnp.array([0.25, 0.75, 0.0]))
    np.testing.assert_allclose(shares, [0.75, 0.25, 0])


def test_covariate_shift():
    clients = ops.Moments(None, jnp.array([[0.0], [4.0]]), jnp.array([[1.0], [49.0]]))
    means, deviations = diagnostics.covariate_shift(clients, jnp.array([0.5, 0.5]))
    np.testing.assert_allclose([means, deviations], [[2 / 5, 2 / 5], [3 / 5, 3 / 5]], rtol=1e-6)


def test_statistics_gap():
    aggregated, true = (ops.Moments(1, *jnp.array(x)) for x in ([[1, 1], [1, 1]], [[4, 4], [4, 4]]))
    np.testing.assert_allclose(diagnostics.statistics_gap(aggregated, true), [3 / 2, 1 / 2])


class Line(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(1, kernel_init=nn.initializers.ones, name="line")(x)
        return nn.BatchNorm(not train, momentum=0.0, name="norm")(x) * jnp.array([[1.0, -1.0]])


@pytest.mark.slow
def test_a_probe_tells_different_data_from_different_models():
    """At learning rate 0 the models stay equal. The data has means 0 and 4, variances 1."""
    x, y = np.float32([[-1], [1], [3], [5], [3], [5], [3], [5]]), np.zeros(8, "i4")
    start = Line().init(jax.random.key(0), x, True)
    federation = federated.Federation(
        federated.adapt(Line(), start, (1,)), federated.Algorithm(0.0)
    )
    population = federation.populate(x, y, [np.arange(2), np.arange(2, 8)])
    _, report = federation.round(federation.init(start), population, diagnose=True)
    expected = {
        ("own_mean_shift", "line"): [3, 1],
        ("own_std_shift", "line"): [0, 0],
        ("probe_mean_shift", "line"): [0, 0],
        ("probe_std_shift", "line"): [0, 0],
        ("weight_share", "line"): [0.25, 0.75],
        ("update_share", "line"): [0, 0],
        ("statistics_mean_gap", "norm"): 0,
        ("statistics_std_gap", "norm"): 0.5,  # averaging gives deviation 1, where 2 is true
    }
    for (metric, name), value in expected.items():
        np.testing.assert_allclose(
            report.diagnostics[metric][name], value, atol=1e-5, err_msg=metric
        )


@pytest.mark.parametrize(
    ("policy", "on_the_probe", "on_own_data"),
    [
        # Each client subtracts its own mean, so its own data looks alike and the probe does not.
        (policies.average(), 1.5 / 3.25**0.5, 0),
        (policies.local(), 1.5 / 3.25**0.5, 0),
        # All clients subtract the same mean, so it is the other way round.
        (policies.freeze(1), 0, 1.5),
        (policies.shared(), 0, 1.5),
    ],
    ids=["average", "local", "freeze", "shared"],
)
def test_shift_is_measured_with_the_statistics_that_a_client_uses(
    policy, on_the_probe, on_own_data
):
    """The clients have means 0 and 3 and variance 1, so the probe batch has variance 3.25."""
    x, y = np.float32([[-1], [1], [2], [4]]), np.zeros(4, "i4")
    start = Line().init(jax.random.key(0), x, True)
    algorithm = federated.Algorithm(0.0, policy=policy)
    federation = federated.Federation(federated.adapt(Line(), start, (1,)), algorithm)
    population = federation.populate(x, y, [[0, 1], [2, 3]])
    _, report = federation.round(federation.init(start), population, diagnose=True)
    shifts = [report.diagnostics[f"{data}_mean_shift"]["norm"] for data in ("probe", "own")]
    np.testing.assert_allclose(shifts, [[on_the_probe] * 2, [on_own_data] * 2], atol=1e-4)


@pytest.fixture(scope="module")
def federation():
    return toy.federation()


SAMPLING = {"cohort_size": 5, "batch_size": 8, "epochs": 2}


def test_the_round_measures_what_a_plain_loop_gives(federation):
    *_, report = toy.train(federation, 2, diagnose=True, **SAMPLING)
    received = toy.fedavg(toy.Net(), toy.initial(), 1, 5, 8, 2)[0]
    _, models, _ = toy.fedavg(toy.Net(), toy.initial(), 2, 5, 8, 2)

    def vector(variables, name):
        return np.concatenate([x.ravel() for x in jax.tree.leaves(variables["params"][name])])

    def measured(metric, name="before_alpha"):
        return report.diagnostics[metric][name]

    for name in ("before_alpha", "BatchNorm_0"):
        after = np.array([vector(model, name) for model in models])
        for metric, origin in [("update_norm", received), ("init_distance", toy.initial())]:
            distances = np.linalg.norm(after - vector(origin, name), axis=1)
            np.testing.assert_allclose(measured(metric, name), distances, rtol=1e-3)
        growth = (after**2).sum(1) - (vector(received, name) ** 2).sum()
        total = measured("growth_inner", name) + measured("growth_square", name)
        np.testing.assert_allclose(total, growth, atol=1e-4)

    # The lemma holds in front of a norm, up to epsilon, and nowhere else.
    assert np.median(np.abs(measured("gradient_cosine"))) < 1e-3
    assert np.median(np.abs(measured("gradient_cosine", "BatchNorm_0"))) > 0.03

    # The probe is all 52 examples here.
    first = [model["params"]["before_alpha"] for model in models]
    outputs = np.array([toy.X @ p["kernel"] + p["bias"] for p in first])
    weights = toy.cohort(2, 5)[1]
    apart = ((outputs.mean(1) - weights @ outputs.mean(1)) ** 2).mean(1)
    shift = np.sqrt(apart / (weights @ outputs.var(1)).mean())
    np.testing.assert_allclose(measured("probe_mean_shift"), shift, rtol=1e-2)


def test_diagnostics_change_no_bit_of_the_result(federation):
    with_them, without = (toy.train(federation, 3, diagnose=on, **SAMPLING) for on in (True, False))
    jax.tree.map(np.testing.assert_array_equal, with_them[0], without[0])
    assert "gradient_cosine" not in without[3].diagnostics
