"""The vision transformer of Dosovitskiy et al. 2021, in the form that timm gives it."""

from typing import Annotated

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from normfed.config import methods
from normfed.errors import InputError
from normfed.models.attention import Blocks
from normfed.models.norms.base import Norm
from normfed.models.parts import check_images, classify, torch_default


class ViT(nn.Module):
    """Classifies an image from a class token that attends to the image's patches.

    Attributes:
      norm_position: whether the norms of vit and transformer stand before each residual branch, or
        after its sum: before or after.
      vit_layers: the ViT's blocks; by default 4, or as in model.pretrained.
      vit_width: the features of a patch; by default 128, or as in model.pretrained.
      vit_heads: the ViT's attention heads; by default 4, or as in model.pretrained.
      vit_patch: the side of a patch; by default 4, or as in model.pretrained.
    """

    num_classes: int
    norm: Norm = Norm()
    norm_position: str = "before"
    vit_layers: Annotated[int | None, methods.Range(1, below=257)] = None
    vit_width: Annotated[int | None, methods.Range(1, below=16_385)] = None
    vit_heads: Annotated[int | None, methods.Range(1)] = None
    vit_patch: Annotated[int | None, methods.Range(1)] = None

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], train: bool
    ) -> Float[Array, "batch classes"]:
        check_images(x, "vit", 1)
        x = _patches(x, self.vit_patch or 4)
        x = nn.Dense(self.vit_width or 128, name="patches", **torch_default(x.shape[-1]))(x)
        x = Tokens(name="tokens")(x)
        layers, heads = self.vit_layers or 4, self.vit_heads or 4
        x = Blocks("vit", self.norm, self.norm_position, layers, heads, _gelu)(x, train)
        return classify(x[:, 0], self.num_classes, self.norm, train)


class Tokens(nn.Module):
    """Puts the class token in front of the patches, and adds a learned vector for each position."""

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch patches width"]
    ) -> Float[Array, "batch patches+1 width"]:
        batch, count, width = x.shape
        token = self.param("class_token", nn.initializers.normal(0.02), (width,))
        positions = self.param("positions", nn.initializers.normal(0.02), (1 + count, width))
        token = jnp.broadcast_to(token.astype(x.dtype), (batch, 1, width))
        return jnp.concatenate([token, x], axis=1) + positions[None].astype(x.dtype)


def _gelu(x: jax.Array) -> jax.Array:
    """The exact GELU. `nn.gelu` computes it with `erfc`, which takes three times as long on CPU."""
    return x * (0.5 + 0.5 * jax.lax.erf(x * 0.5**0.5))


def _patches(x: jax.Array, side: int) -> jax.Array:
    """Cuts images into squares, row by row, and flattens each."""
    batch, height, width, channels = x.shape
    if height % side or width % side:
        raise InputError(
            f"model.name=vit cannot cut images of {height}x{width} into patches of {side}x{side}. "
            f"Set data.resize to a multiple of {side}, or change model.vit_patch."
        )
    x = x.reshape(batch, height // side, side, width // side, side * channels)
    return x.swapaxes(2, 3).reshape(batch, -1, side * side * channels)


methods.register("model.name", "vit", ViT, defaults={"model.norm": "layer"})
