"""FedWon whose first convolution sees decorrelated pixels.

Neighbouring pixels, and a pixel's colours, are so strongly correlated that gradient descent learns
an image's smooth parts long before its edges. Whitening evens that out. A client's own statistics
would depend on its classes, so the whitening comes from a fixed model of photographs instead, and
nothing is measured, kept or sent.
"""

from typing import Any

import flax.linen as nn
import jax.numpy as jnp
import numpy as np

from normfed import linen
from normfed.config import methods
from normfed.models.norms.base import NormMethod
from normfed.models.norms.fedwon import fedwon

_CORRELATION = 0.85  # Between adjacent pixels, and between the colours of one pixel.
_RIDGE = 0.05  # Added to each variance, so that the finest detail is not amplified without bound.
_MOST_COLOURS = 3


def _whitening_matrix(patch: tuple[int, ...]) -> np.ndarray:
    """The ZCA matrix of flattened patches. `patch` is their shape, with the colours last."""
    *sides, colours = patch
    covariance: np.ndarray = _CORRELATION + (1 - _CORRELATION) * np.eye(colours)
    for side in reversed(sides):
        distance = np.abs(np.subtract.outer(np.arange(side), np.arange(side)))
        covariance = np.kron(_CORRELATION**distance, covariance)
    variances, directions = np.linalg.eigh(covariance)
    return directions / np.sqrt(variances + _RIDGE) @ directions.T


class _WhitenedConv(linen.StandardizedConv):
    """A standardized convolution that whitens its patches, if its input is an image."""

    @nn.nowrap
    def param(self, name: str, *args: Any, **kwargs: Any) -> Any:
        value = super().param(name, *args, **kwargs)
        if name != "kernel" or value.shape[-2] * self.feature_group_count > _MOST_COLOURS:
            return value
        # The matrix is symmetric, so it can multiply the few filters instead of the many patches.
        matrix = _whitening_matrix(value.shape[:-1]).astype(value.dtype)
        filters = value.reshape(len(matrix), -1)
        return jnp.matmul(matrix, filters, precision="highest").reshape(value.shape)


def whitened() -> NormMethod:
    """FedWon, with a fixed whitening of the image patches that the first convolution sees."""
    return fedwon()._replace(conv=_WhitenedConv)


methods.register("model.norm", "whitened", whitened)
