"""The private mean: its sensitivity, its noise, its cohorts and its epsilon."""

import functools

import dp_accounting
import jax
import numpy as np
import pytest
from jax.flatten_util import ravel_pytree
from scipy import stats

from normfed import federated, ops
from normfed.errors import InputError
from normfed.federated import accounting, aggregators, attacks, policies, transforms
from normfed.federated.parallel import plan, schedule
from tests.federated import toy

CLIP, STATISTICS_CLIP, EXPECTED = 0.05, 0.2, 4
private_mean = functools.cache(aggregators.private_mean)
NOISY = private_mean(CLIP, 0.3, STATISTICS_CLIP)


def flat(tree):
    return np.asarray(ravel_pytree(tree)[0], float)


def releases(variables):
    """The change of the weights, and that of the statistics in the units that are clipped."""
    layers = variables["batch_stats"].values()  # They started at mean 0 and variance 1.
    changes = [(s["mean"], s["var"] + s["mean"] ** 2 - 1) for s in layers]
    return flat(variables["params"]) - flat(toy.initial()["params"]), flat(changes)


def one_round(federation, cohort, monkeypatch, x=toy.X):
    monkeypatch.setattr(schedule, "sample_poisson_cohort", lambda *_: np.array(cohort, int))
    options = {"cohort_size": EXPECTED, "batch_size": 4, "probe_size": 0}
    population = federation.populate(x, toy.Y, toy.CLIENTS, **options)
    state, _ = federation.round(federation.init(toy.initial()), population)
    return federation.variables(state, population)


@pytest.mark.parametrize("others", [[], [0, 2, 5]])
@pytest.mark.parametrize(
    "options",
    [
        {},
        pytest.param({"policy": policies.pooled(), "in_flight": 2}, marks=pytest.mark.slow),
        pytest.param({"upload_transform": "quantize"}, marks=pytest.mark.slow),
    ],
)
def test_one_more_client_with_any_data_moves_no_release_beyond_its_sensitivity(
    options, others, monkeypatch
):
    if "upload_transform" in options:  # One bit lengthens an update, so it must be clipped after.
        options = {"upload_transform": one_bit()}
    federation = toy.federation(aggregator=NOISY, **options)
    without = releases(one_round(federation, others, monkeypatch))
    moves = []
    for change in [0, 1e3, -1e10, 1e19, 3e38, np.inf, np.nan]:
        x = toy.X.copy()
        x[toy.CLIENTS[1][::2]] += change
        found = releases(one_round(federation, sorted([*others, 1]), monkeypatch, x))
        moves.append([np.linalg.norm(a - b) for a, b in zip(found, without, strict=True)])
    shares = np.array(moves) * EXPECTED / [CLIP, STATISTICS_CLIP]
    assert (shares <= 1.001).all() and (shares.max(0) > 0.999).all()


@functools.cache
def one_bit():
    return transforms.quantize(1, toy.model().layers)


def test_without_clipping_or_noise_it_is_the_unweighted_mean_and_pooling(monkeypatch):
    ids = toy.cohort(1, EXPECTED)[0]
    variables = one_round(toy.federation(aggregator=private_mean(1e6, 0, 1e6)), ids, monkeypatch)
    models = toy.fedavg(toy.Net(), toy.initial(), 1, EXPECTED, 4, 1)[1]
    expected = toy.mean(models, np.full(EXPECTED, 1 / EXPECTED))
    for name in toy.NORMS:
        expected["batch_stats"][name]["var"] += np.var(
            [m["batch_stats"][name]["mean"] for m in models], 0
        )
    toy.assert_close(variables, expected)


@pytest.mark.parametrize("reads", [True, False])
def test_the_two_releases_together_have_the_noise_that_is_accounted_for(reads):
    zeros, ones = np.zeros((2, 50_000), "f4"), np.ones((2, 50_000), "f4")
    upload = federated.Upload(
        {"w": jax.numpy.asarray(zeros[0])}, {"n": ops.Moments(np.zeros(2, "f4"), zeros, ones)}, {}
    )
    previous = {"n": ops.Moments(1.0, zeros[0], ones[0])}
    received = federated.Received(
        upload, np.zeros(2, "f4"), 1, jax.random.key(0), np.arange(2), previous, reads, 100
    )
    released, _ = private_mean(0.5, 2.0, 3.0, 0.2).apply(received, ())
    of_weights = np.std(released.update["w"]) * 100 / 0.5
    of_statistics = np.std(released.statistics["n"].mean) * 100 / 3
    if reads:
        assert (of_weights**-2 + of_statistics**-2) ** -0.5 == pytest.approx(2, rel=0.01)
        assert of_statistics == pytest.approx(2 / 0.2**0.5, rel=0.01)
        assert abs(np.corrcoef(released.update["w"], released.statistics["n"].mean[0])[0, 1]) < 0.02
    else:
        assert (of_weights, of_statistics) == pytest.approx((2, 0), rel=0.01)

    received = received._replace(expected_size=1)  # The noise is now many times a variance.
    assert private_mean(0.5, 2.0, 3.0).apply(received, ())[0].statistics["n"].var.min() > 0


def test_an_empty_cohort_gets_noise_too(monkeypatch):
    weights, statistics = releases(one_round(toy.federation(aggregator=NOISY), [], monkeypatch))
    assert weights.std() == pytest.approx(0.3 * CLIP / 0.9**0.5 / EXPECTED, rel=0.25)
    assert statistics.all()


@pytest.mark.slow
@pytest.mark.parametrize("stream", [False, True])
def test_neither_the_devices_nor_a_cohort_that_overflows_its_slots_changes_it(stream, monkeypatch):
    options = {"cohort_size": EXPECTED, "batch_size": 4, "stream": stream}
    expected, *_ = toy.train(toy.federation(aggregator=NOISY), 4, **options)
    monkeypatch.setattr(federated.population, "poisson_bound", lambda *_: 1)
    variables, _, population, _ = toy.train(
        toy.federation(devices=1, aggregator=NOISY), 4, **options
    )
    assert population.layout.slots == 1 < max(len(population.cohort(i)) for i in range(1, 5))
    toy.assert_close(variables, expected)


def test_each_client_joins_independently():
    cohorts = [schedule.sample_poisson_cohort(0, round, 100, 10) for round in range(4000)]
    sizes = np.array([len(cohort) for cohort in cohorts])
    assert (sizes.mean(), sizes.var()) == pytest.approx((10, 9), rel=0.05)
    assert np.ptp(np.bincount(np.concatenate(cohorts))) < 130  # Each has 400, give or take 19.
    assert np.mean(sizes > plan.poisson_bound(10, 100)) < 0.002


@pytest.mark.parametrize(
    ("noise", "rate", "rounds", "delta", "expected"),
    [(0.7, 0.01, 120, 1e-5, 3.2393), (4, 0.01, 10_000, 1e-5, 1.0355), (1, 0.1, 100, 1e-3, 5.66)],
)
def test_renyis_epsilon(noise, rate, rounds, delta, expected):
    """The first row is in the tests of TensorFlow Privacy too."""
    found = accounting.epsilon(noise, rate, rounds, delta, tight=False)
    assert found == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("noise", "rounds"), [(1, 1), (10, 50), (300, 12_345), (0.1, 3)])
def test_epsilon_is_just_above_the_exact_one_of_a_gaussian(noise, rounds):
    def delta(epsilon):  # Balle and Wang 2018, theorem 8.
        shift = rounds**0.5 / noise
        above, below = (stats.norm.logcdf(s * shift / 2 - epsilon / shift) for s in (1, -1))
        return np.exp(above) - np.exp(epsilon + below)

    found = accounting.epsilon(noise, 1.0, rounds, 1e-5)
    assert delta(found) <= 1e-5 < delta(0.998 * found)


@pytest.mark.parametrize(("noise", "rate", "rounds"), [(1, 0.1, 100), (1, 0.001, 77)])
def test_epsilon_of_sampled_rounds_is_that_of_the_librarys_fine_grid(noise, rate, rounds):
    event = dp_accounting.PoissonSampledDpEvent(rate, dp_accounting.GaussianDpEvent(noise))
    fine = dp_accounting.pld.PLDAccountant().compose(event, rounds).get_epsilon(1e-6)
    assert fine <= accounting.epsilon(noise, rate, rounds, 1e-6) <= 1.003 * fine


@pytest.mark.parametrize(
    ("noise", "rounds", "delta"), [(1e-3, 100, 1e-5), (1, 10**9, 1e-5), (1, 100, 1e-30)]
)
def test_renyis_bound_stands_where_no_distribution_can_be_held(noise, rounds, delta):
    loose = accounting.epsilon(noise, 0.1, rounds, delta, tight=False)
    assert accounting.epsilon(noise, 0.1, rounds, delta) == loose < np.inf


@pytest.mark.parametrize(("target", "tight"), [(0.947, True), (1.0355, False)])
def test_the_noise_for_a_target_spends_just_that(target, tight):
    noise = accounting.noise_multiplier(target, 0.01, 10_000, 1e-5, tight)
    assert noise == pytest.approx(4, rel=1e-3)
    assert accounting.epsilon(noise, 0.01, 10_000, 1e-5, tight) <= target


@pytest.mark.parametrize(
    "options",
    [{"policy": policies.local()}, {"policy": policies.fedbn()}, {"private": "head"}],
    ids=["local", "fedbn", "head"],
)
def test_the_global_models_hold_nothing_of_what_the_clients_keep(options):
    # An aggregator of the user's own may forget to ask for all statistics.
    forgetful = NOISY._replace(needs_all_statistics=False)
    federation = toy.federation(aggregator=forgetful, average_decay=0.5, **options)
    variables, state, population, report = toy.train(federation, 1, cohort_size=EXPECTED)
    stranger = min(set(range(7)) - set(report.clients))
    initial, own = (
        federation.model.flatten(each)
        for each in (toy.initial(), federation.variables(state, population, report.clients[0]))
    )
    for released in (
        variables,
        federation.averaged_variables(state, population),
        federation.variables(state, population, stranger),
    ):
        toy.assert_close(released, variables, atol=1e-6)
        for key in federation.roles.private:
            np.testing.assert_array_equal(federation.model.flatten(released)[key], initial[key])
            assert (own[key] != initial[key]).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"policy": policies.sync()}, "outside the clients' uploads"),
        ({"policy": policies.hybrid()}, "outside the clients' uploads"),
        ({"policy": policies.hbn()}, "outside the clients' uploads"),
        ({"correction": federated.scaffold()}, "control variate"),
        ({"attack": attacks.alie("both")}, "reads the honest uploads"),
    ],
)
def test_what_cannot_be_accounted_for_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        toy.federation(aggregator=NOISY, **options)
