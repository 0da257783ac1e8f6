"""Input scaling: fitted once on the host, applied to each batch on the device."""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from normfed.config.rules import CURRENT, Rules
from normfed.data.dataset import INPUTS
from normfed.errors import InputError, look_up

# The variance is summed over this many values at a time, to avoid a float64 copy of all the data.
_CHUNK = 2**22
# Values that all stay below this do not span 0..255.
_DIM = 64


class Scaling(NamedTuple):
    """The map `(x - offset) * factor`, with one value for each channel or feature.

    Token ids have neither, so for them both are empty, and the ids stay as they are.
    """

    offset: Float[np.ndarray, " channels"]
    factor: Float[np.ndarray, " channels"]


def fit_scaling(
    x_train: Real[np.ndarray, "examples *positions channels"],
    scaling: str = "symmetric",
    inputs: str = "pixels",
    rules: Rules = CURRENT,
) -> Scaling:
    """Returns the scaling of that name for these training examples.

    `symmetric` takes pixels from 0..255 to [-1, 1], and leaves images of floats as they are if they
    are of about unit size. It standardizes other floats, and signals. `unit` takes uint8 from
    0..255, and floats from each channel's range, to [0, 1]. Both take uint8 that stays below 64 to
    end at its largest value. `standard` gives each channel mean 0 and variance 1. `none` changes
    nothing.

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
    elif inputs == "pixels" and scaling in ("symmetric", "unit") and rules.judge_arrays:
        fit = _judged(x_train, scaling) or fit
    offset, divisor = (np.full(x_train.shape[-1], value, np.float64) for value in fit(x_train))
    factor = 1 / np.where(divisor > 0, divisor, 1)  # a constant channel is only shifted
    if inputs == "table" and scaling != "none":
        # The weights of a constant column are never trained, so other values must not reach them.
        factor[x_train.min(axis=0) == x_train.max(axis=0)] = 0
    return Scaling(offset.astype(np.float32), factor.astype(np.float32))


def scale(
    x: Real[Array | np.ndarray, "*batch channels"], scaling: Scaling
) -> Real[Array, "*batch channels"]:
    """Returns `x`, with any leading axes, scaled and as float32. Token ids stay integers."""
    if not np.size(scaling.factor):
        return jnp.asarray(x, jnp.int32)
    offset, factor = (jnp.broadcast_to(value, x.shape) for value in scaling)
    return (jnp.asarray(x, jnp.float32) - offset) * factor


_OffsetAndDivisor = tuple[np.ndarray | float, np.ndarray | float]


def _judged(x: np.ndarray, scaling: str) -> Callable[[np.ndarray], _OffsetAndDivisor] | None:
    """The fit for values whose type misleads about their range, or None if it does not."""
    if x.dtype == np.uint8:
        # The first examples mostly settle it, which spares a pass over a large file.
        if x[:1000].max() >= _DIM or not 0 < (white := float(x.max())) < _DIM:
            return None
        return lambda _: (0, white) if scaling == "unit" else (white / 2, white / 2)
    if scaling == "unit":
        return None
    if x.ndim == 3:
        return _standard
    if 0 <= x.min() < _DIM <= x.max() <= 255 and _are_alike(x):
        return lambda _: (127.5, 127.5)
    # The values of a flattened image are all of one channel.
    mean, deviation = map(np.asarray, _standard(x[..., None] if x.ndim == 2 else x))
    is_usual = (abs(mean) <= 3) & (deviation <= 3) & ((deviation >= 0.02) | (deviation == 0))
    return None if is_usual.all() else lambda _: (mean, deviation)


def _are_alike(x: np.ndarray) -> bool:
    """Whether every channel has the range of pixels, and none is a quantity of another unit."""
    return x.ndim == 2 or x.max(axis=0).reshape(-1, x.shape[-1]).max(axis=0).min() >= _DIM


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
