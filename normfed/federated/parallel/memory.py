"""How many clients a device can train at once."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental import multihost_utils

from normfed.federated.adapters.linen import Model
from normfed.federated.variables import Variables, select

# A client holds its parameters, gradient, momentum and update, and two control variates.
_COPIES_OF_THE_MODEL = 6


def clients_that_fit(model: Model, batch_size: int) -> int:
    """One on CPU, where clients train faster in turn. Elsewhere, as many as fill half of memory."""
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return 1
    # Free memory varies, so this goes by the limit: a resumed run must choose the same shapes.
    limit = (device.memory_stats() or {}).get("bytes_limit", 0)
    fit = max(limit // 2 // client_bytes(model, batch_size), 1)
    return int(multihost_utils.broadcast_one_to_all(np.int32(min(fit, 2**30))))


def client_bytes(model: Model, batch_size: int) -> int:
    """An estimate from the model's size and the activations that its gradient needs."""

    def residuals(variables: Variables, x: jax.Array) -> object:
        def forward(params: Variables) -> jax.Array:
            return model.apply(variables | params, x, jnp.ones(len(x), bool), train=True).logits

        return jax.vjp(forward, select(variables, "params"))[1]

    def size(tree: object) -> int:
        return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))

    x = jax.ShapeDtypeStruct((batch_size, *model.example.shape), model.example.dtype)
    activations = size(jax.eval_shape(residuals, model.shapes, x))
    return _COPIES_OF_THE_MODEL * size(model.shapes) + 2 * activations
