"""Frozen and private parameters, the clients' optimizers, capped steps and failing clients."""

import functools

import jax
import numpy as np
import optax
import pytest

from normfed import federated
from normfed.adapters.variables import flatten
from normfed.errors import InputError
from normfed.federated import optimizers, policies
from normfed.federated.parallel import plan, schedule
from normfed.federated.roles import assign_roles
from tests.federated import toy


def roles(norm="batch", **algorithm):
    model = toy.model(norm)
    return assign_roles(model.shapes, model.layers, federated.Algorithm(0.1, **algorithm))


def names(keys):
    return {"/".join(key[1:]) for key in keys}


@pytest.mark.parametrize(
    ("selection", "expected"),
    [
        ("head", "BatchNorm_0/kernel BatchNorm_0/bias"),
        (["norms"], "alpha/scale alpha/bias beta/scale beta/bias"),
        ("before_a*, beta/scale", "before_alpha/kernel before_alpha/bias beta/scale"),
        ("before*/bias", "before_alpha/bias before_beta/bias"),
        ("alpha", "alpha/scale alpha/bias"),
    ],
)
@pytest.mark.slow
def test_parameters_are_chosen_by_role_or_path(selection, expected):
    assert names(roles(trainable=selection).trainable) == set(expected.split())


def test_private_norms_are_fedbn_and_a_frozen_weight_is_never_private():
    assert set(roles(private="norms").private) == set(roles(policy=policies.fedbn()).private)
    found = roles(trainable="head", policy=policies.fedbn())
    assert names(found.private) == {"alpha/mean", "alpha/var", "beta/mean", "beta/var"}


def test_a_private_head_is_not_uploaded_for_a_policy_that_aggregates_by_itself():
    found = roles(private="head", policy=policies.pooled())
    assert not names(found.uploaded_changes) & {"BatchNorm_0/kernel", "BatchNorm_0/bias"}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"trainable": "head,gamma"}, "model.trainable has 'gamma'.*before_alpha"),
        ({"norm": "none", "trainable": "norms"}, "model.trainable has 'norms'"),
        ({"trainable": "norms", "private": "head"}, "model.private has 'head'"),
        ({"private": "norms", "policy": policies.pooled()}, "policy shares them"),
        ({"private": "*/mean"}, "both the mean and the var"),
        ({"norm": "layer", "trainable": "head", "policy": policies.fedbn()}, "no effect"),
    ],
)
def test_a_selection_that_cannot_work_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        roles(**options)


def test_fine_tuning_equals_a_plain_loop_and_leaves_frozen_weights_to_the_bit():
    """The norms are shared and the head is private, with capped steps and failing clients."""
    decay, cap, rate = 0.1, 3, 0.3
    optimizer = functools.partial(optimizers.client_optimizer, weight_decay=decay)
    federation = toy.federation(
        client_optimizer=optimizer, trainable="norms,head", private="head", failure_rate=rate
    )
    _, state, population, report = toy.train(
        federation, 2, batch_size=4, epochs=2, cohort_size=5, max_steps=cap
    )

    expected, heads, failures = toy.initial(), {}, 0
    for round in (1, 2):
        ids, _ = toy.cohort(round, 5)
        failed = schedule.sample_failures(0, round, ids, rate)
        failures, models = failures + failed.sum(), []
        for client in ids[~failed]:
            head = heads.get(client, toy.initial()["params"]["BatchNorm_0"])
            local = {**expected, "params": expected["params"] | {"BatchNorm_0": head}}
            for rows in toy.batches(round, client, 4, 2)[:cap]:
                (_, new), gradient = toy.flax_gradient(toy.Net(), local, toy.X[rows], toy.Y[rows])
                params = local["params"]
                step = toy.tree(lambda p, g: p - toy.RATE * (g + decay * p), params, gradient)
                tuned = {name: step[name] for name in (*toy.NORMS, "BatchNorm_0")}
                local = {**new, "params": params | tuned}
            heads[client] = local["params"]["BatchNorm_0"]
            models.append(local)
        sizes = np.array(toy.SIZES)[ids[~failed]]
        expected = toy.mean(models, sizes / sizes.sum())

    assert failures and state.clients.keys() == heads.keys()
    assert list(report.sizes) == list(np.where(failed, 0, np.array(toy.SIZES)[ids]))
    for client, head in heads.items():
        assert names(state.clients[client].variables) == {"BatchNorm_0/kernel", "BatchNorm_0/bias"}
        own = federation.variables(state, population, client)
        toy.assert_close(own, {**expected, "params": expected["params"] | {"BatchNorm_0": head}})
    assert set(report.diagnostics["weight_norm"]) == {"BatchNorm_0"}
    for key, value in flatten(own).items():
        if key[1].startswith("before"):
            assert value.tobytes() == flatten(toy.initial())[key].tobytes()
            assert key not in state.server.initial


def test_no_optimizer_or_correction_sees_a_frozen_weight():
    federation = toy.federation(
        "layer",
        trainable="norms",
        client_optimizer=functools.partial(optax.adamw, weight_decay=0.5),
        server_optimizer=optax.adamw(0.1, weight_decay=0.5),
        correction=federated.scaffold(),
    )
    variables, state, *_ = toy.train(federation, 1, diagnose=True)
    for key, before in flatten(toy.initial("layer")).items():
        assert np.array_equal(flatten(variables)[key], before) != (key[1] in toy.NORMS)
    assert set(state.server.optimizer[0].mu) == set(toy.NORMS)
    assert {key[1] for key in state.clients[0].control} == set(toy.NORMS)


@pytest.mark.parametrize("name", ["adam", "adamw"])
def test_adam_and_adamw_follow_their_formulas_and_can_spare_norms_and_biases(name):
    params = toy.tree(lambda p: p + 0.5, toy.initial()["params"])
    mask = optimizers.all_but_norms_and_biases(toy.model().layers)
    optimizer = optimizers.client_optimizer(0.01, name, weight_decay=0.3, decay_mask=mask)
    gradients = [toy.tree(lambda p, i=i: np.cos(i * p), params) for i in (2, 5)]
    state, update = optimizer.init(params), jax.jit(optimizer.update)
    for gradient in gradients:
        steps, state = update(gradient, state, params)

    for key, weight in flatten(params).items():
        decay = 0.3 * weight.astype(float) * (key[-1] == "kernel")
        first, second = (flatten(g)[key] + decay * (name == "adam") for g in gradients)
        mean = (0.09 * first + 0.1 * second) / (1 - 0.9**2)
        square = (0.000999 * first**2 + 0.001 * second**2) / (1 - 0.999**2)
        expected = -0.01 * (mean / (np.sqrt(square) + 1e-8) + decay * (name == "adamw"))
        np.testing.assert_allclose(flatten(steps)[key], expected, rtol=1e-3, atol=1e-7)


def test_a_client_fails_at_the_rate_whoever_else_is_sampled():
    failed = schedule.sample_failures(0, 1, np.arange(2000), 0.25)
    assert abs(failed.mean() - 0.25) < 0.03
    assert list(schedule.sample_failures(0, 1, np.arange(5, 50), 0.25)) == list(failed[5:50])
    assert list(schedule.sample_failures(0, 2, np.arange(50), 0.25)) != list(failed[:50])


def test_a_cap_gives_ragged_clients_loops_of_one_length_on_an_accelerator():
    batching = schedule.Batching(4, max_steps=3, even=False)
    layout = plan.lay_out(
        np.array([9, 50, 4000]), 3, batching, plan.Hardware(1, 3, accelerator=True)
    )
    assert (layout.fixed_steps, layout.widths, layout.rows) == ((1, 3), (4,), 16)
