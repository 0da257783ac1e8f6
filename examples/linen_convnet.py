"""Moves a Linen model from Flax's norms to normfed's, keeping the variables it has.

Run: python examples/linen_convnet.py
"""

from types import ModuleType

import flax.linen as nn
import jax
import numpy as np

from normfed import linen as normfed


class ConvNet(nn.Module):
    norms: ModuleType  # in your own model, write `normfed.BatchNorm` where `nn.BatchNorm` was

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = self.norms.BatchNorm(use_running_average=not train)(x)
        x = nn.relu(self.norms.GroupNorm(num_groups=2)(nn.Conv(8, (3, 3))(x)))
        return nn.Dense(10)(x.mean((1, 2)))


def main() -> dict[str, float]:
    """Shifts the images, which batch norm should cancel, and sees how far the logits move."""
    images = np.random.default_rng(0).normal(size=(4, 8, 8, 3)).astype(np.float32)
    variables = jax.jit(ConvNet(nn).init, static_argnums=2)(jax.random.key(0), images, False)

    moved = {}
    for name, model in {"flax": ConvNet(nn), "normfed": ConvNet(normfed)}.items():
        apply = jax.jit(model.apply, static_argnames=["train", "mutable"])
        logits, _ = apply(variables, images, train=True, mutable="batch_stats")
        shifted, _ = apply(variables, images + 10_000, train=True, mutable="batch_stats")
        moved[name] = float(np.abs(shifted - logits).max())
        print(f"{name}: adding 10,000 to the images moves the logits by {moved[name]:.1g}")
    return moved


if __name__ == "__main__":
    main()
