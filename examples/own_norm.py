"""A norm of your own, as a plug-in. It goes after every hidden layer of the built-in models.

python launch.py --plugin=examples/own_norm.py --config=default --workdir=runs/l1 \
    --sweep=model.norm=layer,l1 --config.model.l1_epsilon=0.001
"""

import flax.linen as nn
import jax
import jax.numpy as jnp

from normfed import experiment


class L1Norm(nn.Module):
    """Layer norm with the mean absolute deviation in place of the standard deviation.

    Attributes:
      l1_epsilon: added to the mean absolute deviation.
    """

    l1_epsilon: float = 1e-5
    scale_invariant = True  # This tells the diagnostics that the orthogonality lemma applies.

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        example_axes = tuple(range(1, x.ndim))
        centered = x - x.mean(example_axes, keepdims=True)
        deviation = jnp.abs(centered).mean(example_axes, keepdims=True)
        per_channel = (1,) * (x.ndim - 1) + x.shape[-1:]
        scale = self.param("scale", nn.initializers.ones, per_channel)
        bias = self.param("bias", nn.initializers.zeros, per_channel)
        return scale * centered / (deviation + self.l1_epsilon) + bias


experiment.register("model.norm", "l1", L1Norm)
