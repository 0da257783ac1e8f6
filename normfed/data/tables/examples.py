"""Makes a data set of a table's rows: its clients, its targets, its test rows and its features."""

import collections
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from absl import logging

from normfed.data import labels, tokens
from normfed.data.dataset import Dataset, Split, fifth, ranks, select
from normfed.data.options import Options
from normfed.data.tables import cells, features, formats, header, target_columns
from normfed.errors import InputError


def load(paths: Sequence[Path], options: Options) -> Dataset:
    """Loads one table, or a training and a test table."""
    target, client_feature = options.target, options.client_feature
    kind, sequence_length = options.labels or "classes", options.sequence_length
    tables = [formats.read(path, [target, client_feature]) for path in paths]
    first = tables[0].rows
    targets = header.find_all(first, target, "data.target")
    owners = header.find_all(first, client_feature, "data.client_feature")
    if not targets:
        raise InputError(
            f"Set data.target to the column of {paths[0]} to predict, or for "
            f"task.kind=next_token to the one with the text: {header.listing(first)}."
        )
    if len(targets) > 1 and kind in ("classes", "tokens"):
        raise InputError(
            f"data.target={target!r} names several columns, which only task.kind=multilabel and "
            "task.kind=regression predict."
        )
    parts = [
        _with_targets(_columns(table.rows, first.columns, f"In {path}, "), targets, kind)
        for table, path in zip(tables, paths, strict=True)
    ]
    rows = pd.concat(parts, keys=[path.name for path in paths]) if parts[1:] else parts[0]
    is_test = np.arange(len(rows)) >= len(parts[0])
    clients, client_names = _clients(rows, owners)
    if kind == "tokens":
        texts = [_texts(rows[targets[0]][part], clients[part]) for part in (~is_test, is_test)]
        logging.info("Column %r: the text. No other column is a feature.", targets[0])
        return tokens.from_texts(texts[0], texts[1], client_names, sequence_length)

    usual_mark = features.usual_mark(tables[0]._replace(rows=rows))
    y, class_names = target_columns.encode(rows[targets], kind, usual_mark)
    if not is_test.any():
        is_test = _test_rows(clients, y if kind == "classes" else np.zeros(len(y), int))
    if kind == "classes":
        labels.check_classes({"y_train": y[~is_test], "y_test": y[is_test]}, class_names)
    others = [name for name in rows.columns if name not in (*targets, *owners)]
    columns = [fit for name in others if (fit := features.fit(rows[name], ~is_test, usual_mark))]
    # In this order, the features do not depend on the order of the file's columns.
    columns.sort(key=lambda column: header.key(column["name"]))
    if not columns:
        raise InputError(
            f"{paths[0]} has no column to predict {target!r} from. To predict the characters of "
            "a text, set task.kind=next_token."
        )
    everything = Split(features.encode(rows, columns), y, clients if owners else None)
    train, test = select(everything, ~is_test), select(everything, is_test)
    logging.info("The table has %d training rows and %d test rows.", len(train.y), len(test.y))
    return Dataset(train, test, class_names, client_names, "table", {"columns": columns}, kind)


def encode(raw: Any, columns: Sequence[features.Column]) -> np.ndarray:
    """Returns the features of new rows: a file, or whatever `pandas.DataFrame` takes."""
    return _features(_read(raw, [column["name"] for column in columns]), columns)


def labelled(
    raw: Any, columns: Sequence[features.Column], target: str, kind: str
) -> tuple[np.ndarray, np.ndarray, tuple[str, ...]]:
    """Like `encode`, for rows that hold their targets. Also returns those, and their names."""
    table = _read(raw, [target, *(column["name"] for column in columns)])
    targets = header.find_all(table.rows, target, "data.target")
    table = table._replace(rows=_with_targets(table.rows, targets, kind))
    y, names = target_columns.encode(table.rows[targets], kind, features.usual_mark(table))
    return _features(table, columns), y, names


def texts(path: Path, target: str) -> list[str]:
    """Returns a table's column of text as one passage."""
    rows = formats.read(path, [target]).rows
    column = _with_targets(_columns(rows, [target], "data.target="), [target], "tokens")[target]
    return [" ".join(column.tolist())]


def _read(raw: Any, names: list[str]) -> formats.Table:
    if isinstance(raw, str | os.PathLike):
        return formats.read(Path(raw).expanduser(), names)
    is_one_row = isinstance(raw, dict) and not any(map(np.ndim, raw.values()))
    is_one_row = is_one_row or (isinstance(raw, pd.Series) and names[-1] in raw.index)
    return formats.from_frame(pd.DataFrame([raw] if is_one_row else raw))


def _features(table: formats.Table, columns: Sequence[features.Column]) -> np.ndarray:
    names = [column["name"] for column in columns]
    table = table._replace(rows=_columns(table.rows, names, "The feature "))
    usual_mark = features.usual_mark(table)
    adapted = [features.adapt(how, table.rows[how["name"]], usual_mark) for how in columns]
    return np.ascontiguousarray(features.encode(table.rows, adapted))


def _columns(rows: pd.DataFrame, names: Sequence[str], role: str) -> pd.DataFrame:
    """Returns these columns under these names, however `rows` spells and orders them."""
    return rows[[header.find(rows, name, role) for name in names]].set_axis(names, axis=1)


def _with_targets(rows: pd.DataFrame, targets: list[str], kind: str) -> pd.DataFrame:
    """Leaves out the rows without a target, among which are notes below the table."""
    missing = target_columns.gaps(rows[targets], kind)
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


def _clients(rows: pd.DataFrame, owners: list[str]) -> tuple[np.ndarray, tuple[str, ...]]:
    """Returns the code of each row's client, and the clients' names. Without any, all are 0."""
    if not owners:
        return np.zeros(len(rows), np.int32), ()
    codes, names = np.zeros(len(rows), int), [""]
    for owner in owners:
        column = rows[owner]
        if (empty := column.isin(["", "?"]).to_numpy(bool)).any():
            cells.refuse(column, empty, "but every row needs a client. Fill it in, or delete it.")
        own_codes, own = cells.ids(column)
        if doubtful := [n for n in own if cells.is_gap(n)]:
            logging.warning("In the column %r, %s names a client.", owner, " and ".join(doubtful))
        codes, pairs = pd.factorize(codes * len(own) + own_codes)
        # A slash inside a name is doubled, so that two clients never get the same name.
        own = [name.replace("/", "//") for name in own] if len(owners) > 1 else own
        names = [f"{names[pair // len(own)]}/{own[pair % len(own)]}" for pair in pairs]
    order, client_names = labels.encode({"client": np.array([name[1:] for name in names])})
    spellings = collections.Counter(map(cells.name_key, client_names))
    if alike := [name for name in client_names if spellings[cells.name_key(name)] > 1]:
        logging.warning(
            "These clients differ only in letter case or spelling, and are kept apart: %s. Spell "
            "them alike to merge them.",
            labels.abridge(sorted(alike, key=cells.name_key)),
        )
    logging.info("Column %r: %d clients.", ",".join(owners), len(client_names))
    return order["client"][codes], client_names


def _texts(column: pd.Series, clients: np.ndarray) -> list[tuple[str, int]]:
    """Joins each client's texts, in the order of the file, with a space between them."""
    texts: dict[int, list[str]] = {}
    for text, client in zip(column.tolist(), clients.tolist(), strict=True):
        texts.setdefault(client, []).append(text)
    return [(" ".join(texts[client]), client) for client in sorted(texts)]


def _test_rows(clients: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Marks a fixed fifth of each client's rows, spread evenly over its classes."""
    shuffled = np.random.default_rng([0, *b"test_rows"]).permutation(len(clients))
    rank, size = ranks(clients, shuffled[np.argsort(classes[shuffled], kind="stable")])
    # A row is marked where the running count of test rows steps up. Each client's count starts at
    # a random point, so that small clients do not all give up the same class.
    start = np.random.default_rng([1, *b"test_rows"]).integers(2**31, size=clients.max() + 1)
    count = fifth(size)
    is_test = (rank * count + start[clients]) % size < count
    if not is_test.any():
        raise InputError(
            "No row can be held out for testing, because each client has only one. Name a column "
            "in data.client_feature whose values repeat."
        )
    return is_test
