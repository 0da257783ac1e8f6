"""Reads rows by a fitted `encoding`: those that are trained on, and those that come later."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path

import numpy as np
import pandas as pd

from normfed.config.rules import Rules
from normfed.data.dataset import Encoding, Raw, Split
from normfed.data.labels import abridge
from normfed.data.tables import features, formats, header, splitting, target_columns
from normfed.data.tables.formats import Table
from normfed.errors import InputError


def read(raw: Raw, names: Sequence[str]) -> Table:
    """Returns the rows of a file, of one row, or of whatever `pandas.DataFrame` takes."""
    if isinstance(raw, str | os.PathLike):
        return formats.read(Path(raw).expanduser(), names)
    is_one_row = isinstance(raw, Mapping) and not any(map(np.ndim, raw.values()))
    if isinstance(raw, pd.Series):
        is_one_row = header.key(names[-1]) in {header.key(str(name)) for name in raw.index}
    try:
        frame = pd.DataFrame([raw] if is_one_row else raw)
    except (TypeError, ValueError) as error:
        raise InputError(
            f"x is no table ({error}). Give a file's path, a DataFrame or a list of dicts."
        ) from None
    if frame.empty:
        raise InputError("x is empty: the table has no rows.")
    return formats.from_frame(frame)


def feature_names(encoding: Encoding) -> list[str]:
    return [column["name"] for column in encoding["columns"]]


def encode(raw: Raw, encoding: Encoding) -> np.ndarray:
    """Returns the features of new rows, which `read` takes."""
    table = _picked(read(raw, feature_names(encoding)), feature_names(encoding))
    columns = features.respelled(encoding["columns"], table, encoding.get("separator"))
    return np.ascontiguousarray(features.encode(table.rows, columns))


def labelled(
    table: Table, encoding: Encoding, targets: Sequence[str], adapt: bool = False
) -> Split:
    """Returns the examples in rows that all have their targets, under the encoding's names.

    With `adapt`, the file may have been saved in another locale.
    """
    columns, reading = encoding["columns"], encoding["target"]
    if adapt:
        numbers = reading.get("columns", [])
        both = features.respelled([*columns, *numbers], table, encoding.get("separator"))
        columns, reading = both[: len(columns)], reading | {"columns": both[len(columns) :]}
    y = target_columns.encode(table.rows[list(targets)], reading)
    return Split(features.encode(_picked(table, feature_names(encoding)).rows, columns), y)


def with_targets(
    raw: Raw, encoding: Encoding, target: str, kind: str, names: Sequence[str]
) -> Split:
    """Returns the examples of new rows that hold the columns `target`, for the outputs `names`."""
    table = read(raw, [target, *feature_names(encoding)])
    given = table.rows[header.find_all(table.rows, target, "data.target")]
    targets, reading = _matched(given, encoding, kind, names)
    rows = pd.concat([_picked(table, feature_names(encoding)).rows, targets], axis=1)
    rows = target_columns.present(rows, list(targets.columns), kind, reading["listed"])
    table = table._replace(rows=rows)
    reading = _with_numbers(reading, table)
    x, y, *_ = labelled(table, encoding | {"target": reading}, targets.columns, adapt=True)
    return Split(np.ascontiguousarray(x), y)


def as_targets(y: object, encoding: Encoding, kind: str, names: Sequence[str]) -> np.ndarray:
    """Returns targets that come apart from their rows. Columns with names are matched by them."""
    try:
        columns = y.values() if isinstance(y, Mapping) else [y]
        is_one_row = not any(np.asarray(column).ndim for column in columns)
        frame = pd.DataFrame([y] if is_one_row else y)
    except (TypeError, ValueError) as error:
        raise InputError(f"y is neither a column nor a table ({error}).") from None
    if frame.empty:
        raise InputError("y is empty.")
    if not any(isinstance(name, str) for name in frame.columns):
        frame.columns = names if frame.shape[1] == len(names) else [*map(str, frame.columns)]
    targets, reading = _matched(formats.from_frame(frame).rows, encoding, kind, names)
    found = target_columns.encode(targets, _with_numbers(reading, Table(targets)))
    if (missing := np.isnan(found).reshape(len(found), -1).any(axis=1)).any():
        raise InputError(f"Row {missing.argmax() + 1} of y has a gap. Leave that example out.")
    return found


def texts(raw: Raw, target: str, client_feature: str) -> list[str]:
    """Returns a table's column of text, as a passage for each client if the table names them."""
    rows = read(raw, [target]).rows
    (name,) = header.find_all(rows, target, "data.target")
    rows = target_columns.present(rows, [name], "tokens", listed=False)
    try:
        owners = header.find_all(rows, client_feature, "data.client_feature")
    except InputError:
        owners = []
    return [text for text, _ in passages(rows[name], splitting.clients(rows, owners)[0])]


def passages(column: pd.Series, clients: np.ndarray) -> list[tuple[str, int]]:
    """Joins each client's texts, in the order of the file, with a space between them."""
    found: dict[int, list[str]] = {}
    for text, client in zip(column.tolist(), clients.tolist(), strict=True):
        found.setdefault(client, []).append(text)
    return [(" ".join(found[client]), client) for client in sorted(found)]


def _picked(table: Table, names: Sequence[str]) -> Table:
    return table._replace(rows=header.pick(table.rows, names, "The feature "))


def _matched(
    given: pd.DataFrame, encoding: Encoding, kind: str, names: Sequence[str]
) -> tuple[pd.DataFrame, target_columns.Reading]:
    """Returns the target columns in the order of the outputs, and how they are read."""
    is_one = given.shape[1] == 1
    if kind == "classes" and not is_one:
        raise InputError(f"The model predicts one class, not {abridge(given.columns)}.")
    # Flags may come as lists or as columns, whichever they were in training.
    listed = kind == "flags" and is_one and (len(names) > 1 or _lists(given, encoding))
    reading = encoding.get("target", {}) | {"kind": kind, "names": names, "listed": listed}
    if kind == "classes" or listed:
        return given, reading
    if is_one and len(names) == 1:
        return given.set_axis(names, axis=1), reading
    return header.pick(given, names, "The model's target "), reading


def _lists(given: pd.DataFrame, encoding: Encoding) -> bool:
    if "target" in encoding:
        return encoding["target"]["listed"]
    return target_columns.is_listed(given, "flags", Rules())


def _with_numbers(reading: target_columns.Reading, table: Table) -> target_columns.Reading:
    """An encoding may lack the reading of its targets, which these rows then decide."""
    if reading["kind"] in ("classes", "flags") or "columns" in reading:
        return reading
    columns, rules = table.rows[list(reading["names"])], Rules(center_before_rounding=False)
    numbers = target_columns.fit_numbers(columns, features.usual_mark(table), rules)
    return reading | {"columns": numbers}
