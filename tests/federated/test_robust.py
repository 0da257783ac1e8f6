"""Robust aggregators and faulty clients, against NumPy."""

import jax
import numpy as np
import pytest
import scipy.optimize
import scipy.stats
from jax.flatten_util import ravel_pytree

from normfed import federated, ops
from normfed.errors import InputError
from normfed.federated import aggregators, attacks, policies
from normfed.federated.parallel import memory, schedule
from tests.federated import toy

SAMPLING = {"cohort_size": 5, "batch_size": 16}


def krum(rows, faulty=1):
    distances = np.sort(((rows[:, None] - rows) ** 2).sum(-1), 1)[:, 1:]
    return rows[distances[:, : max(len(rows) - faulty - 2, 1)].sum(1).argmin()]


def geometric_median(rows):
    def cost(point):
        return np.linalg.norm(rows - point, axis=1).sum()

    return scipy.optimize.minimize(cost, rows.mean(0), tol=1e-10).x


REFERENCES = {
    "median": lambda rows: np.median(rows, 0),
    "trimmed_mean": lambda rows: scipy.stats.trim_mean(rows, 1.01 / len(rows)),
    "krum": krum,
    "geometric_median": geometric_median,
}


def apply(name, updates, means, variances, present):
    """Returns the update, and the statistics as the policies average and pooled would set them."""

    @jax.jit
    def run(updates, means, variances, weights):
        upload = federated.Upload({"w": updates}, {"n": ops.Moments(weights, means, variances)}, {})
        previous = {"n": ops.Moments(1.0, np.full(3, 0.5, "f4"), np.full(3, 2, "f4"))}
        clients = np.arange(len(weights))
        received = federated.Received(upload, weights, 1, jax.random.key(0), clients, previous)
        return getattr(aggregators, name)(1).apply(received, ())[0]

    upload = run(updates, means, variances, present / np.float32(present.sum()))
    _, mean, var = jax.device_get(upload.statistics["n"])
    return upload.update["w"], mean.mean(0), var.mean(0), var.mean(0) + mean.var(0)


@pytest.mark.parametrize("count", [4, 7])
@pytest.mark.parametrize("name", REFERENCES)
def test_a_rule_is_numpys_on_the_valid_uploads(name, count):
    rng = np.random.default_rng(count)
    updates, means = 1e-3 * rng.normal(size=(10, 6)), rng.normal(size=(10, 3))
    variances = rng.uniform(1, 3, (10, 3))
    valid, others = np.split(rng.permutation(10), [count])
    valid, present = np.sort(valid), np.arange(10) != others[0]
    present[others[3:]] = False
    updates[others[1], 0], variances[others[2], 1] = np.nan, -1
    update, mean, var, pooled = apply(name, updates, means, variances, present)

    rule = REFERENCES[name]
    np.testing.assert_allclose(update, 1e-3 * rule(1e3 * updates[valid]), atol=2e-6)
    # The deviation before the round is the root of two.
    both = rule(np.hstack([means[valid] / 2**0.5, variances[valid] / 2]))
    np.testing.assert_allclose([mean, var], [both[:3] * 2**0.5, both[3:] * 2], atol=5e-3)
    np.testing.assert_allclose(pooled - var, rule((means[valid] - mean) ** 2), atol=5e-3)


@pytest.mark.parametrize("name", REFERENCES)
def test_one_huge_upload_moves_nothing_far_and_no_valid_upload_moves_nothing(name):
    rng = np.random.default_rng(0)
    parts = [rng.uniform(1, 2, (6, n)).astype("f4") for n in (6, 3, 3)]
    for part in parts:
        part[2] = 3e38
    assert all(((x >= 1) & (x <= 3)).all() for x in apply(name, *parts, np.ones(6, bool)))
    parts[0][:] = np.inf
    found = [float(x.max()) for x in apply(name, *parts, np.ones(6, bool))]
    assert found == [0, 0.5, 2, 2]


def local_models():
    return toy.fedavg(toy.Net(), toy.initial(), 1, 5, 16, 1)[1]


@pytest.mark.slow
@pytest.mark.parametrize(("devices", "in_flight"), [(4, 1), (2, 2)])
@pytest.mark.parametrize("name", REFERENCES)
def test_a_round_with_empty_slots_and_a_client_that_sends_nan(name, devices, in_flight):
    options = {"attack": attacks.nan("statistics"), "faulty_fraction": 0.15}
    federation = toy.federation(
        devices=devices, in_flight=in_flight, aggregator=getattr(aggregators, name)(1), **options
    )
    variables, _, population, _ = toy.train(federation, 1, **SAMPLING)
    honest = [
        m
        for m, i in zip(local_models(), toy.cohort(1, 5)[0], strict=True)
        if i not in population.faulty
    ]
    assert len(honest) == 4
    for part in "params", "batch_stats":
        rows = np.array([ravel_pytree(model[part])[0] for model in honest], float)
        toy.assert_close(ravel_pytree(variables[part])[0], REFERENCES[name](rows), atol=3e-4)


@pytest.mark.parametrize(
    ("attack", "target", "forge"),
    [
        (attacks.sign_flip, "both", lambda honest: -honest.mean(0)),
        (attacks.alie, "weights", lambda honest: honest.mean(0) + 1.5 * honest.std(0)),
        (attacks.sign_flip, "statistics", lambda honest: -honest.mean(0)),
    ],
)
def test_the_mean_of_forged_uploads(attack, target, forge):
    federation = toy.federation(attack=attack(target), faulty_fraction=0.3)
    variables, _, population, report = toy.train(federation, 1, **SAMPLING)
    ids, weights = toy.cohort(1, 5)
    faulty = np.isin(ids, population.faulty)
    assert len(population.faulty) == 2 and faulty.any()

    def expected(path, start, *models):
        is_weight, sent = path[0].key == "params", np.array(models)
        origin = start if is_weight else 0
        if (
            (target != "statistics")
            if is_weight
            else (target != "weights" and path[-1].key == "mean")
        ):
            sent[faulty] = origin + forge(sent[~faulty] - origin)
        return np.tensordot(weights, sent, 1)

    toy.assert_close(variables, jax.tree.map_with_path(expected, toy.initial(), *local_models()))
    if target == "both":
        toy.assert_close(report.diagnostics["upload_cosine"]["before_beta"][faulty].mean(), -1)
        distances = report.diagnostics["upload_mean_distance"]["alpha"]
        toy.assert_close(np.mean(distances[~faulty] ** 2), 1)


@pytest.mark.slow
def test_only_the_faulty_clients_train_on_flipped_labels(monkeypatch):
    federation = toy.federation(attack=attacks.label_flip(3, "both"), faulty_fraction=0.3)
    variables, _, population, _ = toy.train(federation, 1, **SAMPLING)
    flipped = np.isin(
        np.arange(len(toy.Y)), np.concatenate([toy.CLIENTS[i] for i in population.faulty])
    )
    monkeypatch.setattr(toy, "Y", np.where(flipped, 2 - toy.Y, toy.Y))
    toy.assert_close(variables, toy.fedavg(toy.Net(), toy.initial(), 1, 5, 16, 1)[0])


@pytest.mark.slow
def test_a_client_whose_training_is_not_finite_keeps_its_old_state():
    federation = toy.federation(aggregator=aggregators.median(), policy=policies.fedbn())
    x = np.where(np.isin(np.arange(len(toy.X)), toy.CLIENTS[2])[:, None], np.nan, toy.X)
    population = federation.populate(x, toy.Y, toy.CLIENTS, probe_size=0)
    state, report = federation.round(federation.init(toy.initial()), population)
    assert report.server_finite and set(state.clients) == {0, 1, 3, 4, 5, 6}


def test_the_faulty_clients_depend_on_the_seed_and_grow_with_the_fraction():
    few, more = (set(schedule.sample_faulty(0, 100, share)) for share in (0.05, 0.2))
    assert (len(few), len(more)) == (5, 20) and few < more != set(
        schedule.sample_faulty(1, 100, 0.2)
    )


def test_cohorts_that_are_too_small_or_too_large_are_refused(monkeypatch):
    with pytest.raises(InputError, match="at least 5 clients, not 4"):
        toy.federation(aggregator=aggregators.trimmed_mean(2)).check_cohort(7, 4)
    monkeypatch.setattr(memory, "device_memory", lambda: 10**5)
    toy.federation().check_cohort(1000, 1000)
    with pytest.raises(InputError, match="clients fit: lower"):
        toy.federation(aggregator=aggregators.median()).check_cohort(1000, 1000)


def test_krum_needs_three_more_than_twice_the_faulty():
    federation = toy.federation(aggregator=aggregators.krum(2))
    federation.check_cohort(7, 7)
    with pytest.raises(InputError, match="at least 7 clients, not 6"):
        federation.check_cohort(7, 6)


def test_a_round_in_which_too_few_uploads_arrive_is_called_off():
    federation = toy.federation("none", aggregator=aggregators.krum(1), failure_rate=0.3)
    population = federation.populate(toy.X, toy.Y, toy.CLIENTS, probe_size=0)
    state, seen = federation.init(toy.initial("none")), set()
    for round in range(1, 9):
        arrive = 7 - schedule.sample_failures(0, round, np.arange(7), 0.3).sum()
        before = ravel_pytree(federation.variables(state, population))[0]
        state, report = federation.round(state, population)
        moved = (ravel_pytree(federation.variables(state, population))[0] != before).any()
        assert moved == (arrive >= 5) == (report.loss is not None)
        seen.add(bool(moved))
    assert seen == {True, False}


@pytest.mark.parametrize(("rate", "clients"), [(0.6, toy.CLIENTS), (0, [*toy.CLIENTS[:4], []])])
def test_a_run_whose_rounds_would_nearly_all_be_called_off_is_refused(rate, clients):
    federation = toy.federation(aggregator=aggregators.krum(1), failure_rate=rate)
    with pytest.raises(InputError, match="needs 5 uploads in a round, but about"):
        federation.populate(toy.X, toy.Y, clients)
