"""Checks the targets of each kind, and names the outputs that a model needs for them.

Unless `task.kind` or `labels=` names their kind, the training targets decide:

- Classification: names, one-hot rows, up to 20 different numbers that are whole or repeat, or more
  whole numbers that repeat and run from 0 or 1 with few gaps.
- Regression: other numbers, such as 47.3 and 52.8, or ages.
- Multilabel: rows of zeros and ones.
- Next token: no targets beside `tokens_train`, or LEAF's text.

Classes are renumbered from 0, in numerical or else alphabetical order, and `class_names` keeps
their names. Missing labels, fractional classes and a single class are refused. A test label that no
training example has gets a warning.
"""

import numpy as np

from normfed.data import labels, limits
from normfed.errors import InputError

_Arrays = dict[str, np.ndarray]


def judge(y: np.ndarray) -> str:
    """Returns the kind of these training targets. What fits none is refused later, as classes."""
    if y.dtype.kind not in "biuf" or y.ndim not in (1, 2) or not np.isfinite(y).all():
        return "classes"
    if max(y.shape) == y.size:
        return "numbers" if y.dtype.kind != "b" and labels.is_quantity(y) else "classes"
    if y.min() >= 0 and np.allclose(y.sum(axis=1), 1, atol=1e-3):  # one-hot, or soft labels
        return "classes"
    if np.isin(y, (0, 1)).all():
        return "flags" if (y != y[0]).any() else "classes"
    return "numbers" if labels.is_quantity(y) else "classes"


def encode(ys: _Arrays, kind: str) -> tuple[_Arrays, tuple[str, ...]]:
    """Returns each split's targets as they are stored, and a name for each output."""
    if kind == "classes":
        return labels.encode(ys)
    for key, y in ys.items():
        if y.dtype.kind not in "biuf" or not y.ndim:
            raise InputError(
                f"{key} has type {y.dtype} and shape {y.shape}, but this task needs numbers for "
                "each example. To predict names, set task.kind=classification."
            )
    limits.check_size(sum(4 * y.size for y in ys.values()), "The targets")
    convert = {"flags": _flags, "numbers": _numbers, "arrays": _arrays}[kind]
    ys = {key: convert(key, y) for key, y in ys.items()}
    first = ys["y_train"]
    if any(y.shape[1:] != first.shape[1:] or y.dtype != first.dtype for y in ys.values()):
        raise InputError("y_train and y_test differ in shape or type. Save both splits alike.")
    if kind == "arrays" and first.dtype == np.int32:
        count = max(int(y.max()) for y in ys.values()) + 1
    else:
        count = first.shape[-1] if first.ndim > 1 else 1
    if count > limits.MAX_VOCABULARY:
        raise InputError(
            f"The targets need {count:,} outputs; the limit is {limits.MAX_VOCABULARY:,}."
        )
    return ys, tuple(map(str, range(count)))


def check_precision(y: np.ndarray) -> None:
    """Refuses quantities whose differences float32 cannot hold, such as seconds since 1970."""
    if y.dtype.kind not in "iuf" or not y.ndim or np.can_cast(y.dtype, np.float32):
        return
    with np.errstate(all="ignore"):
        middle, spread = np.median(y, axis=0), y.std(axis=0)
        if (blurred := (spread > 1e-12 * abs(middle)) & (spread < 1e-5 * abs(middle))).any():
            raise InputError(
                "The targets differ too little for their size to be told apart in float32. "
                f"Subtract a constant such as {np.extract(blurred, middle)[0]:.10g} from them."
            )


def finite_float32(key: str, x: np.ndarray) -> np.ndarray:
    """Returns `x` as float32, or says which example is not finite."""
    with np.errstate(over="ignore"):
        x = np.ascontiguousarray(x, np.float32)
    # In parts, as the data may be larger than the memory.
    parts = np.array_split(x.reshape(len(x), -1), 1 + x.size // 2**24)
    finite = np.concatenate([np.isfinite(part).all(axis=1) for part in parts])
    if not finite.all():
        raise InputError(
            f"{key} has non-finite values (NaN or infinity in float32) in {np.sum(~finite)} of "
            f"{len(x)} examples, first at index {finite.argmin()}. Remove or fill them."
        )
    return x


def _numbers(key: str, y: np.ndarray) -> np.ndarray:
    if y.ndim > 2:
        raise InputError(f"{key} has shape {y.shape}; it needs one row for each example.")
    return finite_float32(key, y.reshape(len(y), -1))


def _flags(key: str, y: np.ndarray) -> np.ndarray:
    y = _numbers(key, y)
    if (other := (y != 0) & (y != 1)).any():
        raise InputError(
            f"{key} holds {y[other][0]:g}, but task.kind=multilabel needs a 0 or a 1 for each "
            "label. For one class for each example, set task.kind=classification."
        )
    return y.astype(np.int32)


def _arrays(key: str, y: np.ndarray) -> np.ndarray:
    if y.dtype.kind == "f":
        return finite_float32(key, y)
    if max(int(y.max()), -int(y.min())) >= 2**31:
        raise InputError(f"{key} holds whole numbers that are too large for 32 bits.")
    return y.astype(np.int32)
