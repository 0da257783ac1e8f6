from typing import Annotated

import jax
import jax.numpy as jnp
import optax

from normfed.adapters.layers import Layers
from normfed.adapters.variables import Tree
from normfed.config import methods
from normfed.federated.transforms.base import Sender, Transform
from normfed.federated.transforms.compressor import compressible, counting
from normfed.federated.uploads.upload import Upload


def quantize(bits: int, layers: Layers) -> Transform:
    """Stochastic quantization (Suresh et al. 2017) of each array to `2**bits` levels.

    The levels span the array's range, which is sent too. A value is rounded up with the chance that
    makes it right on average.
    """
    steps = 2**bits - 1

    def rounded(x: jax.Array, key: jax.Array) -> jax.Array:
        low, step = x.min(), (x.max() - x.min()) / steps
        position = (x - low) / jnp.where(step > 0, step, 1)
        up = jax.random.uniform(key, x.shape, x.dtype) < position - jnp.floor(position)
        return low + step * jnp.minimum(jnp.floor(position) + up, steps)

    def apply(upload: Upload, state: Tree, sender: Sender) -> tuple[Upload, Tree]:
        chosen = compressible(upload.update, layers)
        sent = jax.tree.map(rounded, chosen, optax.tree.split_key_like(sender.key, chosen))
        return upload._replace(update=upload.update | sent), state

    count = counting(layers, lambda size: size * bits + 64)
    return Transform(apply, needs_all_statistics=False, bits=count)


def _from_config(
    model_layers: Layers, bits: Annotated[int, methods.Range(1, below=17)] = 8
) -> Transform:
    """Stochastic quantization (Suresh et al. 2017).

    Args:
      model_layers: the model's layers.
      bits: the bits that quantize sends for each value.
    """
    return quantize(bits, model_layers)


methods.register("compression.kind", "quantize", _from_config)
