"""Reads a column of strings as numbers, dates or names, in the spellings that people use."""

import re
import unicodedata
from collections.abc import Callable
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
from absl import logging

from normfed.data.labels import abridge
from normfed.errors import InputError

_GAPS = ["", "?", "na", "n/a", "n.a.", "#n/a", "<na>", "nan", "nat", "null", "\\n"]
# These could be the names of categories, so they are gaps only among numbers and dates.
_NUMBER_GAPS = [*_GAPS, "-", "--", "\u2013", "\u2014", ".", "none", "missing", "unknown"]
_NUMBER_GAPS += ["#div/0!", "#value!", "#num!", "#ref!", "#null!"]

# A number with each decimal mark. The other mark, a space or an apostrophe may group its digits.
_NUMBER = {
    mark: rf"[-+]?(([1-9]\d{{0,2}}([{group} '](\d\d[{group}])*\d{{3}})+|\d+)([{mark}]\d*)?"
    rf"|[{mark}]\d+)([eE][-+]?\d+)?"
    for mark, group in (".,", ",.")
}
_WITH_UNIT = r"^[-+]?\d[\d.,]*( [^\d\s]\S{0,7}|[a-z°µ][^\d\s]{0,7})$"
# As many different numbers as this may be codes for categories.
_FEW_NUMBERS = 10
_DATE = (
    r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[- ][A-Za-z]{3,9}[- ]\d{2,4}"
    r"|[A-Za-z]{3,9} \d{1,2}, \d{4})([ T]\d.*)?"
)
_DATE_ORDER = "where the day or the month may come first. Write dates as 2024-12-31."


def gaps(column: pd.Series, among_numbers: bool = False) -> np.ndarray:
    """Returns which cells stand for a missing value."""
    return column.str.lower().isin(_NUMBER_GAPS if among_numbers else _GAPS).to_numpy(bool)


def is_gap(cell: str) -> bool:
    return cell.lower() in _GAPS


def refuse(column: pd.Series, where: np.ndarray, problem: str) -> NoReturn:
    """Raises an error about the first of the cells that `where` marks."""
    first = where.argmax()
    # Where a training and a test table are joined, a row's label is its file and its number.
    row = " of ".join(map(str, np.atleast_1d(column.index[first])[::-1]))
    raise InputError(
        f"Row {row} has {column.iloc[first][:40]!r} in the column {column.name!r}, {problem}"
    )


def decimal_mark(column: pd.Series, usual_mark: Callable[[str], str | None]) -> str | None:
    """Returns the decimal mark of a column of numbers, or None if it holds something else.

    Args:
      column: cells without gaps.
      usual_mark: decides for a column in which every number could be read both ways, such as
        1,250. It is given the mark that occurs, and returns None if it cannot tell.
    """
    if _plain_numbers(column) is not None and usual_mark(".") == ".":
        return "."
    fits = marks_that_fit(column)
    if fits["."].all() and fits[","].all():
        marked = column.str.contains("[.,]").to_numpy(bool)
        if not marked.any():
            return usual_mark("") or "."
        return usual_mark("," if "," in column.iloc[marked.argmax()] else ".") or refuse(
            column,
            marked,
            "where the mark may be a decimal mark or may group thousands. Save the numbers "
            "without grouping, or with another number of decimals.",
        )
    mark = max(fits, key=lambda mark: fits[mark].sum())
    if fits[mark].all():
        return mark
    if (fits["."] | fits[","]).all():
        refuse(column, ~fits[mark], f"whose other numbers have {mark!r} as their decimal mark.")
    _check_for_stray_words(column, fits[mark])
    _check_for_units(column)
    return None


def marks_that_fit(column: pd.Series) -> dict[str, np.ndarray]:
    """For each decimal mark, returns which cells are numbers with it."""
    codes, distinct = column.factorize()
    bare = _bare(pd.Series(distinct))
    return {mark: bare.str.fullmatch(form).to_numpy(bool)[codes] for mark, form in _NUMBER.items()}


def numbers(column: pd.Series, mark: str) -> np.ndarray:
    """Returns the cells as float64, with NaN for gaps."""
    present = ~gaps(column, among_numbers=True)
    column = column[present]
    found = _plain_numbers(column) if mark == "." else None
    if found is None:
        bare = _bare(column)
        if not (fits := bare.str.fullmatch(_NUMBER[mark]).to_numpy(bool)).all():
            refuse(column, ~fits, "which is not a number. Correct it, or leave the cell empty.")
        digits = bare.str.replace(f"[^-+0-9eE{mark}]", "", regex=True).str.replace(",", ".")
        found = pa.array(digits).cast(pa.float64()).to_numpy()
        found = found / np.where(column.str.endswith("%").to_numpy(bool), 100, 1)
    if (too_large := ~(np.abs(found) <= np.finfo(np.float32).max)).any():
        refuse(column, too_large, "which is not finite in float32. Correct it, or leave it empty.")
    values = np.full(len(present), np.nan)
    values[present] = found
    return values


def date_order(column: pd.Series, usual: str = "plain") -> str | None:
    """Returns how a column of dates without gaps is ordered, or None if it holds something else.

    It is `day` or `month` for what comes first, or `plain` if no date could be read both ways.
    Dates that do not show their order are taken to have the `usual` one, unless that is `plain`.
    """
    distinct = column.drop_duplicates()
    if not distinct.str.fullmatch(_DATE).all():
        return None
    parts = distinct.str.extract(r"^(\d{1,2})([-/.])(\d{1,2})[-/.]").dropna()
    first, second = parts[0].astype(int), parts[2].astype(int)
    if _parse_dates(distinct, bool((first > 12).any())).isna().mean() > 0.5:
        return None
    if (first > 12).any() and (second > 12).any():
        refuse(distinct, distinct.index.isin(second.index[second > 12]), _DATE_ORDER)
    if (first > 12).any() or (second > 12).any():
        return "day" if (first > 12).any() else "month"
    if (first == second).all():
        return "plain"
    if (parts[1] == ".").all():  # Dates with points are written with the day first.
        return "day"
    if usual != "plain":
        return usual
    refuse(distinct, distinct.index.isin(first.index[first != second]), _DATE_ORDER)


def days(column: pd.Series, order: str) -> np.ndarray:
    """Returns dates as days since 1970, with NaN for gaps."""
    codes, distinct = column.factorize()
    dates = _parse_dates(pd.Series(distinct), order == "day")
    values = ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)[codes]
    if (unread := np.isnan(values) & ~gaps(column, among_numbers=True)).any():
        refuse(column, unread, "which is not a date. Write dates as 2024-12-31.")
    return values


def name_key(name: str) -> str:
    """The form in which two spellings of a name are equal.

    Case counts in one or two letters, as in the genotypes Aa and AA.
    """
    name = _tidy(name)
    name = unicodedata.normalize("NFKC", name)
    return name.casefold().removesuffix(".") if len(name) > 2 else name


def names(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Returns a code for each cell, and for each code its most common spelling."""
    codes, distinct = column.factorize()
    spellings = distinct.tolist()
    keys = [name_key(spelling) for spelling in spellings]
    chosen: dict[str, str] = {}
    for position in np.argsort(-np.bincount(codes), kind="stable"):
        chosen.setdefault(keys[position], _tidy(spellings[position]))
    if others := [s for s, key in zip(spellings, keys, strict=True) if _tidy(s) != chosen[key]]:
        logging.warning(
            "In the column %r, these values also occur in another letter case or spelling, and "
            "are merged with it: %s.",
            column.name,
            abridge(others),
        )
    code = {key: position for position, key in enumerate(sorted(chosen))}
    return np.array([code[key] for key in keys], int)[codes], [chosen[key] for key in code]


def ids(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Like `names`, but cells that differ in their letter case stay apart."""
    codes, distinct = column.factorize()
    merged, spellings = pd.Series([_tidy(spelling) for spelling in distinct.tolist()]).factorize()
    return merged[codes], spellings.tolist()


def _tidy(name: str) -> str:
    # A column of whole numbers with a gap is often saved as 1.0, 2.0 and so on.
    name = re.sub(r"^(-?\d+)[.,]00?$", r"\1", name)
    return unicodedata.normalize("NFC", " ".join(name.split()))


def _plain_numbers(column: pd.Series) -> np.ndarray | None:
    """Returns the numbers if all are written as a program writes them, which is quick to read."""
    try:
        return pa.array(column).cast(pa.float64()).to_numpy()
    except pa.ArrowInvalid:
        return None


def _bare(column: pd.Series) -> pd.Series:
    """Removes currency and percent signs, and gives minus signs and spaces one spelling."""
    for pattern, replacement in [
        ("[\u00a0\u202f\u2009\u2019]", " "),
        ("\u2212", "-"),
        ("^'| ?[$€£¥₹] ?| ?%$", ""),
        (r"^\((.*)\)$", r"-\1"),
        (r"^([\d.,]+)-$", r"-\1"),
    ]:
        column = column.str.replace(pattern, replacement, regex=True)
    return column


def _check_for_stray_words(column: pd.Series, is_number: np.ndarray) -> None:
    """Keeps a slip, such as 12o for 120, from silently turning numbers into categories."""
    words = int((~is_number).sum())
    if 2 * words >= len(column):
        return
    if words == 1 or (10 * words <= len(column) and column[is_number].nunique() > _FEW_NUMBERS):
        refuse(column, ~is_number, "which otherwise holds numbers. Correct it, or leave it empty.")
    logging.warning(
        "The column %r is read as categories, because among its numbers it has: %s. If these are "
        "gaps, leave them empty.",
        column.name,
        abridge(column[~is_number].unique()),
    )


def _check_for_units(column: pd.Series) -> None:
    """Keeps measurements such as 12 kg from turning into categories. A few doses may be those."""
    distinct = column.head(1000).drop_duplicates()
    units = distinct.str.extract(_WITH_UNIT, expand=False)
    has_unit = units.notna().to_numpy(bool)
    if has_unit.sum() > max(_FEW_NUMBERS, len(distinct) / 2) and units.nunique() <= 3:
        refuse(distinct, has_unit, "a number with a unit. Move the unit to the column's name.")


def _parse_dates(column: pd.Series, day_first: bool) -> pd.Series:
    # pandas would apply `dayfirst` to dates that start with the year, too.
    starts_with_year = column.str.match(r"\d{4}")
    parts = [
        pd.to_datetime(part, format="mixed", dayfirst=first, errors="coerce", utc=True)
        for part, first in [
            (column[starts_with_year], False),
            (column[~starts_with_year], day_first),
        ]
    ]
    return pd.concat([part.dt.as_unit("ms") for part in parts]).reindex(column.index)
