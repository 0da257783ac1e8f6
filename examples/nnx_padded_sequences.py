"""Trains an NNX sequence classifier on padded inputs. The padding affects no statistic.

Run: python examples/nnx_padded_sequences.py
"""

import jax
import numpy as np
import optax
from flax import nnx

from normfed import nnx as normfed


class Classifier(nnx.Module):
    def __init__(self, rngs: nnx.Rngs) -> None:
        self.input_norm = normfed.BatchNorm(3, momentum=0.9, rngs=rngs)  # was nnx.BatchNorm
        self.hidden = nnx.Linear(3, 8, rngs=rngs)
        self.hidden_norm = normfed.LayerNorm(8, rngs=rngs)  # was nnx.LayerNorm
        self.head = nnx.Linear(8, 2, rngs=rngs)

    def __call__(self, x: jax.Array, lengths: jax.Array) -> jax.Array:
        # One flag for each (sequence, step), with a last axis to broadcast over the features.
        mask = np.arange(x.shape[1])[None, :, None] < lengths[:, None, None]
        x = self.hidden(self.input_norm(x, mask=mask))
        x = nnx.relu(self.hidden_norm(x, mask=mask))
        return self.head(x.mean(1, where=mask))


@nnx.jit
def train_step(
    model: Classifier, optimizer: nnx.Optimizer, x: jax.Array, lengths: jax.Array, y: jax.Array
) -> None:
    def loss(model: Classifier) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(model(x, lengths), y).mean()

    optimizer.update(model, nnx.grad(loss)(model))


def main() -> float:
    rng = np.random.default_rng(0)
    labels, steps = rng.integers(2, size=64), rng.integers(3, 13, size=64)
    features = rng.normal(size=(64, 12, 3)) + 2 * labels[:, None, None]
    features[np.arange(12) >= steps[:, None]] = np.nan  # NaN would show if padding had any effect
    x, lengths, y = jax.device_put((features, steps, labels))

    model = Classifier(nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, optax.sgd(0.1), wrt=nnx.Param)
    for _ in range(50):
        train_step(model, optimizer, x, lengths, y)

    model.eval()
    logits = nnx.jit(Classifier.__call__)(model, x, lengths)
    accuracy = float(np.mean(np.asarray(logits).argmax(-1) == labels))
    print(f"accuracy on the training sequences, in evaluation mode: {accuracy:.0%}")
    return accuracy


if __name__ == "__main__":
    main()
