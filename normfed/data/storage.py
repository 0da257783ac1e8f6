"""Judges what arrays of examples are, and brings them to the shape and type that are stored.

- (N, F) is the rows of a table. It is flattened images if F is the size of a square of 16x16 or
  more and the values look like pixels; `from_arrays(inputs=...)` overrules that.
- (N, T, C) is signals if T is at least 2 C, and either C is below 16 or the values leave 0..255.
  Such a narrow array the other way round is refused, and any other of three axes is grey images.
  So is one of uint8 or booleans with both sides at least 8. With `data.channel_axis` it is always
  signals: (N, T, C) under -1, and (N, C, T) under 1. A last axis of size 1 makes it images.
- Four axes are images, and five are volumes. The channels are last, unless only axis 1 has size 1,
  3 or 4, or in a volume 1 to 4. Cubes (N, S, S, S) of side 8 or more are volumes of one channel.
  `data.channel_axis` overrules both.
- Images and volumes of integers within 0..255 become uint8, and so do booleans, as 0 and 255. All
  other numbers become float32.
- A column or channel that is far from zero, such as seconds since 1970, first loses its median.
  `predict` takes the same off.

Refused are values that are not finite, lengths or shapes that disagree, and one split in integers
beside another in floats.
"""

import math
import mmap

import numpy as np
from absl import logging
from numpy.typing import DTypeLike

from normfed.config.rules import Rules
from normfed.data import targets, tokens
from normfed.data.dataset import Encoding
from normfed.data.limits import check_size
from normfed.errors import InputError

FIRST_AXIS = (1, -2, -3, -4)  # The values of `channel_axis` that put the channels first.
_USUAL_CHANNELS = (1, 3, 4)
_SMALLEST_FLAT_IMAGE = 16 * 16
_NARROWEST_IMAGE = 16  # Of those that are at least twice as long as they are wide.
_SMALLEST_SIDE = 8  # Of a cube, and of an image that only its type shows to be one.

_Arrays = dict[str, np.ndarray]


def judge(x: np.ndarray) -> str:
    """Returns `table` for rows of numbers, unless they are flattened images; else `pixels`."""
    if x.ndim != 2:
        return "table" if x.ndim < 2 else "pixels"
    width = x.shape[1]
    is_square = any(channels * math.isqrt(width // channels) ** 2 == width for channels in (1, 3))
    if width < _SMALLEST_FLAT_IMAGE or not is_square or x.dtype.kind not in "iuf":
        return "table"
    # Pixels share one range, most of them get bright in some image, and unlike flags they have
    # values between the two ends.
    some = x[:: 1 + len(x) // 1000]
    white = 255 if some.max() > 1 else 1
    in_range = some.min() >= 0 and some.max() <= white and ((some > 0) & (some < white)).any()
    return "pixels" if in_range and np.median(some.max(axis=0)) > white / 2 else "table"


def stored_axes(x: np.ndarray, channel_axis: int | None, inputs: str | None, rules: Rules) -> int:
    """How many axes these examples have with their channels: 3 for signals, and 5 for volumes."""
    if x.ndim not in (3, 4):
        return max(x.ndim, 2)
    if not rules.judge_arrays:
        return 4
    if channel_axis is not None:
        return x.ndim
    if inputs:
        return 4
    if x.ndim == 3:
        return 3 if _are_signals(x) else 4
    if len(set(x.shape[1:])) == 1 and x.shape[1] >= _SMALLEST_SIDE:
        logging.info("Reading cubes as volumes. If they are images, set data.channel_axis.")
        return 5
    return 4


def _are_signals(x: np.ndarray) -> bool:
    """Tells (examples, time, channels) from grey images, which are about as wide as high."""
    _, rows, columns = x.shape
    if x.dtype in (np.uint8, bool) and min(rows, columns) >= _SMALLEST_SIDE:
        return False
    if 2 * rows <= columns and rows < _NARROWEST_IMAGE:
        raise InputError(
            f"x_train has shape {x.shape}, which does not show where its channels are. Set "
            "data.channel_axis=1 for (examples, channels, time), or -1 for (examples, time, "
            "channels). Give grey images a last axis of size 1."
        )
    if rows == columns or x.dtype.kind not in "biuf":
        return False
    some = x[:: 1 + len(x) // 1000]
    may_be_pixels = some.min() >= 0 and some.max() <= 255
    if rows >= 2 * columns and (columns < _NARROWEST_IMAGE or not may_be_pixels):
        logging.log(
            logging.INFO if columns < _NARROWEST_IMAGE else logging.WARNING,
            "Reading signals of %d steps and %d channels. If they are grey images, give them a "
            "last axis of size 1.",
            *(rows, columns),
        )
        return True
    if not may_be_pixels or max(rows, columns) >= 2 * min(rows, columns):
        logging.warning(
            "Reading grey images of %dx%d. If they are signals, set data.channel_axis.",
            *x.shape[1:],
        )
    return False


def channels_last(key: str, x: np.ndarray, channel_axis: int | None, ndim: int) -> np.ndarray:
    """Returns the examples with their channels last. `ndim` is that of `stored_axes`."""
    if not 1 <= x.ndim <= 5:
        raise InputError(
            f"{key} has shape {x.shape}; it must be (examples, features), or have the examples, "
            "one to three axes of time or space, and the channels."
        )
    if x.ndim == 2:
        return x
    if x.ndim == ndim == 3:
        return x.swapaxes(1, 2) if channel_axis in FIRST_AXIS else x
    if x.ndim in (1, 3) or (x.ndim, ndim, channel_axis) == (4, 5, None):
        return x[..., None]
    if channel_axis is None:
        usual = _USUAL_CHANNELS if x.ndim == 4 else range(1, 5)  # Scans often come in pairs.
        channels_first = x.shape[1] in usual and x.shape[-1] not in usual
        channel_axis = 1 if channels_first else -1
    if channel_axis % x.ndim not in (1, x.ndim - 1):
        raise InputError(f"data.channel_axis={channel_axis} must be 1 (first) or -1 (last).")
    return np.moveaxis(x, channel_axis, -1)


def shaped(xs: _Arrays, inputs: str, channel_axis: int | None, ndim: int) -> _Arrays:
    """Returns the examples of all splits in one shape, or says why they cannot be."""
    if inputs == "tokens":
        xs = {key: tokens.as_ids(key, x) for key, x in xs.items()}
    else:
        xs = {key: channels_last(key, x, channel_axis, ndim) for key, x in xs.items()}
    shape = xs["x_train"].shape
    if len({x.shape[1:] for x in xs.values()}) > 1:
        raise InputError(
            f"Training examples have shape {shape[1:]} but test examples "
            f"{xs['x_test'].shape[1:]}. Save both splits alike."
        )
    if inputs != "pixels" and len(shape) != 2:
        raise InputError(f"x_train has shape {shape}, but inputs={inputs!r} needs two axes.")
    for key, x in xs.items():
        if not np.can_cast(x.dtype, np.float32, "same_kind"):
            raise InputError(f"{key} has type {x.dtype}; examples must be real numbers.")
    return xs


def fit_offset(x: np.ndarray) -> Encoding | None:
    """Finds the channels that lie so far from zero that float32 would blur them, if any do."""
    if np.can_cast(x.dtype, np.float32):
        return None
    some = x[:: 1 + x.size // 2**22].reshape(-1, x.shape[-1]).astype(np.float64)
    if not np.isfinite(some).all():
        return None  # It is refused when it is stored.
    # Quantiles see through a few stray values, such as a zero that stands for a gap.
    low, middle, high = np.quantile(some, [0.1, 0.5, 0.9], axis=0, method="lower")
    spread = np.where(high > low, high - low, np.ptp(some, axis=0))
    is_far = (spread > 0) & (np.abs(middle) > 1000 * spread)
    return {"offset": np.where(is_far, middle, 0).tolist()} if is_far.any() else None


def as_float32(xs: _Arrays, encoding: Encoding | None = None) -> _Arrays:
    """Returns the examples as float32, less the offset that `encoding` may have."""
    check_size(sum(4 * x.size for x in xs.values() if not _stays_mapped(x, "f4")), "The data")
    if offset := (encoding or {}).get("offset"):
        if len(offset) != (width := next(iter(xs.values())).shape[-1]):
            raise InputError(f"The examples have {width} features or channels, not {len(offset)}.")
        xs = {key: x - np.array(offset) for key, x in xs.items()}
    return {key: targets.finite_float32(key, x) for key, x in xs.items()}


def as_pixels(xs: _Arrays, encoding: Encoding | None) -> _Arrays:
    """Casts all splits to one type, since the type decides how they are scaled."""
    if len({x.dtype.kind in "iu" for x in xs.values()}) > 1:
        raise InputError(
            f"x_train is {xs['x_train'].dtype} but x_test is {xs['x_test'].dtype}, so they may be "
            "on different scales. Save both with one type."
        )
    check_size(sum(x.size for x in xs.values() if not _stays_mapped(x, x.dtype)), "The data")
    if all(x.dtype == bool for x in xs.values()):
        xs = {key: x * np.uint8(255) for key, x in xs.items()}
    if not encoding and all(map(_fits_uint8, xs.values())):
        return {key: np.ascontiguousarray(x, np.uint8) for key, x in xs.items()}
    return as_float32(xs, encoding)


def _stays_mapped(x: np.ndarray, dtype: DTypeLike) -> bool:
    """Whether `x` is a view of a file, and can be stored as `dtype` without a copy."""
    owner: object = x
    while isinstance(owner, np.ndarray):
        owner = owner.base
    as_it_is = x.flags.c_contiguous and x.dtype == dtype and x.dtype in (np.uint8, np.float32)
    return as_it_is and isinstance(owner, mmap.mmap)


def _fits_uint8(x: np.ndarray) -> bool:
    return x.dtype == np.uint8 or (x.dtype.kind in "iu" and x.min() >= 0 and x.max() <= 255)
