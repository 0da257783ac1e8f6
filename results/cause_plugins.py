"""Batch norm with one part exchanged, to find the part that harms federated training.

These are ordinary plug-ins, which use only normfed's public names.
"""

from typing import Any

import jax
import jax.numpy as jnp

from normfed import experiment, ops
from normfed.federated import policies


def global_forward(forward_variance: bool = False) -> policies.Policy:
    """Each client's batch mean is moved to the global one. The gradient passes through the batch.

    The move is the distance from the client's first batch to the true statistics of the weights
    that it received. It stays the same for the round, so the moments still follow the weights.

    Args:
      forward_variance: whether global_forward also scales the variance to the global one.
    """

    def normalize(step: policies.Step, state: Any) -> tuple[ops.Moments, ops.Moments]:
        batch, true = step.batch, step.received
        first = jax.lax.stop_gradient(policies.where(step.running.count == 0, batch, step.running))
        moved = batch._replace(mean=batch.mean + true.mean - first.mean)
        if forward_variance:
            moved = moved._replace(var=batch.var * true.var / jnp.maximum(first.var, 1e-5))
        # Nothing has been measured before round 1.
        return policies.where(step.round > 1, moved, batch), first

    return policies.recompute()._replace(normalize=normalize)


def constant_backward(constant_moment: str = "mean") -> policies.Policy:
    """The layer's output is plain batch norm's, but no gradient passes through one of its moments.

    Args:
      constant_moment: the moment that constant_backward takes for a constant, mean or var.
    """

    def normalize(step: policies.Step, state: Any) -> tuple[ops.Moments, ops.Moments]:
        batch, running = policies.use_batch(step, state)
        constant = jax.lax.stop_gradient(getattr(batch, constant_moment))
        return batch._replace(**{constant_moment: constant}), running

    return policies.Policy(normalize)


experiment.register("statistics.policy", "global_forward", global_forward)
experiment.register("statistics.policy", "constant_backward", constant_backward)
