"""Decides how each column becomes features, from the training rows, and applies that to any rows.

The decision for a column is a dict that JSON can hold. It has the column's `name` and `kind`, and
whether a feature `flags_gaps`. Numbers and dates have a `fill`, and categories their `categories`.
"""

import functools
import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from absl import logging

from normfed.data import limits
from normfed.data.labels import abridge
from normfed.data.tables import cells
from normfed.data.tables.formats import Table

MAX_CATEGORIES = 100
# In fewer rows than this, values may all differ by chance.
_FEW_ROWS = 20

Column = dict[str, Any]
UsualMark = Callable[[str], str | None]


def usual_mark(table: Table) -> UsualMark:
    """Returns the function that tells `cells.decimal_mark` what is usual in this file."""

    @functools.cache
    def shown_by_other_columns() -> set[str]:
        shown = set()
        for _, column in table.rows.head(1000).items():
            fits = cells.marks_that_fit(column[~cells.gaps(column, among_numbers=True)])
            if len(marks := [mark for mark in fits if fits[mark].all()]) == 1:
                shown.add(marks[0])
        return shown

    def decide(occurring: str) -> str | None:
        shown = shown_by_other_columns()
        # A workbook's real numbers arrive with points, whatever those stored as text have.
        if len(shown) > 1 or (shown == {","} and not table.separator and occurring == "."):
            return None
        if shown:
            return next(iter(shown))
        # Semicolons separate the cells where the comma is the decimal mark.
        return occurring if occurring == ("," if table.separator == ";" else ".") else None

    return decide


def fit(column: pd.Series, is_train: np.ndarray, usual: UsualMark) -> Column | None:
    """Returns how to encode the column, or None if it can tell a model nothing. Logs which."""
    present = column[~cells.gaps(column, among_numbers=True)]
    if present.empty:
        logging.info("Column %r: left out, as it is empty.", column.name)
        return None
    if mark := cells.decimal_mark(present, usual):
        return _fit_quantity(column[is_train], {"kind": "number", "decimal_mark": mark})
    if order := cells.date_order(present):
        return _fit_quantity(column[is_train], {"kind": "date", "order": order})
    return _fit_categories(column[is_train])


def adapt(how: Column, column: pd.Series, usual: UsualMark) -> Column:
    """Returns the decision for new rows, which may spell their numbers and dates in another way."""
    if how["kind"] == "category":
        known = {cells.name_key(name) for name in how["categories"]}
        present = column[~cells.gaps(column)].unique()
        if new := [name for name in present if cells.name_key(name) not in known]:
            logging.warning(
                "In the column %r, these are none of the categories that were trained on, and set "
                "no feature: %s.",
                column.name,
                abridge(new),
            )
        return how
    present = column[~cells.gaps(column, among_numbers=True)]
    if how["kind"] == "number":
        return how | {"decimal_mark": cells.decimal_mark(present, usual) or "."}
    return how | {"order": cells.date_order(present, how["order"]) or how["order"]}


def encode(rows: pd.DataFrame, columns: Sequence[Column]) -> np.ndarray:
    """Returns the features of the rows as float32, with each column's flag after its values."""
    widths = _widths(columns)
    limits.check_size(4 * len(rows) * sum(widths), f"The table, with {sum(widths):,} features,")
    # Each feature is contiguous while it is written, which is several times faster.
    x = np.zeros((sum(widths), len(rows)), np.float32)
    for column, part in zip(columns, np.split(x, np.cumsum(widths)[:-1]), strict=True):
        if column["kind"] == "category":
            codes, distinct = rows[column["name"]].factorize()
            place = {cells.name_key(name): i for i, name in enumerate(column["categories"])}
            places = np.array([place.get(cells.name_key(n), -1) for n in distinct], int)[codes]
            part[places[places >= 0], np.flatnonzero(places >= 0)] = 1
            missing = cells.gaps(pd.Series(distinct))[codes]
        else:
            values = _quantities(rows[column["name"]], column)
            missing = np.isnan(values)
            part[0] = np.where(missing, column["fill"], values)
        if column["flags_gaps"]:
            part[-1] = missing
    return x.T


def refill(
    xs: Sequence[np.ndarray], columns: Sequence[Column]
) -> tuple[list[np.ndarray], list[Column]]:
    """Returns the features and the columns, with flagged gaps filled from the first of `xs`."""
    xs, refitted = [x.copy() for x in xs], []
    for column, end in zip(columns, np.cumsum(_widths(columns)), strict=True):
        if "fill" in column and column["flags_gaps"]:
            value, flag = end - 2, end - 1
            known = xs[0][xs[0][:, flag] == 0, value]
            column = column | {"fill": float(np.median(known)) if len(known) else 0.0}
            for x in xs:
                x[x[:, flag] == 1, value] = column["fill"]
        refitted.append(column)
    return xs, refitted


def _widths(columns: Sequence[Column]) -> list[int]:
    return [len(column.get("categories", [0])) + column["flags_gaps"] for column in columns]


def _quantities(column: pd.Series, how: Column) -> np.ndarray:
    if how["kind"] == "date":
        return cells.days(column, how["order"])
    return cells.numbers(column, how["decimal_mark"])


def _fit_quantity(column: pd.Series, how: Column) -> Column | None:
    values = _quantities(column, how)
    known = values[~np.isnan(values)]
    num_gaps = len(values) - len(known)
    if not len(known) or (not num_gaps and known.min() == known.max()):
        return _constant(column)
    fill = float(np.median(known))
    logging.info(
        "Column %r: %s from %g to %g%s.",
        column.name,
        "numbers" if how["kind"] == "number" else "dates, as days since 1970,",
        known.min(),
        known.max(),
        f"; {num_gaps} gaps are flagged and filled with the median, {fill:g}" if num_gaps else "",
    )
    if how["kind"] == "number" and _looks_like_id(column.name, known):
        logging.warning(
            "The column %r looks like an id, from which a model can learn the order of the rows. "
            "Delete it from the file, or name it in data.client_feature if it tells the client.",
            column.name,
        )
    return {"name": column.name, **how, "fill": fill, "flags_gaps": bool(num_gaps)}


def _looks_like_id(name: str, values: np.ndarray) -> bool:
    if (values != np.round(values)).any():
        return False
    if re.search(r"(^|[\W_])(?i:id|index)$|[a-z](Id|ID)$", name):
        return True
    return (
        len(values) > _FEW_ROWS
        and len(pd.unique(values)) == len(values)
        and (np.ptp(values) < 2 * len(values) or bool((np.diff(values) > 0).all()))
    )


def _fit_categories(column: pd.Series) -> Column | None:
    missing = cells.gaps(column)
    present = column[~missing]
    if present.nunique() > max(_FEW_ROWS, len(present) / 2):
        logging.warning(
            "Leaving out the column %r, which looks like an id or free text: most of its values "
            "differ. Delete it from the file, or name it in data.client_feature if it tells the "
            "client.",
            column.name,
        )
        return None
    codes, names = cells.names(present)
    if len(names) + missing.any() < 2:
        return _constant(column)
    if len(names) > MAX_CATEGORIES:
        logging.warning(
            "The column %r has %d categories, and only the %d most common become features. If it "
            "is an id, delete it from the file or name it in data.client_feature.",
            column.name,
            len(names),
            MAX_CATEGORIES,
        )
        common = np.argsort(-np.bincount(codes), kind="stable")[:MAX_CATEGORIES]
        names = [names[code] for code in sorted(common)]
    logging.info(
        "Column %r: %d categories (%s)%s.",
        column.name,
        len(names),
        abridge(names),
        f"; {missing.sum()} gaps are flagged" if missing.any() else "",
    )
    flags_gaps = bool(missing.any())
    return {"name": column.name, "kind": "category", "categories": names, "flags_gaps": flags_gaps}


def _constant(column: pd.Series) -> Column | None:
    logging.info("Column %r: left out, as it is the same in every training row.", column.name)
    return None
