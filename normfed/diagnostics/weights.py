"""How one layer's weights move. A layer is a dict of its parameters, and W is all of them."""

from collections.abc import Iterable, Mapping

import jax.numpy as jnp
from jax.typing import ArrayLike
from jaxtyping import Array, Float

Layer = Mapping[str, Float[Array, "..."]]


def weight_norms(
    trained: Layer, received: Layer, initial: Layer, learning_rate: ArrayLike
) -> dict[str, Float[Array, ""]]:
    """The norms of a client's layer after local training.

    `weight_norm` covers every parameter but the bias, which for most layers leaves the kernel. The
    distances and the effective learning rate cover all of them.
    """
    weight = _square(trained[name] for name in trained if name != "bias")
    bias = _square(trained[name] for name in trained if name == "bias")
    return {
        "weight_norm": jnp.sqrt(weight),
        "bias_norm": jnp.sqrt(bias),
        "update_norm": jnp.sqrt(_square(trained[n] - received[n] for n in trained)),
        "init_distance": jnp.sqrt(_square(trained[n] - initial[n] for n in trained)),
        "effective_learning_rate": jnp.divide(learning_rate, weight + bias),
    }


def step_terms(weights: Layer, gradient: Layer, update: Layer) -> dict[str, Float[Array, ""]]:
    """One step's angle between W and its gradient, and the two terms of the growth of |W|^2.

    For any optimizer |W + D|^2 - |W|^2 = 2<W, D> + |D|^2. The first term is zero for plain SGD
    on a scale-invariant layer, whose gradient is orthogonal to W.
    """
    lengths = jnp.sqrt(_inner(weights, weights)) * jnp.sqrt(_inner(gradient, gradient))
    return {
        "gradient_cosine": _inner(weights, gradient) / jnp.where(lengths > 0, lengths, 1),
        "growth_inner": 2 * _inner(weights, update),
        "growth_square": _inner(update, update),
    }


def share(
    norms: Float[Array, " clients"], weights: Float[Array, " clients"]
) -> Float[Array, " clients"]:
    """Each client's part p_k |v_k| / sum_j p_j |v_j| of an average of vectors with these norms.

    A share far below the client's weight p_k means that the others obliterate its vector.
    """
    parts = weights * norms
    total = parts.sum()
    return parts / (total + (total == 0))  # NumPy arrays stay so, which `jnp.where` would undo.


def _square(arrays: Iterable[Array]) -> Array:
    return sum((jnp.sum(jnp.square(a), dtype=jnp.float32) for a in arrays), jnp.zeros(()))


def _inner(a: Layer, b: Layer) -> Array:
    return sum((jnp.sum(a[n] * b[n], dtype=jnp.float32) for n in a), jnp.zeros(()))
