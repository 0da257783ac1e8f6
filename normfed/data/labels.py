"""Numbers labels and client ids from 0, however they were written."""

import re
import unicodedata
from collections.abc import Iterable, Mapping

import numpy as np
from absl import logging

from normfed.errors import InputError

# More distinct numbers than this are more likely a quantity than a set of classes.
MANY_CLASSES = 20


def encode(columns: Mapping[str, np.ndarray]) -> tuple[dict[str, np.ndarray], tuple[str, ...]]:
    """Returns int32 codes for each column, in one numbering, and the name of each code.

    Names are in numerical order if all are whole numbers, and otherwise alphabetical.
    """
    distinct = {}
    for key, column in columns.items():
        values, inverse = np.unique(_as_vector(key, column), return_inverse=True)
        distinct[key] = [_name(key, value) for value in values.tolist()], inverse
    ordered = in_order({name for names, _ in distinct.values() for name in names})
    code = {name: index for index, name in enumerate(ordered)}
    codes = {
        key: np.array([code[name] for name in names], np.int32)[inverse]
        for key, (names, inverse) in distinct.items()
    }
    return codes, tuple(ordered)


def in_order(names: Iterable[str]) -> list[str]:
    ordered = sorted(names)
    are_numbers = all(re.fullmatch(r"[-+]?\d{1,4000}", name) for name in ordered)
    return sorted(ordered, key=int) if are_numbers else ordered


def check_classes(ys: Mapping[str, np.ndarray], names: tuple[str, ...]) -> None:
    """Checks that `y_train` has classes to tell apart, and that `y_test` has the same ones."""
    trained = np.unique(ys["y_train"])
    if len(trained) < 2:
        raise InputError(
            f"Every training example has the label {names[trained[0]]!r}; "
            "classification needs at least two classes."
        )
    tested = np.unique(ys.get("y_test", trained))
    unseen = np.setdiff1d(tested, trained)
    listed = abridge(names[code] for code in unseen)
    if len(unseen) == len(tested):
        raise InputError(
            f"The test labels ({listed}) are none of the training labels "
            f"({abridge(names[code] for code in trained)}). Label both splits alike, or set "
            "task.kind=regression if they are quantities."
        )
    if len(unseen):
        logging.warning("These test labels occur in no training example: %s.", listed)


def need_classes(source: object, kind: str | None) -> None:
    """Refuses to read other labels than classes from a source that has nothing else."""
    if kind not in (None, "classes"):
        raise InputError(
            f"data.name={str(source)!r} has a class for each example, but the task predicts "
            f"{kind}. Set task.kind=classification, or give a table or an .npz."
        )


def is_quantity(values: np.ndarray) -> bool:
    """Whether these numbers, the training examples' targets, measure something or name classes.

    Classes are few, as the grades 0, 0.5, 1 and 2 are, or else numbered from 0 or 1 with hardly a
    gap. In either case they repeat.
    """
    distinct = np.unique(values)
    are_whole, repeat = (distinct == np.round(distinct)).all(), 2 * len(distinct) <= values.size
    if len(distinct) <= MANY_CLASSES:
        return not (are_whole or repeat)
    are_numbered = are_whole and distinct[0] in (0, 1) and len(distinct) > 0.8 * distinct[-1]
    return not (are_numbered and repeat)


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
            "Give one value for each example: soft and multiple labels are not supported as "
            "classes. For several labels at once, set task.kind=multilabel."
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
    cure = " To predict a quantity, set task.kind=regression." if key.startswith("y") else ""
    raise InputError(f"{key} holds {value}; its values must be whole numbers or strings.{cure}")
