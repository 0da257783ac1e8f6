"""Decides how the columns that `data.target` names become targets, and applies that to any rows.

The decision is a dict that JSON can hold. It has the `kind` of the labels, the `names` of a model's
outputs, whether one column has the flags `listed`, and for numbers the `columns` as `features` has.
"""

import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd
from absl import logging

from normfed.config.rules import Rules
from normfed.data import labels, limits
from normfed.data.tables import cells, features, strays
from normfed.data.tables.features import UsualMark
from normfed.errors import InputError

_YES, _NO = ("1", "yes", "y", "true", "t"), ("0", "no", "n", "false", "f")

Reading = dict[str, Any]


def judge(columns: pd.DataFrame, usual: UsualMark) -> str:
    """Returns the kind of labels that these cells hold."""
    present = [cells.narrow(c[~cells.gaps(c, among_numbers=True)]) for _, c in columns.items()]
    if len(present) > 1:
        return "flags" if (_answers(pd.concat(present)) >= 0).mean() > 0.9 else "numbers"
    # Stray text does not make classes of a quantity. It is refused once the cells are read.
    is_number = cells.are_numbers(present[0])
    numbers = present[0][is_number]
    if numbers.nunique() <= present[0][~is_number].nunique():
        return "classes"
    if not is_number.all() and numbers.nunique() <= labels.MANY_CLASSES:
        return "classes"
    mark = cells.decimal_mark(numbers, usual) if numbers.str.contains("[.,]").any() else None
    values = cells.numbers(numbers, mark or ".")
    return "numbers" if labels.is_quantity(values) else "classes"


def is_listed(columns: pd.DataFrame, kind: str, rules: Rules) -> bool:
    """Whether the target is one column whose cells list labels, such as `cough; fever`."""
    if kind != "flags" or columns.shape[1] > 1:
        return False
    first = columns.iloc[:, 0]
    others = _answers(first[~cells.gaps(first)]) < 0
    return bool(2 * others.sum() > len(others) if rules.screen_columns else others.any())


def present(rows: pd.DataFrame, targets: Sequence[str], kind: str, listed: bool) -> pd.DataFrame:
    """Leaves out the rows without a target, among which are notes below the table."""
    empty = (rows[targets[0]] == "").to_numpy(bool)
    if kind == "tokens":
        missing = empty
    elif listed:  # An empty list means that no label applies.
        missing = cells.gaps(rows[targets[0]]) & ~empty
    else:
        missing = np.any([cells.gaps(rows[name], kind != "classes") for name in targets], axis=0)
    if missing.all():
        raise InputError(f"No row has a value for data.target={','.join(targets)!r}.")
    if not missing.any():
        return rows
    logging.warning(
        "Leaving out %d rows without a value for %s: %s.",
        missing.sum(),
        " or ".join(targets),
        labels.abridge(rows.index[missing][:9]),
    )
    return rows[~missing]


def fit_names(columns: pd.DataFrame, kind: str, listed: bool, rules: Rules) -> Reading:
    """Returns the decision for targets without gaps, but for how their numbers are written."""
    first = columns.iloc[:, 0]
    if kind == "classes":
        names = _class_names(first, rules)
    elif listed:
        names = cells.names(_listed(first)[1], rules.screen_columns)[1]
    else:
        names = list(columns.columns)
    logging.info(
        "Column %r: the target, as %s (%s).", ",".join(columns.columns), kind, labels.abridge(names)
    )
    return {"kind": kind, "names": names, "listed": listed}


def known_rows(
    rows: pd.DataFrame, targets: Sequence[str], reading: Reading
) -> tuple[np.ndarray, list[str]]:
    """Marks the rows whose labels the `reading` all has, and returns the first of the others."""
    if reading["kind"] != "classes" and not reading["listed"]:
        return np.ones(len(rows), bool), []
    column = rows[targets[0]]
    positions, found = _listed(column) if reading["listed"] else (list(range(len(rows))), column)
    is_new = cells.positions(found, reading["names"]) < 0
    is_known = ~np.isin(np.arange(len(rows)), np.array(positions)[is_new])
    return is_known, list(found[is_new].unique()[:9])


def of_public_labels(rows: pd.DataFrame, targets: Sequence[str], reading: Reading) -> pd.DataFrame:
    """Leaves out the rows with a label that the public rows, which gave the `reading`, lack."""
    is_known, others = known_rows(rows, targets, reading)
    if not others:
        return rows
    unknown = labels.abridge(others)
    if is_known.mean() < 0.5:
        raise InputError(
            f"privacy.public_data decides the classes, and lacks those of most rows: {unknown}. "
            "Give it a row of each."
        )
    logging.warning(
        "Leaving out %d rows of classes not in privacy.public_data: %s.", (~is_known).sum(), unknown
    )
    return rows[is_known]


def fit_numbers(columns: pd.DataFrame, usual: UsualMark, rules: Rules) -> list[features.Column]:
    """Returns how each column of a target of numbers is read."""
    found = []
    for name, column in columns.items():
        column = cells.narrow(column)
        if not (mark := cells.decimal_mark(column, usual)):
            strays.check_for_units(column)
            cells.refuse(
                column,
                ~cells.are_numbers(column),
                "but this task predicts numbers. Correct it, or to predict names, set "
                "task.kind=classification and name one column.",
            )
        how = {"name": name, "kind": "number", "decimal_mark": mark}
        found.append(how | features.offset(features.quantities(column, how), rules))
    return found


def encode(columns: pd.DataFrame, reading: Reading) -> np.ndarray:
    """Returns the targets of rows without gaps. The columns are in the order of the outputs."""
    names = reading["names"]
    if reading["kind"] == "classes":
        return _known(columns.iloc[:, 0], names)
    if reading["listed"]:
        limits.check_size(4 * len(columns) * len(names), f"The target, with {len(names):,} labels,")
        y = np.zeros((len(columns), len(names)), np.int32)
        rows, listed = _listed(columns.iloc[:, 0])
        y[rows, _known(listed, names)] = 1
        return y
    if reading["kind"] == "flags":
        return np.stack([_flags(column) for _, column in columns.items()], axis=1)
    pairs = zip(columns.items(), reading["columns"], strict=True)
    return np.stack([features.quantities(c, how) for (_, c), how in pairs], 1).astype(np.float32)


def _class_names(column: pd.Series, rules: Rules) -> list[str]:
    distinct = column.drop_duplicates()
    is_text = cells.are_numbers(distinct).mean() <= 0.9
    if is_text and len(distinct) > max(labels.MANY_CLASSES, len(column) / 2):
        raise InputError(
            f"Most values of the target {column.name!r} differ, so they are no classes. To "
            "predict the characters of a text, set task.kind=next_token."
        )
    spellings = cells.names(column, rules.screen_columns)[1]
    return list(labels.encode({"y": np.array(spellings)})[1])


def _known(column: pd.Series, names: Sequence[str]) -> np.ndarray:
    places = cells.positions(column, names)
    if (places < 0).any():
        known = labels.abridge(names)
        cells.refuse(column, places < 0, f"but the model was not trained on it. It knows: {known}.")
    return places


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


def _listed(column: pd.Series) -> tuple[list[int], pd.Series]:
    """Returns each label that the cells list, after the position of its row."""
    listed = [
        (row, name)
        for row, cell in enumerate(column.tolist())
        for part in re.split("[,;|]", cell)
        if (name := part.strip(" []'\""))
    ]
    rows = [row for row, _ in listed]
    return rows, pd.Series([name for _, name in listed], column.index[rows], name=column.name)
