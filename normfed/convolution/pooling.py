"""Max pooling without `reduce_window`, whose gradient is a scalar loop on CPU."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp

from normfed.convolution.fence import fenced


def max_pool_2x2(x: jax.Array) -> jax.Array:
    """`flax.linen.max_pool(x, (2, 2), (2, 2))` for (batch, height, width, channels)."""
    if jax.default_backend() != "cpu":
        return nn.max_pool(x, (2, 2), (2, 2))
    batch, height, width, channels = x.shape
    height, width = height // 2, width // 2
    windows = x[:, : 2 * height, : 2 * width].reshape(batch, height, 2, width, 2, channels)
    return fenced(_window_max, windows)


def _corners(windows: jax.Array) -> list[jax.Array]:
    return [windows[:, :, i, :, j] for i in (0, 1) for j in (0, 1)]


@jax.custom_jvp
def _window_max(windows: jax.Array) -> jax.Array:
    return functools.reduce(jnp.maximum, _corners(windows))


@_window_max.defjvp
def _window_max_jvp(
    primals: tuple[jax.Array], tangents: tuple[jax.Array]
) -> tuple[jax.Array, jax.Array]:
    """Follows the first maximum of each window, as the stock layer does."""
    (windows,), (tangent,) = primals, tangents
    best = _window_max(windows)
    a, b, c, _ = _corners(windows)
    winner = jnp.where(a == best, 0, jnp.where(b == best, 1, jnp.where(c == best, 2, 3)))
    chosen = winner[:, :, None, :, None] == jnp.arange(4).reshape(1, 1, 2, 1, 2, 1)
    return best, jnp.where(chosen, tangent, 0).sum(axis=(2, 4))
