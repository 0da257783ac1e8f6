"""Decides how each column becomes features, from the training rows, and applies that to any rows.

The decision for a column is a dict that JSON can hold. It has the column's `name` and `kind`, and
whether a feature `flags_gaps`. Categories have their `categories`. Numbers have a `decimal_mark`
and dates an `order`; both have a `fill`, and lose an `offset` first if they are far from zero.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from absl import logging

from normfed.config.rules import Rules
from normfed.data import limits
from normfed.data.labels import abridge
from normfed.data.tables import cells, ids, strays
from normfed.data.tables.formats import Table

MAX_CATEGORIES = 100
# This many standard deviations from zero, float32 keeps only twelve bits of what varies.
_FAR = 2**11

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


def fit(
    column: pd.Series, is_train: np.ndarray, usual: UsualMark, rules: Rules, keep: bool = False
) -> Column | None:
    """Returns how to encode the column, or None if it can tell a model nothing. Logs which.

    With `keep`, text becomes categories even if most of its values differ.
    """
    train = column[is_train]
    deciding = cells.narrow(train) if rules.screen_columns else column
    present = deciding[~cells.gaps(deciding, among_numbers=True)]
    if present.empty and (not rules.screen_columns or train[~cells.gaps(train)].nunique() < 2):
        logging.info("Column %r: left out, as it is empty.", column.name)
        return None
    if present.empty or (rules.screen_columns and ids.is_code(column.name)):
        return _fit_categories(train, rules, keep)
    if mark := cells.decimal_mark(present, usual):
        return _fit_quantity(train, {"kind": "number", "decimal_mark": mark}, rules)
    if order := cells.date_order(present):
        return _fit_quantity(train, {"kind": "date", "order": order}, rules)
    if rules.screen_columns and not keep:
        strays.check(present)
    return _fit_categories(train, rules, keep)


def offset(values: np.ndarray, rules: Rules) -> Column:
    """Returns the entry that keeps these numbers apart in float32, if they need one."""
    center = float(np.median(values))
    # Of numbers that float32 holds exactly, such as years, only the mean is rounded.
    far = _FAR * (8 if (values.astype(np.float32) == values).all() else 1)
    is_far = rules.center_before_rounding and abs(center) > far * values.std() > 0
    return {"offset": center} if is_far else {}


def quantities(column: pd.Series, how: Column) -> np.ndarray:
    """Returns numbers or dates as float64 without their offset, and with NaN for gaps."""
    if how["kind"] == "date":
        return cells.days(column, how["order"]) - how.get("offset", 0)
    return cells.numbers(column, how["decimal_mark"]) - how.get("offset", 0)


def respelled(columns: Sequence[Column], table: Table, separator: str | None) -> list[Column]:
    """Returns the decisions for a file that was saved in another locale than the training rows.

    Such a file has another `separator`, and its numbers have the mark that goes with its own.
    """
    mark = "," if table.separator == ";" else "."
    others = [how for how in columns if how.get("decimal_mark", mark) != mark]
    if table.separator in ("", separator) or not others:
        return list(columns)
    found = pd.concat([cells.narrow(table.rows[how["name"]]) for how in others])
    found = found[~cells.gaps(found, among_numbers=True)]
    fits = cells.marks_that_fit(found)
    is_shown = found.str.contains(",").any() if mark == "," else not fits[","].all()
    change = {"decimal_mark": mark} if is_shown and fits[mark].all() else {}
    return [how | change if how in others else how for how in columns]


def encode(rows: pd.DataFrame, columns: Sequence[Column]) -> np.ndarray:
    """Returns the features of the rows as float32, with each column's flag after its values."""
    widths = _widths(columns)
    limits.check_size(4 * len(rows) * sum(widths), f"The table, with {sum(widths):,} features,")
    # Each feature is contiguous while it is written, which is several times faster.
    x = np.zeros((sum(widths), len(rows)), np.float32)
    for how, part in zip(columns, np.split(x, np.cumsum(widths)[:-1]), strict=True):
        column = rows[how["name"]]
        if how["kind"] == "category":
            places = cells.positions(column, how["categories"], how.get("any_case", False))
            part[places[places >= 0], np.flatnonzero(places >= 0)] = 1
            missing = cells.gaps(column)
            if len(how["categories"]) < MAX_CATEGORIES and (new := (places < 0) & ~missing).any():
                logging.warning(
                    "In the column %r, these are none of the categories that are trained on, and "
                    "set no feature: %s.",
                    column.name,
                    abridge(column[new].unique()[:9]),
                )
        else:
            values = quantities(column, how)
            missing = np.isnan(values)
            part[0] = np.where(missing, how["fill"], values)
        if how["flags_gaps"]:
            part[-1] = missing
    return x.T


def with_fills(columns: Sequence[Column], rows: pd.DataFrame) -> list[Column]:
    """Returns the decisions with the fills that `fit` gives for these rows, undoing `refill`."""
    return [
        how | {"fill": float(np.nanmedian(quantities(rows[how["name"]], how)))}
        if "fill" in how and how["flags_gaps"]
        else how
        for how in columns
    ]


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


def _fit_quantity(column: pd.Series, how: Column, rules: Rules) -> Column | None:
    values = quantities(column, how)
    known = values[~np.isnan(values)]
    num_gaps = len(values) - len(known)
    if not len(known) or (not num_gaps and known.min() == known.max()):
        return _constant(column)
    median = np.median(known)
    logging.info(
        "Column %r: %s from %.10g to %.10g%s.",
        column.name,
        "numbers" if how["kind"] == "number" else "dates, as days since 1970,",
        known.min(),
        known.max(),
        f"; {num_gaps} gaps are flagged and filled with the median, {median:g}" if num_gaps else "",
    )
    if how["kind"] == "number":
        ids.tell_if_rising(column.name, known)
    how = how | offset(known, rules)
    fill = float(np.median(known - how.get("offset", 0)))
    return {"name": column.name, **how, "fill": fill, "flags_gaps": bool(num_gaps)}


def _fit_categories(column: pd.Series, rules: Rules, keep: bool) -> Column | None:
    missing = cells.gaps(column)
    present = column[~missing]
    if ids.mostly_differ(present) and not keep:
        ids.tell(column.name, "most of its values differ")
        return None
    codes, names = cells.names(present, rules.screen_columns)
    if len(names) + missing.any() < 2:
        return _constant(column)
    if len(names) > MAX_CATEGORIES:
        logging.warning(
            "The column %r has %d categories, and only the %d most common become features.",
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
    how = {"kind": "category", "categories": names, "any_case": rules.screen_columns}
    return {"name": column.name, **how, "flags_gaps": bool(missing.any())}


def _constant(column: pd.Series) -> Column | None:
    logging.info("Column %r: left out, as it is the same in every training row.", column.name)
    return None
