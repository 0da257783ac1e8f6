"""A convolution as a matrix product."""

import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

_COLUMNS = 24  # a matrix product with fewer columns leaves the vector units idle


def conv_general_dilated(
    x: jax.Array,
    kernel: jax.Array,
    strides: Sequence[int],
    padding: str | Sequence[tuple[int, int]],
    *,
    lhs_dilation: Sequence[int] | None = None,
    rhs_dilation: Sequence[int] | None = None,
    dimension_numbers: Any = None,
    feature_group_count: int = 1,
    precision: lax.PrecisionLike = None,
) -> jax.Array:
    """Stands in for `lax.conv_general_dilated` in `flax.linen.Conv`, so channels are last."""
    del dimension_numbers
    ones = (1,) * (x.ndim - 2)
    dilation = tuple(rhs_dilation or ones)
    spans = [(size - 1) * d + 1 for size, d in zip(kernel.shape, dilation, strict=False)]
    if isinstance(padding, str):
        padding = lax.padtype_to_pads(x.shape[1:-1], spans, strides, padding)
    edges = [(*pair, d - 1) for pair, d in zip(padding, lhs_dilation or ones, strict=True)]
    x = lax.pad(x, jnp.zeros((), x.dtype), [(0, 0, 0), *edges, (0, 0, 0)])
    if x.ndim == 4 and feature_group_count == 1 and dilation == ones:
        return _banded(x, kernel, strides, precision)
    outputs = [(n - s) // t + 1 for n, s, t in zip(x.shape[1:], spans, strides, strict=False)]
    taps = []
    for tap in itertools.product(*map(range, kernel.shape[:-2])):
        window = zip(tap, dilation, outputs, strides, strict=True)
        taps.append(x[:, *(slice(i * d, i * d + (n - 1) * s + 1, s) for i, d, n, s in window)])
    groups = feature_group_count
    patches = jnp.stack(taps, -2).reshape(-1, len(taps), groups, kernel.shape[-2])
    kernel = kernel.reshape(len(taps), kernel.shape[-2], groups, -1)
    y = jnp.einsum("ntgi,tigo->ngo", patches, kernel, precision=precision)
    return y.reshape(len(x), *outputs, -1)


def _banded(x, kernel, strides, precision):
    batch, height, width, channels = x.shape
    kh, kw, _, filters = kernel.shape
    sh, sw = strides
    oh, ow = (height - kh) // sh + 1, (width - kw) // sw + 1
    tile = next(t for t in range(1, ow + 1) if ow % t == 0 and (t * filters >= _COLUMNS or t == ow))
    span = (tile - 1) * sw + kw
    shifted = [
        jnp.pad(kernel, ((0, 0), (j * sw, span - kw - j * sw), (0, 0), (0, 0))) for j in range(tile)
    ]
    band = jnp.stack(shifted, 3).reshape(-1, tile * filters)
    x = x.reshape(batch, height, 1, width * channels)
    strips = jnp.concatenate(
        [x[..., j * sw * channels : (j * sw + span) * channels] for j in range(0, ow, tile)], 2
    )
    patches = jnp.concatenate([strips[:, i : i + (oh - 1) * sh + 1 : sh] for i in range(kh)], -1)
    return jnp.dot(patches.reshape(-1, len(band)), band, precision=precision).reshape(
        batch, oh, ow, filters
    )
