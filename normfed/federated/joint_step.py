"""The first local step of a policy such as `sync`, in which batch norm spans the whole cohort.

It runs before the loop over clients, because a collective inside that loop would join only the
clients that happen to train at the same time.
"""

import jax
import jax.numpy as jnp

from normfed.federated import client as client_side
from normfed.federated.inputs import Client, Gradient, RoundInputs
from normfed.federated.parallel.devices import DEVICE_AXIS

_SLOT_AXIS = "slots"


def prepare(inputs: RoundInputs, clients: Client) -> Client:
    """Gives a device's stacked clients their first gradients, if the policy has a joint step."""
    if not inputs.algorithm.policy.joint_first_step:
        return clients
    gradients = jax.vmap(lambda c: _joint_gradient(inputs, c), axis_name=_SLOT_AXIS)(clients)
    return clients._replace(first_gradient=gradients)


def _joint_gradient(inputs: RoundInputs, client: Client) -> Gradient:
    """One client's gradient, with the batch moments taken over all the clients' first batches.

    The backward pass of the collectives sums over the clients, so differentiating p_k L_k gives
    this client's part of the gradient of sum(p_k L_k). After a division by p_k, the weighted mean
    of the clients' gradients equals that gradient.
    """
    weight = client.slot.weight
    joint = client_side.compute_gradient(
        inputs,
        client,
        client_side.begin(inputs, client),
        client.slot.start,
        inputs.layout.widths[0],
        loss_scale=weight,
        axis_name=(DEVICE_AXIS, _SLOT_AXIS),
    )
    divisor = jnp.where(weight > 0, weight, 1)
    return joint._replace(gradient=jax.tree.map(lambda g: g / divisor, joint.gradient))
