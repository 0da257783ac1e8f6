"""Roles, and the two stages between training and the server's update."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from normfed import federated
from normfed.errors import InputError
from normfed.federated import policies, transforms
from tests.federated import toy

SAMPLING = {"cohort_size": 5, "batch_size": 16}


def layers(keys):
    return {key[1] for key in keys}


@pytest.mark.parametrize(
    ("policy", "private", "uploads_statistics"),
    [
        (policies.average(), set(), True),
        (policies.local(), {"mean", "var"}, False),
        (policies.fedbn(), {"mean", "var", "scale", "bias"}, False),
        (policies.hybrid(), {"blend"}, True),
    ],
)
def test_what_is_private_is_not_in_the_upload(policy, private, uploads_statistics):
    seen = []
    spy = federated.Transform(
        lambda upload, state, sender: seen.append(upload) or (upload, state),
        needs_all_statistics=False,
    )
    federation = toy.federation(policy=policy, upload_transform=spy)
    state = federation.init(toy.initial())
    federation.lower(state, federation.populate(toy.X, toy.Y, toy.CLIENTS, probe_size=0))

    roles, (upload,) = federation.roles, seen
    assert {key[-1] for key in roles.private} == private
    every_key = [*roles.shared, *roles.statistics, *roles.private, *roles.frozen]
    assert sorted(every_key) == sorted(federation.model.shapes | state.initial_client.variables)
    dense = {"before_alpha", "before_beta", "BatchNorm_0"}
    assert layers(upload.update) == (dense if "scale" in private else dense | set(toy.NORMS))
    assert set(upload.statistics) == ({("alpha",), ("beta",)} if uploads_statistics else set())


def test_a_chain_of_transforms_reaches_update_and_statistics_and_keeps_state_with_the_client():
    def normalize(upload, state, sender):  # This is NaN in a slot without a client.
        length = optax.tree.norm(upload.update)
        return upload._replace(update=optax.tree.scale(0.01 / length, upload.update)), state

    def count_and_shift(upload, rounds, sender):
        shifted = {p: m._replace(mean=m.mean + sender.client) for p, m in upload.statistics.items()}
        return upload._replace(statistics=shifted), rounds + 1

    chain = transforms.chain(
        federated.Transform(normalize),
        federated.Transform(count_and_shift, lambda _: jnp.zeros(())),
    )
    federation = toy.federation(upload_transform=chain)
    variables, *_ = toy.train(federation, 1, **SAMPLING)

    expected, models, _ = toy.fedavg(toy.Net(), toy.initial(), 1, 5, 16, 1)
    (ids, weights), start = toy.cohort(1, 5), toy.initial()["params"]
    updates = [toy.tree(np.subtract, model["params"], start) for model in models]
    lengths = [np.sqrt(sum((x**2).sum() for x in jax.tree.leaves(each))) for each in updates]
    expected["params"] = toy.tree(np.add, start, toy.mean(updates, 0.01 * weights / lengths))
    for name in toy.NORMS:
        expected["batch_stats"][name]["mean"] += weights @ ids
    toy.assert_close(variables, expected)

    _, state, _, _ = toy.train(federation, 3, **SAMPLING)
    rounds = np.bincount(np.concatenate([toy.cohort(round, 5)[0] for round in (1, 2, 3)]))
    assert {i: own.transform[1] for i, own in state.clients.items()} == dict(enumerate(rounds))


@pytest.mark.parametrize(("devices", "in_flight"), [(3, 1), (2, 2)])
def test_an_aggregator_may_see_every_upload_and_keep_state(devices, in_flight):
    def median(received, rounds):
        def of_real_slots(x):
            real = (received.weights > 0).reshape(-1, *[1] * (x.ndim - 1))
            return jnp.nanmedian(jnp.where(real, x, jnp.nan), 0)

        update = jax.tree.map(of_real_slots, received.uploads.update)
        return received.uploads._replace(update=update), rounds + 1

    aggregator = federated.Aggregator(median, lambda _: jnp.zeros(()), needs_every_upload=True)
    federation = toy.federation(devices=devices, in_flight=in_flight, aggregator=aggregator)
    variables, state, _, _ = toy.train(federation, 1, **SAMPLING)
    expected, models, _ = toy.fedavg(toy.Net(), toy.initial(), 1, 5, 16, 1)
    expected["params"] = toy.tree(lambda *x: np.median(x, 0), *(m["params"] for m in models))
    toy.assert_close(variables, expected)
    assert np.asarray(state.server.aggregator).tolist() == [1] * devices


@pytest.mark.parametrize("policy", [policies.sync(), policies.recompute(), policies.hybrid()])
@pytest.mark.parametrize(
    "options",
    [
        {"upload_transform": federated.Transform(lambda upload, state, sender: (upload, state))},
        {"aggregator": federated.Aggregator(lambda received, state: (received.uploads, state))},
    ],
)
def test_statistics_that_would_bypass_a_transform_or_an_aggregator_are_refused(policy, options):
    with pytest.raises(InputError, match="outside the clients' uploads"):
        toy.federation(policy=policy, **options)
