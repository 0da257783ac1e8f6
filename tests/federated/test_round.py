import functools
from types import SimpleNamespace

import jax
import numpy as np
import optax
import pytest

from normfed import federated
from normfed.federated.parallel import memory, plan, schedule
from tests.federated import toy

MOMENTUM = functools.partial(federated.client_optimizer, momentum=0.5)


@pytest.mark.parametrize("norm", ["batch", "layer"])
@pytest.mark.parametrize(("devices", "in_flight"), [(1, 1), (2, 1), (3, 1), (2, 2)])
def test_equals_a_plain_loop(norm, devices, in_flight):
    federation = toy.federation(norm, devices, in_flight, client_optimizer=MOMENTUM)
    variables, _, population, report = toy.train(
        federation, 2, cohort_size=5, batch_size=4, epochs=2
    )
    expected, models, losses = toy.fedavg(toy.Net(norm), toy.initial(norm), 2, 5, 4, 2, 0.5)

    assert population.layout.in_flight == in_flight
    toy.assert_close(variables, expected)
    np.testing.assert_allclose(report.losses, losses, rtol=1e-4)
    norms = [np.linalg.norm(model["params"]["before_beta"]["kernel"]) for model in models]
    np.testing.assert_allclose(report.diagnostics["weight_norm"]["before_beta"], norms, rtol=1e-4)


@pytest.mark.parametrize(
    ("last_batch", "sizes", "widths"),
    [("short", [7, 13, 8], (6, 2)), ("even", [7, 6, 8], (6, 4)), ("even", [7, 3, 8], (4,))],
)
def test_short_batches_get_their_own_shape_and_the_same_result(last_batch, sizes, widths):
    federation = toy.federation(client_optimizer=MOMENTUM)
    clients = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    options = {"batch_size": 6, "epochs": 2, "last_batch": last_batch}
    variables, _, population, _ = toy.train(federation, 1, clients=clients, **options)
    assert population.layout.widths == widths
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toy, "SIZES", sizes)
        patch.setattr(toy, "CLIENTS", clients)
        expected, _, _ = toy.fedavg(toy.Net(), toy.initial(), 1, 3, momentum=0.5, **options)
    # Batch norm over two examples magnifies rounding.
    toy.assert_close(variables, expected, atol=1e-3)


def test_one_full_batch_step_of_a_per_example_norm_is_gradient_descent():
    variables, *_ = toy.train(toy.federation("layer", 3), 1)
    _, gradient = toy.flax_gradient(toy.Net("layer"), toy.initial("layer"), toy.X, toy.Y)
    expected = toy.tree(lambda p, g: p - toy.RATE * g, toy.initial("layer")["params"], gradient)
    toy.assert_close(variables["params"], expected)


@pytest.mark.slow
def test_clients_of_3_and_33_examples_at_batch_32():
    clients = [np.arange(3), np.arange(3, 36)]
    variables, _, _, report = toy.train(toy.federation(), 1, clients=clients, batch_size=32)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(toy, "SIZES", (3, 33))
        patch.setattr(toy, "CLIENTS", clients)
        _, models, _ = toy.fedavg(toy.Net(), toy.initial(), 1, 2, 32, 1)
    assert (report.diagnostics["update_norm"]["BatchNorm_0"] > 0).all()
    toy.assert_close(variables, toy.mean(models, [3 / 36, 33 / 36]))


def test_a_cohort_without_examples_changes_nothing():
    federation = toy.federation(
        server_optimizer=optax.adam(0.1), policy=federated.policies.pooled()
    )
    clients = [np.arange(8), np.arange(0), np.arange(0)]
    state = federation.init(toy.initial())
    population = federation.populate(toy.X, toy.Y, clients, cohort_size=1, probe_size=0)
    seen = []
    for _ in range(12):
        before = jax.device_get(state.server)
        state, report = federation.round(state, population)
        same = jax.tree.all(jax.tree.map(np.array_equal, before, jax.device_get(state.server)))
        assert same == (report.loss is None) == (report.clients[0] != 0)
        assert report.server_finite and report.finite.all()
        seen.append(same)
    assert any(seen[seen.index(False) :])  # an empty round came while Adam had momentum


def test_200_rounds_of_clients_of_all_sizes_compile_once_and_keep_memory_flat(caplog):
    federation = toy.federation("layer")
    _, state, population, _ = toy.train(federation, 2, cohort_size=2, batch_size=4)
    live = []
    with jax.log_compiles():
        for round in range(200):
            state, _ = federation.round(state, population, diagnose=round % 7 == 0)
            live.append(sum(array.nbytes for array in jax.live_arrays()) if round % 199 == 0 else 0)
        assert "Compiling" not in caplog.text
        jax.jit(lambda x: x + 1)(0)
        assert "Compiling" in caplog.text
    assert live[-1] <= live[0]


def test_a_users_own_loss_and_labels():
    def squared_error(outputs, targets):
        return ((outputs - targets) ** 2).sum(-1)

    targets, start = toy.X[:, :3], toy.initial("none")
    federation = toy.federation("none", loss=squared_error)
    population = federation.populate(toy.X, targets, toy.CLIENTS, probe_size=0)
    state, _ = federation.round(federation.init(start), population)
    gradient = jax.grad(
        lambda v: squared_error(toy.Net("none").apply(v, toy.X, True), targets).mean()
    )
    expected = toy.tree(lambda p, g: p - toy.RATE * g, start, gradient(start))
    toy.assert_close(federation.variables(state, population), expected)


def test_a_large_client_pads_nobody():
    sizes = np.array([400, 4, 4, 4])
    layout = plan.lay_out(sizes, 4, schedule.Batching(4, even=False), plan.Hardware(2, 1))
    batches = [np.zeros((size // 4, 4), np.int32) for size in sizes]
    _, slots, _ = plan.fill_slots(layout, np.arange(4), batches, sizes, np.zeros((0, 4)))
    assert (slots.stop - slots.start).tolist() == [[100, 1], [1, 1]]


def test_an_accelerator_takes_as_many_clients_as_fit_beside_the_data(monkeypatch):
    model = toy.federation().model
    small, large = memory.estimate(model, 8), memory.estimate(model, 800)
    assert large.client > small.client + 792 * 4 * (5 + 4 + 4)  # At least the three layers' inputs.

    class Accelerator:
        platform = "gpu"

        def memory_stats(self):
            return {"bytes_limit": int(large.total(7) / 0.6) + 10}

    assert memory.clients_that_fit(model, 800) == 1
    monkeypatch.setattr(jax, "local_devices", lambda: [Accelerator()])
    assert memory.clients_that_fit(model, 800) == 7
    assert memory.clients_that_fit(model, 800, data_bytes=5 * large.client) == 4


@pytest.mark.parametrize("stats", [None, {"bytes_in_use": 0}])
def test_an_accelerator_that_reports_no_memory_gets_one_warning(monkeypatch, caplog, stats):
    model = toy.federation().model
    device = SimpleNamespace(platform="gpu", device_kind=f"GPU {stats}", memory_stats=lambda: stats)
    monkeypatch.setattr(jax, "local_devices", lambda: [device])
    assert [memory.clients_that_fit(model, 8) for _ in range(2)] == [1, 1]
    assert caplog.text.count("compute.clients_in_flight") == 1


def test_streamed_examples_give_the_same_round_and_the_same_scores(monkeypatch):
    federation = toy.federation("layer")
    options = {"cohort_size": 2, "batch_size": 4}
    expected, _, _, expected_report = toy.train(federation, 3, **options)
    evaluator = federated.Evaluator(federation, 2)
    expected_score = evaluator.metrics(expected, evaluator.place(toy.X, toy.Y))

    monkeypatch.setattr(memory, "device_memory", lambda: 3 * (toy.X.nbytes + toy.Y.nbytes))
    variables, state, population, report = toy.train(federation, 3, **options)
    jax.tree.map(np.testing.assert_array_equal, (variables, report), (expected, expected_report))
    # Each of the two devices gets room for the largest client, and not for all 52 examples.
    assert "tensor<2x13x5xf32>" in federation.lower(state, population).as_text()
    on_the_host = evaluator.place(toy.X, toy.Y)
    assert isinstance(on_the_host.examples.x, np.ndarray)
    assert evaluator.metrics(variables, on_the_host) == expected_score
