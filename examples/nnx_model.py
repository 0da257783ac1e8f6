"""Two ordinary NNX models, which know nothing of normfed. This compares three norms in the first:

python launch.py --config=default --config.model.name=examples/nnx_model.py:Net \\
    --config.model.replace_norms=true --sweep=model.norm=batch,group,layer --workdir=runs/nnx

And this finds the layer that holds the second one back:

python launch.py --config.model.name=examples/nnx_model.py:Deeper \\
    --config.partition.classes_per_client=1 --ablate=layer --workdir=runs/ablation
"""

import jax
from flax import nnx


class Block(nnx.Module):
    def __init__(self, inputs: int, channels: int, rngs: nnx.Rngs) -> None:
        self.conv = nnx.Conv(inputs, channels, (3, 3), strides=2, rngs=rngs)
        self.norm = nnx.BatchNorm(channels, momentum=0.9, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        return nnx.relu(self.norm(self.conv(x)))


class Net(nnx.Module):
    """For grey images of 8x8, such as the embedded digits."""

    def __init__(self, num_classes: int, *, rngs: nnx.Rngs) -> None:
        self.blocks = nnx.List([Block(1, 16, rngs), Block(16, 32, rngs)])
        self.dropout = nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.Linear(2 * 2 * 32, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for block in self.blocks:
            x = block(x)
        return self.head(self.dropout(x.reshape(len(x), -1)))


class Deeper(nnx.Module):
    """Like `Net`, with a hidden dense layer before the head."""

    def __init__(self, num_classes: int, *, rngs: nnx.Rngs) -> None:
        self.blocks = nnx.List([Block(1, 16, rngs), Block(16, 32, rngs)])
        self.hidden = nnx.Linear(2 * 2 * 32, 64, rngs=rngs)
        self.hidden_norm = nnx.BatchNorm(64, momentum=0.9, rngs=rngs)
        self.head = nnx.Linear(64, num_classes, rngs=rngs)

    def __call__(self, x: jax.Array) -> jax.Array:
        for block in self.blocks:
            x = block(x)
        return self.head(nnx.relu(self.hidden_norm(self.hidden(x.reshape(len(x), -1)))))
