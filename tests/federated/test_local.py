"""Clients that train alone."""

import functools

import numpy as np
import pytest

from normfed import federated
from normfed.errors import InputError
from tests.federated import toy

MOMENTUM = functools.partial(federated.client_optimizer, momentum=0.5)


def test_each_client_equals_a_plain_loop_over_the_rounds_that_sample_it():
    federation = toy.federation(local=True, client_optimizer=MOMENTUM)
    variables, state, population, _ = toy.train(
        federation, 3, cohort_size=3, batch_size=4, epochs=2
    )
    turns = [[r for r in (1, 2, 3) if i in toy.cohort(r, 3)[0]] for i in range(len(toy.SIZES))]
    assert min(map(len, turns)) == 0 and max(map(len, turns)) > 1
    for client, rounds in enumerate(turns):
        own = toy.initial()
        for round in rounds:
            velocity = toy.tree(np.zeros_like, own["params"])
            for rows in toy.batches(round, client, 4, 2):
                (_, new), gradient = toy.flax_gradient(toy.Net(), own, toy.X[rows], toy.Y[rows])
                velocity = toy.tree(lambda v, g: 0.5 * v + g, velocity, gradient)
                params = toy.tree(lambda p, v: p - toy.RATE * v, own["params"], velocity)
                own = {**new, "params": params}
        toy.assert_close(federation.variables(state, population, client), own, atol=1e-4)
    toy.assert_close(variables, toy.initial(), atol=0)
    assert federation.upload_bytes(1) == 0


def test_what_needs_a_server_is_refused():
    with pytest.raises(InputError, match=r"Leave out Algorithm\.policy"):
        toy.federation(local=True, policy=federated.policies.sync())
