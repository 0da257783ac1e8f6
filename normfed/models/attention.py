"""The stack of attention blocks that the ViT and the causal transformer share."""

import dataclasses
from collections.abc import Callable

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float

from normfed.errors import InputError
from normfed.models.norms.base import Norm
from normfed.models.parts import torch_default

NORM_POSITIONS = ("before", "after")
_GROUPS = 4


@dataclasses.dataclass(frozen=True)
class Blocks:
    """Makes the blocks inside a model's compact `__call__`. Each is attention and then an MLP.

    Attributes:
      model: the value of `model.name`, with which the model's own config fields start.
      norm: the norm.
      norm_position: "before" is `x + f(norm(x))` and a last norm; "after" is `norm(x + f(x))`.
      layers: the number of blocks.
      heads: the number of attention heads.
      activation: the MLP's activation.
      causal: whether a step attends only to itself and earlier steps, by rotary positions.
    """

    model: str
    norm: Norm
    norm_position: str
    layers: int
    heads: int
    activation: Callable[[jax.Array], jax.Array]
    causal: bool = False

    def __call__(
        self,
        x: Float[Array, "batch time features"],
        train: bool,
        real: Bool[Array, "batch time"] | None = None,
    ) -> Float[Array, "batch time features"]:
        """Transforms (batch, time, features). `real` is false for the steps that are padding."""
        self._check(x.shape[-1])
        mask = None if real is None else real[..., None]

        def norm(x: jax.Array, position: str, name: str) -> jax.Array:
            if position != self.norm_position:
                return x
            return self.norm(x, train, groups=_GROUPS, name=name, mask=mask)

        for i in range(1, self.layers + 1):
            x += self._attention(norm(x, "before", f"norm{i}_1"), real, i)
            x = norm(x, "after", f"norm{i}_1")
            x += self._mlp(norm(x, "before", f"norm{i}_2"), i)
            x = norm(x, "after", f"norm{i}_2")
        return norm(x, "before", "norm_last")

    def _attention(self, x: jax.Array, real: jax.Array | None, block: int) -> jax.Array:
        batch, time, width = x.shape
        qkv = _dense(x, 3 * width, f"qkv{block}").reshape(batch, time, 3, self.heads, -1)
        query, key, value = jnp.unstack(qkv.transpose(2, 0, 3, 1, 4))
        if self.causal:
            query, key = _rotate(query), _rotate(key)
        scores = jnp.einsum("bhqd,bhkd->bhqk", query * query.shape[-1] ** -0.5, key)
        if self.causal:
            _, _, asking, asked = jnp.indices(scores.shape, sparse=True)
            visible = asked <= asking
            if real is not None:  # A padded step sees itself, so that its softmax is defined.
                visible &= real[:, None, None] | (asked == asking)
            scores = jnp.where(visible, scores, -jnp.inf)
        # The softmax divides after the product, where there are fewer values.
        weights = jnp.exp(scores - jax.lax.stop_gradient(scores.max(-1, keepdims=True)))
        y = jnp.einsum("bhqk,bhkd->bhqd", weights, value) / weights.sum(-1, keepdims=True)
        return _dense(y.swapaxes(1, 2).reshape(x.shape), width, f"projection{block}")

    def _mlp(self, x: jax.Array, block: int) -> jax.Array:
        hidden = self.activation(_dense(x, 4 * x.shape[-1], f"dense{block}_1"))
        return _dense(hidden, x.shape[-1], f"dense{block}_2")

    def _check(self, width: int) -> None:
        if self.norm_position not in NORM_POSITIONS:
            raise InputError(
                f"model.norm_position={self.norm_position!r} is not one of: "
                f"{', '.join(NORM_POSITIONS)}."
            )
        if width % (self.heads * (2 if self.causal else 1)):
            raise InputError(
                f"model.{self.model}_width={width} must be {'an even' if self.causal else 'a'} "
                f"multiple of model.{self.model}_heads={self.heads}."
            )
        method, reason = self.norm.method, None
        if method.replaces_relu:
            reason = "it replaces the ReLU after a norm, and this model has none there"
        elif (method.conv, method.dense) != (nn.Conv, nn.Dense):
            reason = (
                "it changes the layer in front of a norm, and here a norm follows a residual sum"
            )
        elif self.causal and method.sequences == "mixed":
            reason = "it mixes the time steps even in evaluation, so each would see the future"
        if reason:
            raise InputError(
                f"model.name={self.model} cannot take model.norm={self.norm.kind}: {reason}. "
                "Choose another, such as layer, rms, dynamic_tanh, batch or none."
            )


def _dense(x: jax.Array, features: int, name: str) -> jax.Array:
    return nn.Dense(features, name=name, **torch_default(x.shape[-1]))(x)


def _rotate(x: jax.Array) -> jax.Array:
    """Rotary positions (Su et al. 2021): turns pairs of features by angles that grow with time.

    The product of a query and a key then depends on their distance, and on no other position.
    """
    time, half = x.shape[-2], x.shape[-1] // 2
    angles = np.outer(np.arange(time), 10_000.0 ** (-np.arange(half) / half))
    cos, sin = (jnp.asarray(f(angles)[None, None], x.dtype) for f in (np.cos, np.sin))
    a, b = jnp.split(x, 2, axis=-1)
    return jnp.concatenate([a * cos - b * sin, a * sin + b * cos], axis=-1)
