"""Max pooling without `reduce_window`, whose gradient is a scalar loop on CPU."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from normfed.convolution.fence import fenced


def max_pool_2x2(
    x: Float[Array, "batch height width channels"],
) -> Float[Array, "batch height//2 width//2 channels"]:
    """Equals `flax.linen.max_pool(x, (2, 2), (2, 2))` for (batch, height, width, channels)."""
    if jax.default_backend() != "cpu":
        return nn.max_pool(x, (2, 2), (2, 2))
    batch, height, width, channels = x.shape
    height, width = height // 2, width // 2
    windows = x[:, : 2 * height, : 2 * width].reshape(batch, height, 2, width, 2, channels)
    return _window_max(windows)


@jax.custom_vjp
def _window_max(windows: jax.Array) -> jax.Array:
    return fenced(lambda windows: _best_and_winner(windows)[0], windows)


def _best_and_winner(windows: jax.Array) -> tuple[jax.Array, jax.Array]:
    """Returns each window's maximum and its index. As in Flax, the first of a tie wins."""
    a, b, c, d = (windows[:, :, i, :, j] for i in (0, 1) for j in (0, 1))
    best = jnp.maximum(jnp.maximum(a, b), jnp.maximum(c, d))
    # The index comes from arithmetic, because nested `where`s compile to unpredictable branches.
    return best, ((a < best) * (1 + (b < best) * (1 + (c < best)))).astype(best.dtype)


def _forward(windows: jax.Array) -> tuple[jax.Array, jax.Array]:
    return fenced(_best_and_winner, windows)


def _backward(winner: jax.Array, dy: jax.Array) -> tuple[jax.Array]:
    def to_winner(pooled: tuple[jax.Array, jax.Array]) -> jax.Array:
        winner, dy = (a[:, :, None, :, None] for a in pooled)
        index = jnp.arange(4, dtype=dy.dtype).reshape(1, 1, 2, 1, 2, 1)
        return dy * jnp.maximum(1 - jnp.abs(winner - index), 0)  # Again a `where` would branch.

    return (fenced(to_winner, (winner, dy)),)


_window_max.defvjp(_forward, _backward)
