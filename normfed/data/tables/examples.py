"""Makes a data set of a table's rows: its clients, its targets, its test rows and its features."""

import dataclasses
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd
from absl import logging

from normfed.data import groups, labels, tokens
from normfed.data.dataset import Dataset, Encoding, Split, renumbered, select
from normfed.data.options import Options
from normfed.data.tables import (
    cells,
    features,
    formats,
    header,
    ids,
    new_rows,
    splitting,
    target_columns,
    unseen_rows,
)
from normfed.data.tables.formats import Table
from normfed.errors import InputError


class _Roles(NamedTuple):
    """The columns that the options name, as the table spells them."""

    targets: list[str]
    owners: list[str]
    drop: list[str]
    keep: list[str]
    group: list[str]

    def others(self, rows: pd.DataFrame) -> list[str]:
        return [name for name in rows.columns if name not in (*self.targets, *self.owners)]

    def candidates(self, rows: pd.DataFrame) -> list[str]:
        """The columns that become features, unless they are ids or tell nothing."""
        unused = {*self.drop, *self.group} - {*self.keep}
        return [name for name in self.others(rows) if name not in unused]


class _Rows(NamedTuple):
    """The rows that have a target, of all tables, with what is known of each."""

    table: Table
    is_test: np.ndarray
    clients: np.ndarray
    client_names: tuple[str, ...]


def load(paths: Sequence[Path], options: Options) -> Dataset:
    """Loads one table, or a training and a test table."""
    tables = [formats.read(path, [options.target, options.client_feature]) for path in paths]
    roles = _find_roles(tables[0].rows, paths[0], options)
    if not options.unseen or options.labels == "tokens":
        return _from_tables(tables, paths, roles, options)
    tables = [
        table._replace(rows=header.pick(table.rows, tables[0].rows.columns, f"In {path}, "))
        for table, path in zip(tables, paths, strict=True)
    ]
    ours, theirs = unseen_rows.divided(tables, roles.owners, roles.targets[0], options.unseen)
    dataset = _from_tables(ours, paths[: len(ours)], roles, options)
    places = tables[0].rows.index.get_indexer(ours[0].rows.index)
    dataset = renumbered(dataset, places, len(tables[0].rows))
    if not theirs or not dataset.encoding:
        return dataset
    unseen = unseen_rows.read(theirs, dataset.encoding, roles.targets, roles.owners, roles.group)
    return dataclasses.replace(dataset, unseen=unseen)


def _from_tables(
    tables: Sequence[Table], paths: Sequence[Path], roles: _Roles, options: Options
) -> Dataset:
    public = _read_public(tables[0].rows, roles, options)
    kind, listed = _kind_of_labels(public or tables[0], roles, options)
    parts = [
        target_columns.present(
            header.pick(table.rows, tables[0].rows.columns, f"In {path}, "),
            roles.targets,
            kind,
            listed,
        )
        for table, path in zip(tables, paths, strict=True)
    ]
    if public:
        with_targets = target_columns.present(public.rows, roles.targets, kind, listed)
        public = public._replace(rows=with_targets)
    if public and kind != "tokens":
        encoding = _fit_to_public(public, parts[0], roles, kind, listed, options)
        parts = [
            target_columns.of_public_labels(p, roles.targets, encoding["target"]) for p in parts
        ]
    joined = pd.concat(parts, keys=[path.name for path in paths]) if parts[1:] else parts[0]
    is_test = np.arange(len(joined)) >= len(parts[0])
    rows = _Rows(tables[0]._replace(rows=joined), is_test, *splitting.clients(joined, roles.owners))
    if kind == "tokens":
        return _load_text(rows, public, roles, options)

    if public:
        is_test, together = _split_each_client(rows, roles, encoding, options)
    else:
        encoding, is_test, together = _split_and_fit(rows, roles, kind, listed, options)
    x, y, *_ = new_rows.labelled(rows.table, encoding, roles.targets, adapt=bool(public))
    class_names = tuple(encoding["target"]["names"])
    if kind == "classes":
        labels.check_classes({"y_train": y[~is_test], "y_test": y[is_test]}, class_names)
    everything = Split(x, y, rows.clients if roles.owners else None, together)
    train, test = select(everything, ~is_test), select(everything, is_test)
    places = tables[0].rows.index.get_indexer(parts[0].index)
    train = train._replace(row=places[~is_test[: len(places)]])
    if not parts[1:]:
        test = test._replace(row=places[is_test])
    logging.info("The table has %d training rows and %d test rows.", len(train.y), len(test.y))
    examples = new_rows.labelled(public, encoding, roles.targets) if public else None
    return Dataset(
        *(train, test, class_names, rows.client_names, "table", encoding, kind, examples),
        source_rows=len(tables[0].rows),
    )


def _find_roles(rows: pd.DataFrame, path: Path, options: Options) -> _Roles:
    """Raises for a name that is no column, and for a setting that could have no effect."""
    fields = "target", "client_feature", "drop", "keep", "group"
    named = {name: header.find_all(rows, getattr(options, name), f"data.{name}") for name in fields}
    if not named["target"]:
        raise InputError(
            f"Set data.target to the column of {path} to predict, or for "
            f"task.kind=next_token to the one with the text: {header.listing(rows)}."
        )
    for field, others in [
        ("drop", ("target", "client_feature", "keep")),
        ("keep", ("target", "client_feature")),
        ("group", ("target",)),
    ]:
        for other in others:
            if both := [name for name in named[field] if name in named[other]]:
                raise InputError(
                    f"The column {both[0]!r} is in data.{other}, so data.{field} cannot apply to "
                    "it. Take it out of one of them."
                )
        if named[field] and options.labels == "tokens":
            raise InputError(f"data.{field} has no effect on a table of text. Leave it out.")
    if len(named["group"]) > 1:
        raise InputError(f"data.group={options.group!r} names several columns. Name one.")
    return _Roles(*named.values())


def _read_public(rows: pd.DataFrame, roles: _Roles, options: Options) -> Table | None:
    """Returns the public table, with the columns that it shares with `rows` under their names."""
    if not options.public:
        return None
    table = formats.read(options.public, [options.target])
    keys = {header.key(name) for name in table.rows.columns}
    names = [name for name in rows.columns if name in roles.targets or header.key(name) in keys]
    picked = header.pick(table.rows, names, f"In privacy.public_data={options.public}, ")
    # A message about one of these cells then names its file.
    return table._replace(rows=pd.concat([picked], keys=[options.public.name]))


def _kind_of_labels(table: Table, roles: _Roles, options: Options) -> tuple[str, bool]:
    """Returns the kind of the labels, and whether one column lists them."""
    columns = table.rows[roles.targets]
    kind = options.labels or target_columns.judge(columns, features.usual_mark(table))
    if len(roles.targets) > 1 and kind in ("classes", "tokens"):
        raise InputError(
            f"data.target={options.target!r} names several columns, which only "
            "task.kind=multilabel and task.kind=regression predict."
        )
    return kind, target_columns.is_listed(columns, kind, options.rules)


def _load_text(rows: _Rows, public: Table | None, roles: _Roles, options: Options) -> Dataset:
    (target,) = roles.targets
    logging.info("Column %r: the text. No other column is a feature.", target)
    train, test = (
        new_rows.passages(rows.table.rows[target][part], rows.clients[part])
        for part in (~rows.is_test, rows.is_test)
    )
    return tokens.from_texts(
        train,
        test,
        rows.client_names,
        options.sequence_length,
        rules=options.rules,
        encoding=options.encoding,
        public=[" ".join(public.rows[target].tolist())] if public else None,
    )


def _split_and_fit(
    rows: _Rows, roles: _Roles, kind: str, listed: bool, options: Options
) -> tuple[Encoding, np.ndarray, np.ndarray | None]:
    """Returns the reading that the training rows decide, the test rows, and the groups."""
    frame, rules = rows.table.rows, options.rules
    target = target_columns.fit_names(frame[roles.targets], kind, listed, rules)
    found = _find_ids(frame[~rows.is_test], roles) if rules.screen_columns else {}
    names = [name for name in roles.candidates(frame) if name not in found]
    is_test, together = _split(rows, roles, list(found), names, target, options)
    _check_split(rows, roles, is_test, together)
    decides = ~is_test
    if options.deciding is not None:
        decides &= np.isin(np.arange(len(frame)), np.flatnonzero(decides)[options.deciding])
    columns = _fit_columns(rows.table, decides, names, roles, options)
    return _encoding(rows.table, decides, columns, target, options), is_test, together


def _fit_to_public(
    public: Table, rows: pd.DataFrame, roles: _Roles, kind: str, listed: bool, options: Options
) -> Encoding:
    everything = np.ones(len(public.rows), bool)
    target = target_columns.fit_names(public.rows[roles.targets], kind, listed, options.rules)
    found = _find_ids(public.rows, roles)
    names = [name for name in roles.candidates(public.rows) if name not in found]
    if lacking := [n for n in roles.candidates(rows) if n not in public.rows.columns]:
        logging.warning(
            "These columns are no features, as privacy.public_data lacks them: %s.",
            labels.abridge(lacking),
        )
    columns = _fit_columns(public, everything, names, roles, options)
    return _encoding(public, everything, columns, target, options) | {"public": True}


def _find_ids(rows: pd.DataFrame, roles: _Roles) -> dict[str, str]:
    """Returns the ids but those in `data.keep`, and says which are therefore no features."""
    found = ids.find(rows[roles.others(rows)])
    for name in roles.keep:
        if name not in (*found, *roles.group):
            raise InputError(
                f"data.keep={name!r} has no effect: that column is not left out as an id. Take it "
                "out of data.keep."
            )
        found.pop(name, None)
    for name in roles.candidates(rows):
        if name in found:
            ids.tell(name, found[name])
    return found


def _fit_columns(
    table: Table, is_train: np.ndarray, names: Sequence[str], roles: _Roles, options: Options
) -> list[features.Column]:
    if stored := (options.encoding or {}).get("columns"):
        rows = header.pick(table.rows, [how["name"] for how in stored], "The stored run's column ")
        return features.with_fills(stored, rows[is_train])
    usual, rules = features.usual_mark(_deciding(table, is_train, options)), options.rules
    fits = (features.fit(table.rows[n], is_train, usual, rules, n in roles.keep) for n in names)
    # In this order, the features do not depend on the order of the file's columns.
    columns = sorted(filter(None, fits), key=lambda column: header.key(column["name"]))
    if not columns:
        raise InputError(
            f"The table has no column to predict {options.target!r} from. To use one that looks "
            "like an id, name it in data.keep; to predict a text, set task.kind=next_token."
        )
    return columns


def _encoding(
    table: Table,
    is_train: np.ndarray,
    columns: list[features.Column],
    target: target_columns.Reading,
    options: Options,
) -> Encoding:
    if target["kind"] not in ("classes", "flags"):
        table = _deciding(table, is_train, options)
        usual = features.usual_mark(table)
        numbers = target_columns.fit_numbers(table.rows[target["names"]], usual, options.rules)
        target = target | {"columns": numbers}
    return {"columns": columns, "target": target, "separator": table.separator}


def _deciding(table: Table, is_train: np.ndarray, options: Options) -> Table:
    """The rows that show how numbers are written."""
    return table._replace(rows=table.rows[is_train]) if options.rules.screen_columns else table


def _split(
    rows: _Rows,
    roles: _Roles,
    id_columns: list[str],
    feature_columns: list[str],
    target: target_columns.Reading,
    options: Options,
    seed: int = 0,
) -> tuple[np.ndarray, np.ndarray | None]:
    """Returns the test rows, and the groups that `data.group` and the ids make."""
    frame, keeps_together = rows.table.rows, options.rules.keep_copies_together
    together = splitting.group_codes(frame[roles.group[0]]) if roles.group else None
    if keeps_together:
        # Two tables may each number their rows from the start.
        repeating = [n for n in id_columns if frame[n][~rows.is_test].duplicated().any()]
        together = splitting.by_ids(frame[repeating], together, rows.clients)
    if rows.is_test.any():
        return rows.is_test, together
    targets = frame[roles.targets]
    copies = splitting.copies(frame[feature_columns], targets) if keeps_together else None
    is_classes = target["kind"] == "classes"
    classes = target_columns.encode(targets, target) if is_classes else np.zeros(len(frame), int)
    return splitting.test_rows(rows.clients, classes, groups.join(together, copies), seed), together


def _split_each_client(
    rows: _Rows, roles: _Roles, encoding: Encoding, options: Options
) -> tuple[np.ndarray, np.ndarray | None]:
    """Like `_split`, but each client's rows alone decide which of them are for testing."""
    frame, names = rows.table.rows, [column["name"] for column in encoding["columns"]]
    unused = [name for name in roles.others(frame) if name not in names]
    is_test, together = rows.is_test.copy(), np.arange(len(frame))
    for client, own in pd.Series(rows.clients).groupby(rows.clients).indices.items():
        part = _Rows(Table(frame.iloc[own]), rows.is_test[own], np.zeros(len(own), int), ())
        found = list(ids.find(part.table.rows[unused]))
        seed = zlib.crc32(rows.client_names[client].encode()) if rows.client_names else 0
        held, codes = _split(part, roles, found, names, encoding["target"], options, seed)
        if not rows.is_test.any():
            is_test[own] = held
        if codes is not None:
            together[own] = own[np.unique(codes, return_index=True)[1]][codes]
    found_groups = together if len(np.unique(together)) < len(together) else None
    _check_split(rows, roles, is_test, found_groups)
    return is_test, found_groups


def _check_split(
    rows: _Rows, roles: _Roles, is_test: np.ndarray, together: np.ndarray | None
) -> None:
    splitting.check_test_rows(is_test, together is not None)
    for name in roles.group:
        column = rows.table.rows[name]
        if (codes := splitting.group_codes(column)) is None:
            raise InputError(
                f"data.group={name!r} has no effect: no value of that column repeats. Leave it out."
            )
        if (shared := rows.is_test & np.isin(codes, codes[~rows.is_test])).any():
            cells.refuse(
                column,
                shared,
                "as has the training table, but data.group keeps those rows on one side. Move "
                "them, or give one table.",
            )
    if together is None:
        return
    logging.info("The rows form %d groups, which no split divides.", len(np.unique(together)))
    if np.isin(together[rows.is_test], together[~rows.is_test]).any():
        logging.warning(
            "The test table has ids of the training table, so the scores are not those of new "
            "subjects. Give one table to have it split by id."
        )
