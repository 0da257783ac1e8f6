import math
from typing import Annotated

import jax
import jax.numpy as jnp
import optax
from jax import lax

from normfed.adapters.layers import Layers
from normfed.adapters.variables import Variables
from normfed.config import methods
from normfed.errors import InputError
from normfed.federated.transforms.base import Sender, Transform
from normfed.federated.transforms.compressor import compressible, counting
from normfed.federated.uploads.upload import Upload


def top_k(fraction: float, layers: Layers) -> Transform:
    """Sends the largest `fraction` of each array's values, with error feedback (Stich et al. 2018).

    The client keeps what it has not sent, and adds it to its next update. That takes the memory of
    one model on the host for each client that has trained.
    """
    if not 0 < fraction <= 1:
        raise InputError(f"compression.fraction={fraction} must be above 0 and at most 1.")

    def kept(size: int) -> int:
        return max(math.ceil(fraction * size - 1e-9), 1)  # In floats, 0.07 * 100 is above 7.

    def largest(x: jax.Array) -> jax.Array:
        flat = x.ravel()
        _, places = lax.top_k(jnp.abs(flat), kept(x.size))
        return jnp.zeros_like(flat).at[places].set(flat[places]).reshape(x.shape)

    def init(upload: Upload) -> Variables:
        return compressible(upload.update, layers)

    def apply(upload: Upload, unsent: Variables, sender: Sender) -> tuple[Upload, Variables]:
        due = optax.tree.add(compressible(upload.update, layers), unsent)
        sent = jax.tree.map(largest, due)
        return upload._replace(update=upload.update | sent), optax.tree.sub(due, sent)

    count = counting(layers, lambda size: kept(size) * (32 + (size - 1).bit_length()))
    return Transform(apply, init, needs_all_statistics=False, bits=count)


def _from_config(
    model_layers: Layers, fraction: Annotated[float, methods.Range(0)] = 0.1
) -> Transform:
    """Top-k with error feedback (Stich et al. 2018).

    Args:
      model_layers: the model's layers.
      fraction: the share of each array's values that top_k sends; above 0 and at most 1.
    """
    return top_k(fraction, model_layers)


methods.register("compression.kind", "top_k", _from_config)
