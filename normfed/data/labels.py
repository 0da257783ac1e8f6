"""Numbers labels and client ids from 0, however they were written."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np

from normfed.errors import InputError


def encode(columns: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """Returns int32 codes for each column, in one numbering, and the name of each code.

    Names are in numerical order if all are whole numbers, and otherwise alphabetical.
    """
    distinct = {}
    for key, column in columns.items():
        values, inverse = np.unique(_as_vector(key, column), return_inverse=True)
        distinct[key] = [_name(key, value) for value in values.tolist()], inverse
    ordered = sorted({name for names, _ in distinct.values() for name in names})
    if all(re.fullmatch(r"[-+]?\d+", name) for name in ordered):
        ordered.sort(key=int)
    code = {name: index for index, name in enumerate(ordered)}
    codes = {
        key: np.array([code[name] for name in names], np.int32)[inverse]
        for key, (names, inverse) in distinct.items()
    }
    return codes, tuple(ordered)


def abridge(names: Iterable[object], limit: int = 8) -> str:
    """Lists the first few names, for a message."""
    listed = [str(name) for name in names]
    return ", ".join(listed[:limit]) + (", ..." if len(listed) > limit else "")


def _as_vector(key: str, column: np.ndarray) -> np.ndarray:
    if column.ndim == 0 or max(column.shape) == column.size:
        return column.reshape(-1)
    if column.ndim != 2 or column.dtype.kind not in "biuf":
        raise InputError(f"{key} has shape {column.shape}; it needs one value for each example.")
    one_hot = ((column == 1).sum(axis=1) == 1) & ((column != 0).sum(axis=1) == 1)
    if not one_hot.all():
        raise InputError(
            f"{key} has shape {column.shape}, but row {one_hot.argmin()} is not one-hot. "
            "Give one value for each example: soft and multiple labels are not supported."
        )
    return column.argmax(axis=1)


def _name(key: str, value: object) -> str:
    if isinstance(value, bytes):
        value = value.decode(errors="backslashreplace")
    if isinstance(value, str):
        if not value.strip():
            raise InputError(f"{key} holds an empty string; every example needs a value.")
        # macOS writes an accented letter as two code points, other systems as one.
        return unicodedata.normalize("NFC", value.strip())
    if isinstance(value, int) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    raise InputError(f"{key} holds {value}; its values must be whole numbers or strings.")
