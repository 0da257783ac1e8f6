"""The variants of batch norm in results/cause_plugins.py change what they say, and nothing else."""

import runpy
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from normfed import ops
from normfed.config import methods
from normfed.federated import policies

POLICIES = methods.REGISTRY["statistics.policy"]


@pytest.fixture(autouse=True)
def plugins(registry):
    runpy.run_path(str(Path(__file__).parents[1] / "results/cause_plugins.py"), run_name="causes")


def used_and_slopes(policy, seen, round=2):
    """The batch has (mean, var) = (3, 8), an earlier first batch (1, 2), the server (10, 6)."""

    def used(batch):
        running, received = ops.Moments(seen, 1.0, 2.0), ops.Moments(1.0, 10.0, 6.0)
        step = policies.Step((), round, ops.Moments(4.0, *batch), running, received, 0.9, {})
        return jnp.stack(policy.normalize(step, ())[0][1:])

    batch = jnp.array([3.0, 8.0])
    return used(batch).tolist(), np.diag(jax.jacobian(used)(batch)).tolist()


@pytest.mark.parametrize(
    ("variance", "seen", "round", "expected"),
    [
        (False, 0.0, 2, ([10, 8], [1, 1])),
        (True, 0.0, 2, ([10, 6], [1, 0.75])),
        (False, 4.0, 2, ([12, 8], [1, 1])),
        (True, 4.0, 2, ([12, 24], [1, 3])),
        (True, 4.0, 1, ([3, 8], [1, 1])),
    ],
)
def test_global_forward_moves_the_first_batch_to_the_servers(variance, seen, round, expected):
    policy = POLICIES["global_forward"](variance)
    assert used_and_slopes(policy, seen, round) == expected


@pytest.mark.parametrize(("moment", "slopes"), [("mean", [0, 1]), ("var", [1, 0])])
def test_constant_backward_keeps_the_output_and_cuts_one_gradient(moment, slopes):
    assert used_and_slopes(POLICIES["constant_backward"](moment), 4.0) == ([3, 8], slopes)
