"""Input scaling: fitted once on the host, applied to each batch on the device."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from normfed.data.dataset import INPUTS
from normfed.errors import InputError, look_up

# The variance is summed over this many values at a time, to avoid a float64 copy of all the data.
_CHUNK = 2**22


class Scaling(NamedTuple):
    """The map `(x - offset) * factor`, with one value for each channel or feature.

    Token ids have neither, so for them both are empty, and the ids stay as they are.
    """

    offset: np.ndarray
    factor: np.ndarray


def fit_scaling(x_train: np.ndarray, scaling: str = "symmetric", inputs: str = "pixels") -> Scaling:
    """Returns the scaling of that name for these training examples.

    `symmetric` takes uint8 to [-1, 1] and leaves floats as they are. `unit` takes uint8 from
    0..255, and floats from each channel's range, to [0, 1]. `standard` gives each channel mean 0
    and variance 1. `none` changes nothing.

    `inputs` is the data set's. A `table` has columns in many units, so there `symmetric` means
    `standard`. `tokens` are never scaled.
    """
    fit = look_up("data.scaling", scaling, _FITS)
    look_up("inputs", inputs, dict.fromkeys(INPUTS))
    if inputs == "tokens":
        if scaling not in ("symmetric", "none"):
            raise InputError(f"data.scaling={scaling} cannot apply to token ids. Leave it out.")
        return Scaling(np.zeros(0, np.float32), np.ones(0, np.float32))
    if inputs == "table" and scaling == "symmetric":
        fit = _standard
    offset, divisor = (np.full(x_train.shape[-1], value, np.float64) for value in fit(x_train))
    factor = 1 / np.where(divisor > 0, divisor, 1)  # a constant channel is only shifted
    if inputs == "table" and scaling != "none":
        # The weights of a constant column are never trained, so other values must not reach them.
        factor[x_train.min(axis=0) == x_train.max(axis=0)] = 0
    return Scaling(offset.astype(np.float32), factor.astype(np.float32))


def scale(x: jax.Array | np.ndarray, scaling: Scaling) -> jax.Array:
    """Returns `x`, with any leading axes, scaled and as float32. Token ids stay integers."""
    if not np.size(scaling.factor):
        return jnp.asarray(x, jnp.int32)
    offset, factor = (jnp.broadcast_to(value, x.shape) for value in scaling)
    return (jnp.asarray(x, jnp.float32) - offset) * factor


_OffsetAndDivisor = tuple[np.ndarray | float, np.ndarray | float]


def _symmetric(x: np.ndarray) -> _OffsetAndDivisor:
    return (127.5, 127.5) if x.dtype == np.uint8 else (0, 1)


def _unit(x: np.ndarray) -> _OffsetAndDivisor:
    if x.dtype == np.uint8:
        return 0, 255
    # The examples are reduced first, because NumPy is many times slower if the last axis is short.
    low = x.min(axis=0).reshape(-1, x.shape[-1]).min(axis=0)
    high = x.max(axis=0).reshape(-1, x.shape[-1]).max(axis=0)
    return low, high - low


def _standard(x: np.ndarray) -> _OffsetAndDivisor:
    def channel_mean(total: np.ndarray) -> np.ndarray:
        return total.reshape(-1, x.shape[-1]).mean(axis=0) / len(x)

    mean = channel_mean(x.sum(axis=0, dtype=np.float64))
    center = np.full(x.shape[1:], mean)
    squares = np.zeros(x.shape[1:])
    for chunk in np.array_split(x, 1 + x.size // _CHUNK):
        squares += np.square(chunk - center).sum(axis=0)
    return mean, np.sqrt(channel_mean(squares))


_FITS = {"symmetric": _symmetric, "unit": _unit, "standard": _standard, "none": lambda x: (0, 1)}
SCALINGS = tuple(_FITS)
