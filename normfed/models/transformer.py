"""A small causal transformer, which predicts the next token at every step."""

from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Integer

from normfed.config import methods
from normfed.errors import InputError
from normfed.models.attention import Blocks
from normfed.models.norms.base import Norm
from normfed.models.parts import classify


class Transformer(nn.Module):
    """Takes token ids (batch, time), of which 0 is padding, and gives (batch, time, num_classes).

    Attributes:
      norm_position: whether the norms of vit and transformer stand before each residual branch, or
        after its sum: before or after.
      transformer_layers: the transformer's blocks.
      transformer_width: the features of a token.
      transformer_heads: the transformer's attention heads.
    """

    num_classes: int
    norm: Norm = Norm()
    norm_position: str = "before"
    transformer_layers: Annotated[int, methods.Range(1, below=257)] = 2
    transformer_width: Annotated[int, methods.Range(2, below=16_385)] = 128
    transformer_heads: Annotated[int, methods.Range(1)] = 4

    @nn.compact
    def __call__(
        self, x: Integer[Array, "batch time"], train: bool
    ) -> Float[Array, "batch time vocabulary"]:
        if x.ndim != 2 or not jnp.issubdtype(x.dtype, jnp.integer):
            raise InputError(
                "model.name=transformer needs rows of token ids, but the examples are "
                f"{x.dtype} of shape {x.shape[1:]}. Use task.kind=next_token for text, and "
                "model.name=vit for images."
            )
        embed = nn.Embed(
            self.num_classes,
            self.transformer_width,
            embedding_init=nn.initializers.normal(1.0),
            name="embedding",
        )
        blocks = Blocks(
            "transformer",
            self.norm,
            self.norm_position,
            self.transformer_layers,
            self.transformer_heads,
            nn.relu,
            causal=True,
        )
        return classify(blocks(embed(x), train, real=x != 0), self.num_classes, self.norm, train)


methods.register("model.name", "transformer", Transformer, defaults={"model.norm": "layer"})
