import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from normfed import federated, linen, ops
from normfed.config import methods
from normfed.config.rules import Rules
from normfed.errors import InputError
from normfed.federated import policies
from tests.federated import toy

POLICIES = methods.REGISTRY["statistics.policy"]
OPTIONS = {
    "freeze": {"freeze_round": 3},
    "hybrid": {"hybrid_rate": 0.25},
    "hbn": {"hybrid_rate": 0.25},
}
SAMPLING = {"cohort_size": 5, "batch_size": 4, "epochs": 2}


@functools.cache
def federation(name, in_flight=1):
    policy = POLICIES[name](**OPTIONS.get(name, {}))
    return toy.federation(policy=policy, in_flight=in_flight)


@functools.cache
def three_rounds(name):
    return toy.train(federation(name), 3, **SAMPLING)


def forward(params, x, statistics, batch_share):
    """`toy.Net` written out. It normalizes with a blend of the batch's and given statistics."""
    seen = {}
    for name in toy.NORMS:
        x = x @ params[f"before_{name}"]["kernel"] + params[f"before_{name}"]["bias"][None]
        seen[name] = {"mean": x.mean(0), "var": x.var(0)}
        a = batch_share[name]
        mean, var = (a * seen[name][k] + (1 - a) * statistics[name][k] for k in ("mean", "var"))
        scale, bias = params[name]["scale"], params[name]["bias"]
        x = jnp.tanh((x - mean[None]) * (scale / jnp.sqrt(var + 1e-5))[None] + bias[None])
    return x @ params["BatchNorm_0"]["kernel"] + params["BatchNorm_0"]["bias"][None], seen


@jax.jit
def gradients(params, blend, statistics, x, y, example_weights):
    def loss(params, blend):
        logits, seen = forward(params, x, statistics, jax.tree.map(jax.nn.sigmoid, blend))
        return toy.cross_entropy(logits, y) @ example_weights, seen

    return jax.grad(loss, (0, 1), has_aux=True)(params, blend)


def blend(logit):
    return {name: np.full(4, logit, "f4") for name in toy.NORMS}


def measure(params, ids):
    """One training-mode pass over the union of these clients' examples."""
    x = toy.X[np.concatenate([toy.CLIENTS[i] for i in ids])]
    return jax.jit(forward)(params, x, toy.initial()["batch_stats"], blend(1.0))[1]


def pool(parts, weights):
    mean = toy.mean(parts, weights)
    for name, layer in mean.items():
        spread = [(part[name]["mean"] - layer["mean"]) ** 2 for part in parts]
        layer["var"] = layer["var"] + toy.mean(spread, weights)
    return mean


def move(old, new, keep=0.9):
    return toy.tree(lambda a, b: keep * a + (1 - keep) * b, old, new)


def reference(policy, rounds):
    """Every policy but sync, from its description. Returns the global and the clients' models."""
    start = toy.initial()
    params, statistics = start["params"], start["batch_stats"]
    slow, models, blends = statistics, {}, {}
    for round in range(1, rounds + 1):
        ids, weights = toy.cohort(round, 5)
        frozen = policy == "shared" or (policy == "freeze" and round >= 3)
        batch_moments, counts = [], []
        for client in ids:
            own = models.get(client, start)
            local = params | {n: own["params"][n] for n in toy.NORMS if policy == "fedbn"}
            running = own["batch_stats"] if policy in ("local", "fedbn") else statistics
            a = blends.get(client, blend(0)) if policy == "hybrid" else blend(-99 if frozen else 99)
            for rows in toy.batches(round, client, 4, 2):
                given = slow if policy == "hybrid" else statistics
                each = np.full(len(rows), 1 / len(rows))
                gradient, seen = gradients(local, a, given, toy.X[rows], toy.Y[rows], each)
                local, a = toy.tree(lambda p, g: p - toy.RATE * g, (local, a), gradient)
                running = move(running, seen)
                batch_moments.append(seen)
                counts.append(len(rows))
            models[client], blends[client] = {"params": local, "batch_stats": running}, a
        old_params, params = params, toy.mean([models[i]["params"] for i in ids], weights)
        running = [models[i]["batch_stats"] for i in ids]
        if policy == "pooled":
            statistics = pool(running, weights)
        elif policy == "shared":
            statistics = move(statistics, pool(batch_moments, np.divide(counts, sum(counts))))
        elif policy in ("recompute", "hybrid"):
            statistics = measure(params, ids)
            slow = move(slow, measure(old_params, ids), 0 if round == 1 else 0.75)
        elif not frozen:
            statistics = toy.mean(running, weights)
    return {"params": params, "batch_stats": statistics}, models


@pytest.mark.parametrize("name", ["average", "pooled", "recompute", "freeze", "shared", "hybrid"])
def test_global_model_equals_a_plain_loop(name):
    toy.assert_close(three_rounds(name)[0], reference(name, 3)[0], atol=1e-4)


def hbn_reference(rounds):
    """The authors' rule: a pass of its own measures the blended moments of one batch a client."""
    params, slow, blends = toy.initial()["params"], toy.initial()["batch_stats"], {}

    def measure_blended(round, ids):
        parts = []
        for client in ids:
            a = jax.tree.map(jax.nn.sigmoid, blends.get(client, blend(0)))
            _, seen = forward(params, toy.X[toy.batches(round, client, 4, 2)[0]], slow, a)
            parts.append({name: move(seen[name], slow[name], a[name]) for name in toy.NORMS})
        return pool(parts, np.full(len(ids), 1 / len(ids)))

    for round in range(1, rounds + 1):
        (ids, weights), models = toy.cohort(round, 5), []
        measured = measure_blended(round, ids)
        for client in ids:
            local, a = params, blends.get(client, blend(0))
            for rows in toy.batches(round, client, 4, 2):
                each = np.full(len(rows), 1 / len(rows))
                gradient, _ = gradients(local, a, slow, toy.X[rows], toy.Y[rows], each)
                local, a = toy.tree(lambda p, g: p - toy.RATE * g, (local, a), gradient)
            blends[client] = a
            models.append(local)
        params, slow = toy.mean(models, weights), move(slow, measured, 0.75)
    return {"params": params, "batch_stats": measure_blended(rounds, ids)}


def test_hbn_equals_a_plain_loop_of_its_authors_rule():
    toy.assert_close(three_rounds("hbn")[0], hbn_reference(3), atol=1e-4)


@pytest.mark.parametrize("name", ["local", "fedbn"])
def test_private_variables_follow_the_client(name):
    variables, state, population, _ = three_rounds(name)
    expected, models = reference(name, 3)
    assert state.clients.keys() == models.keys()

    def with_own(model):
        own = {n: model["params"][n] for n in toy.NORMS if name == "fedbn"}
        return {"params": expected["params"] | own, "batch_stats": model["batch_stats"]}

    for client, model in models.items():
        actual = federation(name).variables(state, population, client)
        toy.assert_close(actual, with_own(model), atol=1e-4)
    sizes = np.array([toy.SIZES[client] for client in models])
    toy.assert_close(variables, with_own(toy.mean(models.values(), sizes / sizes.sum())), atol=1e-4)


def test_a_client_that_never_trained_gets_the_mean_of_those_that_did():
    variables, state, population, report = toy.train(federation("local"), 1, **SAMPLING)
    stranger = min(set(range(7)) - set(report.clients))
    toy.assert_close(federation("local").variables(state, population, stranger), variables)
    toy.assert_close(variables, reference("average", 1)[0])


@pytest.mark.parametrize("name", ["pooled", "local", "recompute"])
def test_learns_the_same_weights_as_average(name):
    toy.assert_close(three_rounds(name)[0]["params"], three_rounds("average")[0]["params"])


def test_recompute_equals_flaxs_training_pass_over_the_union():
    variables, _, _, report = three_rounds("recompute")
    union = np.concatenate([toy.CLIENTS[i] for i in report.clients])
    zeros = toy.tree(np.zeros_like, variables["batch_stats"])
    _, new = toy.Net().apply(variables | {"batch_stats": zeros}, toy.X[union], True, mutable=True)
    toy.assert_close(variables["batch_stats"], toy.tree(lambda x: 10 * x, new["batch_stats"]))


@pytest.mark.slow
def test_sync_with_one_full_batch_step_is_a_centralized_step():
    variables, _, _, report = toy.train(federation("sync", 2), 1, cohort_size=5)
    union = np.concatenate([toy.CLIENTS[i] for i in report.clients])
    (_, new), gradient = toy.flax_gradient(toy.Net(), toy.initial(), toy.X[union], toy.Y[union])
    params = toy.tree(lambda p, g: p - toy.RATE * g, toy.initial()["params"], gradient)
    toy.assert_close(variables, {"params": params, **new})


def test_sync_joins_only_the_first_step():
    variables, *_ = toy.train(federation("sync"), 1, **SAMPLING)
    (ids, weights), start = toy.cohort(1, 5), toy.initial()
    steps = [toy.batches(1, client, 4, 2) for client in ids]

    def joint_loss(copies):
        """Each client runs its own copy of the weights; the moments span all their batches."""
        xs, seen = [toy.X[rows[0]] for rows in steps], {}
        for name in toy.NORMS:
            dense = [{"params": p[f"before_{name}"]} for p in copies]
            xs = [nn.Dense(4).apply(p, x) for p, x in zip(dense, xs, strict=True)]
            mean, var = jnp.concatenate(xs).mean(0), jnp.concatenate(xs).var(0)
            seen[name] = {"mean": mean, "var": var}
            xs = [(x - mean[None]) / jnp.sqrt(var + 1e-5)[None] for x in xs]
            xs = [
                jnp.tanh(x * p[name]["scale"][None] + p[name]["bias"][None])
                for x, p in zip(xs, copies, strict=True)
            ]
        losses = [
            toy.cross_entropy(nn.Dense(3).apply({"params": p["BatchNorm_0"]}, x), toy.Y[rows[0]])
            for p, x, rows in zip(copies, xs, steps, strict=True)
        ]
        return sum(w * loss.mean() for w, loss in zip(weights, losses, strict=True)), seen

    joint, seen = jax.jit(jax.grad(joint_loss, has_aux=True))([start["params"]] * 5)
    models = []
    for gradient, weight, rows in zip(joint, weights, steps, strict=True):
        params = toy.tree(lambda p, g, w=weight: p - toy.RATE * g / w, start["params"], gradient)
        local = {"params": params, "batch_stats": move(start["batch_stats"], seen)}
        for batch in rows[1:]:
            (_, new), gradient = toy.flax_gradient(toy.Net(), local, toy.X[batch], toy.Y[batch])
            local = {
                **new,
                "params": toy.tree(lambda p, g: p - toy.RATE * g, local["params"], gradient),
            }
        models.append(local)
    toy.assert_close(variables, toy.mean(models, weights), atol=1e-4)


def test_shared_with_one_step_makes_the_centralized_update_in_the_first_norm():
    variables, *_ = toy.train(federation("shared"), 1)
    (_, new), _ = toy.flax_gradient(toy.Net(), toy.initial(), toy.X, toy.Y)
    toy.assert_close(variables["batch_stats"]["alpha"], new["batch_stats"]["alpha"])


def test_per_client_state_is_the_same_vectorized():
    toy.assert_close(
        toy.train(federation("hybrid", 3), 3, **SAMPLING)[0], three_rounds("hybrid")[0]
    )


@pytest.mark.parametrize("order", [[0, 1], [1, 0]])
@pytest.mark.parametrize(("name", "variance"), [("average", 1), ("pooled", 4)])
def test_sizes_1_to_3_with_means_0_and_4(name, variance, order):
    clients = ops.Moments(*(jnp.array(x)[order, None] for x in ([0.25, 0.75], [0, 4.0], [1, 1.0])))
    clients = clients._replace(count=clients.count[:, 0])
    cohort = policies.Cohort(1, {("bn",): clients}, {}, {}, {}, {}, None)
    statistics, _ = POLICIES[name]().aggregate(cohort, ())
    np.testing.assert_allclose(statistics["bn",][1:], [[3], [variance]], rtol=1e-6)


def test_fedbn_without_a_norm_is_refused():
    with pytest.raises(InputError, match="plain FedAvg"):
        toy.federation("none", policy=policies.fedbn()).init(toy.initial("none"))


def test_fedbn_keeps_a_layer_norm_too():
    state = toy.federation("layer", policy=policies.fedbn()).init(toy.initial("layer"))
    assert set(state.initial_client.variables) == {
        ("params", layer, name) for layer in toy.NORMS for name in ("scale", "bias")
    }


@pytest.mark.parametrize("name", sorted(POLICIES.keys() - {"average", "fedbn"}))
def test_a_policy_for_statistics_needs_some(name):
    with pytest.raises(InputError, match="the model has none"):
        toy.federation("layer", policy=POLICIES[name](**OPTIONS.get(name, {})))


class Renormalized(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = linen.BatchRenorm(not train, momentum=0.9, ramp_steps=4)(nn.Dense(4)(x))
        return nn.Dense(3)(x)


def test_batch_renormalization_is_masked_and_averaged_or_refused():
    start = jax.device_get(Renormalized().init(jax.random.key(0), toy.X, True))
    model = federated.adapt(Renormalized(), start, (5,))
    federation = federated.Federation(model, federated.Algorithm(toy.RATE))
    variables, *_ = toy.train(federation, 2, start, **SAMPLING)
    toy.assert_close(variables, toy.fedavg(Renormalized(), start, 2, 5, 4, 2)[0], atol=1e-4)
    with pytest.raises(InputError, match="renormalization"):
        federated.Federation(model, federated.Algorithm(toy.RATE, policy=policies.shared()))


@pytest.mark.parametrize(
    ("policy", "round", "loss", "shortened"),
    [
        (policies.freeze(3), 3, 1.0, True),
        (policies.shared(), 1, 1.0, True),
        (policies.freeze(3), 3, 70.0, False),  # 0.1 * (30^2 + 40^2 + 0.1^2 + 2^2) is below 4 * 70.
        (policies.freeze(3), 2, 1.0, False),
        (policies.freeze(3, Rules(steady_freeze=False)), 3, 1.0, False),
        (policies.shared(Rules(steady_freeze=False)), 1, 1.0, False),
    ],
)
def test_only_an_unstable_step_on_constant_statistics_is_shortened(policy, round, loss, shortened):
    keys = [("params", *key.split("/")) for key in ("a/kernel", "a/bias", "b/bias", "c/bias")]
    params, gradient = (
        dict(zip(keys, np.float32(x), strict=True)) for x in ([6, 8, 5, 0], [30, 40, 0.1, 2])
    )
    found = policy.limit(gradient, policies.Descent(round, params, loss, 0.1))
    # The layer a may move by 4% of 10, b is within its bound, and c counts as of norm 1.
    expected = [2.4, 3.2, 0.1, 0.4] if shortened else [30, 40, 0.1, 2]
    np.testing.assert_allclose([found[key] for key in keys], expected, rtol=1e-6)


def test_a_policy_that_gives_one_value_for_all_channels_is_refused():
    def normalize(step, state):
        return step.batch._replace(mean=step.batch.mean.mean()), step.running

    with pytest.raises(InputError, match=r"shape \(\) for alpha.*axis= missing"):
        toy.train(toy.federation(policy=policies.Policy(normalize)), 1)
