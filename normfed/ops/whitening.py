"""Whitening of a convolution's patches by a fixed model of their covariance.

Neighbouring pixels, and a pixel's colours, are so strongly correlated that gradient descent learns
an image's smooth parts long before its edges. Whitening evens that out. A client's own statistics
would depend on its classes, so the covariance comes from a fixed model of photographs instead, and
nothing is measured, kept or sent.
"""

import functools
import math

import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike
from jaxtyping import Array, Inexact, Num

from normfed.ops.arguments import Shape, output_dtype

MOST_COLOURS = 3
_CORRELATION = 0.85  # Between adjacent pixels, and between the colours of one pixel.
_RIDGE = 0.05  # Added to each variance, so that the finest detail is not amplified without bound.


def patch_whitening(
    kernel: Num[ArrayLike, "*window inputs outputs"], *, groups: int = 1
) -> Inexact[Array, "*window inputs outputs"]:
    """Returns the kernel that does to raw patches what this one does to whitened patches:

        (C + 0.05 I)^(-1/2) W

    `C` models a patch's covariance. Values `d` steps apart, summed over the window's axes, have
    the correlation `0.85^d`. Up to three input channels are taken for colours, which adds a factor
    of 0.85 between two of them. More channels, such as a phone's six sensors, are taken to be
    unrelated, so each is whitened along the window alone.

    >>> smooth, edge = patch_whitening(jnp.array([[[1.0, 1.0]], [[1.0, -1.0]]]))[0, 0]
    >>> print(f"{smooth:.2f} {edge:.2f}")
    0.73 2.24

    Args:
      kernel: the weights `W` of a convolution in any number of dimensions, in Flax's order.
      groups: the convolution's `feature_group_count`. The channels of all groups count toward the
        three, and each filter's patch is whitened within its own group.
    """
    kernel = jnp.asarray(kernel)
    if kernel.ndim < 3:
        raise ValueError(
            f"kernel has shape {kernel.shape}, but a convolution's is (*window, inputs, outputs)."
        )
    *window, inputs, _ = kernel.shape
    patch = (*window, inputs if inputs * groups <= MOST_COLOURS else 1)
    if math.prod(patch) == 1:
        raise ValueError(
            f"kernel has shape {kernel.shape}: its patches have neither neighbours nor colours, so "
            "there is nothing to whiten. Use a larger window, or StandardizedConv."
        )
    # The matrix is symmetric, so it can multiply the few filters instead of the many patches.
    matrix = _whitening_matrix(patch).astype(output_dtype(kernel))
    filters = kernel.reshape(len(matrix), -1)
    return jnp.matmul(matrix, filters, precision="highest").reshape(kernel.shape)


def correlations_along(side: int, correlation: float) -> np.ndarray:
    """Those between the positions along one side: `correlation^d` for two that are `d` apart."""
    return correlation ** np.abs(np.subtract.outer(np.arange(side), np.arange(side)))


@functools.lru_cache(maxsize=8)
def _whitening_matrix(patch: Shape) -> np.ndarray:
    """The ZCA matrix of flattened patches. `patch` is their shape, with the colours last."""
    *sides, colours = patch
    covariance: np.ndarray = _CORRELATION + (1 - _CORRELATION) * np.eye(colours)
    for side in reversed(sides):
        covariance = np.kron(correlations_along(side, _CORRELATION), covariance)
    variances, directions = np.linalg.eigh(covariance)
    return directions / np.sqrt(variances + _RIDGE) @ directions.T
