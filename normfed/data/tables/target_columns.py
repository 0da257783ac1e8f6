"""Reads the columns that `data.target` names as classes, numbers or flags."""

import re

import numpy as np
import pandas as pd
from absl import logging

from normfed.data import labels, limits
from normfed.data.tables import cells
from normfed.data.tables.features import UsualMark
from normfed.errors import InputError

_YES, _NO = ("1", "yes", "y", "true", "t"), ("0", "no", "n", "false", "f")

_Targets = tuple[np.ndarray, tuple[str, ...]]


def gaps(columns: pd.DataFrame, kind: str) -> np.ndarray:
    """Returns which rows lack a target."""
    if kind == "tokens":
        return (columns == "").any(axis=1).to_numpy(bool)
    if kind == "flags" and _is_list(columns):  # An empty list means that no label applies.
        return cells.gaps(columns.iloc[:, 0]) & (columns.iloc[:, 0] != "").to_numpy(bool)
    return np.any([cells.gaps(column, kind != "classes") for _, column in columns.items()], axis=0)


def encode(columns: pd.DataFrame, kind: str, usual_mark: UsualMark) -> _Targets:
    """Returns the targets of rows without gaps, and a name for each of a model's outputs."""
    if kind == "classes":
        y, names = _classes(columns.iloc[:, 0])
    elif kind == "flags" and _is_list(columns):
        y, names = _listed_flags(columns.iloc[:, 0])
    else:
        parts = [
            _flags(column) if kind == "flags" else _numbers(column, usual_mark)
            for _, column in columns.items()
        ]
        y, names = np.stack(parts, axis=1), tuple(columns.columns)
    logging.info(
        "Column %r: the target, as %s (%s).", ",".join(columns.columns), kind, labels.abridge(names)
    )
    return y, names


def _classes(column: pd.Series) -> _Targets:
    fits = cells.marks_that_fit(column.drop_duplicates())
    if len(fits["."]) > labels.MANY_CLASSES and (fits["."] | fits[","]).mean() > 0.9:
        labels.warn_of_quantity(f"The target {column.name!r}", len(fits["."]))
    elif len(fits["."]) > max(labels.MANY_CLASSES, len(column) / 2):
        raise InputError(
            f"Most values of the target {column.name!r} differ, so they are no classes. To "
            "predict the characters of a text, set task.kind=next_token."
        )
    codes, spellings = cells.names(column)
    order, names = labels.encode({"y": np.array(spellings)})
    return order["y"][codes], names


def _numbers(column: pd.Series, usual_mark: UsualMark) -> np.ndarray:
    mark = cells.decimal_mark(column, usual_mark)
    if mark is None:
        cells.refuse(
            column,
            ~cells.marks_that_fit(column)["."],
            "but this task predicts numbers. To predict names, set task.kind=classification.",
        )
    return cells.numbers(column, mark).astype(np.float32)


def _answers(column: pd.Series) -> np.ndarray:
    """Returns 1 for each yes, 0 for each no, and -1 for anything else."""
    codes, distinct = column.factorize()
    answer = dict.fromkeys(_YES, 1) | dict.fromkeys(_NO, 0)
    found = [answer.get(cells.name_key(cell).lower(), -1) for cell in distinct]
    return np.array(found, np.int32)[codes]


def _flags(column: pd.Series) -> np.ndarray:
    answers = _answers(column)
    if (answers < 0).any():
        cells.refuse(column, answers < 0, "but a label needs 1 or 0, yes or no, or true or false.")
    return answers


def _is_list(columns: pd.DataFrame) -> bool:
    """Whether the target is one column whose cells list labels, such as `cough; fever`."""
    first = columns.iloc[:, 0]
    return columns.shape[1] == 1 and bool((_answers(first[~cells.gaps(first)]) < 0).any())


def _listed_flags(column: pd.Series) -> _Targets:
    listed = [
        (row, name)
        for row, cell in enumerate(column.tolist())
        for part in re.split("[,;|]", cell)
        if (name := part.strip(" []'\""))
    ]
    codes, names = cells.names(pd.Series([name for _, name in listed], name=column.name))
    limits.check_size(4 * len(column) * len(names), f"The target, with {len(names):,} labels,")
    y = np.zeros((len(column), len(names)), np.int32)
    y[[row for row, _ in listed], codes] = 1
    return y, tuple(names)
