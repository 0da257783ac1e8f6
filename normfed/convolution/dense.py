"""A dense layer's product, in a form whose kernel gradient is fast on CPU."""

import math
from typing import Any

import jax
from jax import lax
from jaxtyping import Array, Num

from normfed.convolution.fence import fenced

_MIN_ROWS = 128  # With fewer rows, transposing them costs as much as it saves.


def dot_general(
    x: Num[Array, "*batch inputs"],
    kernel: Num[Array, "inputs outputs"],
    dimensions: lax.DotDimensionNumbers,
    **options: Any,
) -> Num[Array, "*batch outputs"]:
    """Replaces `lax.dot_general` in Flax's `Dense` and `Linear`."""
    if math.prod(x.shape[:-1]) < _MIN_ROWS or options.get("preferred_element_type") is not None:
        return lax.dot_general(x, kernel, dimensions, **options)
    return _product(x.reshape(-1, x.shape[-1]), kernel).reshape(*x.shape[:-1], -1)


@jax.custom_jvp
def _product(x: jax.Array, kernel: jax.Array) -> jax.Array:
    return x @ kernel


@_product.defjvp
def _derivative(primals: tuple, tangents: tuple) -> tuple[jax.Array, jax.Array]:
    """The kernel's gradient is `x.T @ dy`. XLA's fastest product needs that `x.T` in memory."""
    (x, kernel), (dx, dkernel) = primals, tangents
    transposed, along_features = fenced(lambda x: x.T, x), (((0,), (0,)), ((), ()))
    return x @ kernel, dx @ kernel + lax.dot_general(transposed, dkernel, along_features)
