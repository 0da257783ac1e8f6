"""The form that a round has on an accelerator, run on CPU devices."""

import jax
import numpy as np
import pytest

from normfed import federated
from normfed.federated import federation as host
from normfed.federated import policies
from tests.federated import toy

EQUAL = np.split(np.arange(50), 5)


def pretend_accelerator(monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")


def with_decay(rate):
    return federated.client_optimizer(rate, momentum=0.5, weight_decay=0.1)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("policy", "batch_size", "last_batch", "widths"),
    [(policies.recompute(), 7, "short", (7, 3)), (policies.sync(), 7, "even", (5,))],
    ids=["recompute", "sync"],
)
def test_loops_of_known_length_give_the_cpus_result(
    policy, batch_size, last_batch, widths, monkeypatch
):
    def train():  # Three clients leave one of the four slots empty.
        federation = toy.federation(in_flight=2, policy=policy, client_optimizer=with_decay)
        return toy.train(
            federation,
            2,
            clients=EQUAL,
            cohort_size=3,
            batch_size=batch_size,
            epochs=2,
            last_batch=last_batch,
        )

    expected, _, _, expected_report = train()
    pretend_accelerator(monkeypatch)
    variables, _, population, report = train()
    assert (population.layout.fixed_steps, population.layout.widths) == ((2, 2), widths)
    toy.assert_close(variables, expected)
    toy.assert_close(report.diagnostics, expected_report.diagnostics)


def test_the_diagnostics_are_a_second_program_that_changes_no_bit(monkeypatch):
    pretend_accelerator(monkeypatch)
    federation = toy.federation("layer")
    population = federation.populate(toy.X, toy.Y, EQUAL, batch_size=5)
    state = federation.init(toy.initial("layer"))
    (with_them, report), (without, _) = (
        federation.round(state, population, diagnose=diagnose) for diagnose in (True, False)
    )
    jax.tree.map(np.testing.assert_array_equal, with_them.server, without.server)
    assert (report.diagnostics["growth_square"]["before_beta"] > 0).all()
    assert (report.diagnostics["probe_mean_shift"]["beta"] > 0).all()


@pytest.mark.parametrize(
    ("sizes", "last_batch", "fixed_steps", "widths"),
    [
        ([10, 10], "short", (3, 2), (8, 2)),
        ([9, 10], "short", (3, 2), (8, 2)),
        ([9, 9, 9, 16], "short", (3, 2), (8,)),
        ([10, 20], "short", None, (8, 4)),
        ([10, 0], "short", None, (8, 2)),
        ([9, 10], "even", (3, 2), (5,)),
        ([9, 9, 9, 16], "even", (3, 2), (8,)),
        ([10, 20], "even", None, (8,)),
    ],
)
def test_steps_are_fixed_only_if_no_client_would_pay_for_another(
    sizes, last_batch, fixed_steps, widths, monkeypatch
):
    pretend_accelerator(monkeypatch)
    clients = np.split(np.arange(sum(sizes)), np.cumsum(sizes)[:-1])
    options = {"batch_size": 8, "epochs": 3, "last_batch": last_batch}
    layout = toy.federation().populate(toy.X, toy.Y, clients, **options).layout
    assert (layout.fixed_steps, layout.widths) == (fixed_steps, widths)


def test_the_next_round_is_planned_before_the_host_waits_for_this_one(monkeypatch):
    events, plan_round, wait = [], host.plan_round, jax.block_until_ready
    monkeypatch.setattr(
        host, "plan_round", lambda *a, **k: events.append(k["round"]) or plan_round(*a, **k)
    )
    monkeypatch.setattr(jax, "block_until_ready", lambda x: events.append("wait") or wait(x))
    toy.train(toy.federation("layer"), 2, cohort_size=2, batch_size=4)
    assert events == [1, 2, "wait", 3, "wait"]
