"""Reads a column of strings as numbers, dates or names, in the spellings that people use."""

import re
import unicodedata
from collections.abc import Callable, Sequence
from typing import NoReturn

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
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
    rf"|[{mark}]\d+)([eE][-+]?\d+)?".replace(r"\d", "[0-9]")
    for mark, group in (".,", ",.")
}
LIKE_THOUSANDS = r"-?[1-9][0-9]{0,2}\.[0-9]{3}"
_OTHER_MARK = {".": ",", ",": "."}
# East Asian keyboards type ASCII in a wide form, and other scripts have digits of their own. NFKC
# would also make 102 of ten squared.
_NARROW = {code: chr(code - 0xFEE0) for code in range(0xFF01, 0xFF5F)} | {
    code: str(int(chr(code))) for code in range(0x80, 0x2000) if chr(code).isdecimal()
}
_WIDE = f"[{''.join(map(chr, _NARROW))}]"
_DATE = (
    r"(\d{1,4}[-/.]\d{1,2}[-/.]\d{1,4}|\d{1,2}[- ][A-Za-z]{3,9}[- ]\d{2,4}"
    r"|[A-Za-z]{3,9} \d{1,2}, \d{4})([ T]\d.*)?"
)
_DATE_ORDER = "where the day or the month may come first. Write dates as 2024-12-31."
_SHORT_ANSWERS = {"no", "ok", "y", "n", "t", "f", "m"}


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
    return None


def marks_that_fit(column: pd.Series) -> dict[str, np.ndarray]:
    """For each decimal mark, returns which cells are numbers with it."""
    codes, distinct = column.factorize()
    bare = _bare(pd.Series(distinct))
    return {mark: bare.str.fullmatch(form).to_numpy(bool)[codes] for mark, form in _NUMBER.items()}


def are_numbers(column: pd.Series) -> np.ndarray:
    if len(column) and (plain := _plain_numbers(column)) is not None:
        return np.isfinite(plain)
    fits = marks_that_fit(column)
    return fits["."] | fits[","]


def narrow(column: pd.Series) -> pd.Series:
    """Writes full-width signs, and the digits of other scripts, as ASCII."""
    is_ascii = column.empty or pc.all(pc.string_is_ascii(pa.array(column))).as_py()
    is_wide = not is_ascii and column.str.contains(_WIDE).any()
    return column.str.translate(_NARROW) if is_wide else column


def numbers(column: pd.Series, mark: str) -> np.ndarray:
    """Returns the cells as float64, with NaN for gaps.

    A cell has the decimal `mark` unless only the other can read it, whatever the cells around it.
    """
    column = narrow(column)
    present = ~gaps(column, among_numbers=True)
    column = column[present]
    found = _plain_numbers(column) if mark == "." else None
    if found is None:
        found = _spelled_numbers(column, mark)
    if (too_large := ~(np.abs(found) <= np.finfo(np.float32).max)).any():
        refuse(column, too_large, "which is not finite in float32. Correct it, or leave it empty.")
    values = np.full(len(present), np.nan)
    values[present] = found
    return values


def are_dates(column: pd.Series) -> np.ndarray:
    found = column.str.fullmatch(_DATE).to_numpy(bool, copy=True)
    found[found] = parse_dates(column[found], False).notna().to_numpy()
    return found


def date_order(column: pd.Series) -> str | None:
    """Returns how a column of dates without gaps is ordered, or None if it holds something else.

    It is `day` or `month` for what comes first, or `plain` if no date could be read both ways.
    """
    distinct = column.drop_duplicates()
    if not distinct.str.fullmatch(_DATE).all():
        return None
    first, _, _ = _date_parts(distinct)
    if parse_dates(distinct, bool((first > 12).any())).isna().mean() > 0.5:
        return None
    return _shown_order(distinct)


def days(column: pd.Series, order: str) -> np.ndarray:
    """Returns dates as days since 1970, with NaN for gaps. The `order` settles what is open."""
    column = narrow(column)
    distinct = column.drop_duplicates()
    first, _, second = _date_parts(distinct)
    leading, other = (first, second) if order == "day" else (second, first)
    if order == "plain":
        order = _shown_order(distinct)
    elif (other > 12).any() and ((other <= 12) & (other != leading)).any():
        refuse(distinct, other > 12, f"but this column has the {order} first. Write 2024-12-31.")
    # A bare number, such as a spreadsheet's count of days, must not pass for a year.
    dates = parse_dates(distinct.mask(distinct.str.fullmatch(r"\d{1,7}"), ""), order == "day")
    since = ((dates - pd.Timestamp(0, tz="UTC")) / pd.Timedelta(days=1)).to_numpy(float)
    values = since[column.factorize()[0]]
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


def names(column: pd.Series, merge_answers: bool = True) -> tuple[np.ndarray, list[str]]:
    """Returns a code for each cell, and for each code its most common spelling.

    With `merge_answers`, case does not count in short answers either, such as No or F.
    """
    codes, distinct = column.factorize()
    spellings = distinct.tolist()
    keys = [name_key(spelling) for spelling in spellings]
    short = {key.casefold() for key in keys if len(key) <= 2 and key.isalpha()}
    if merge_answers and short <= _SHORT_ANSWERS:
        keys = [key.casefold() for key in keys]
    chosen: dict[str, str] = {}
    for position in np.argsort(-np.bincount(codes), kind="stable"):
        chosen.setdefault(keys[position], _tidy(spellings[position]))
    if others := [s for s, key in zip(spellings, keys, strict=True) if _tidy(s) != chosen[key]]:
        logging.info(
            "In the column %r, these values also occur in another letter case or spelling, and "
            "are merged with it: %s.",
            column.name,
            abridge(others),
        )
    code = {key: position for position, key in enumerate(sorted(chosen))}
    return np.array([code[key] for key in keys], int)[codes], [chosen[key] for key in code]


def positions(column: pd.Series, known: Sequence[str], any_case: bool = True) -> np.ndarray:
    """Returns the place of each cell among the `known` names, or -1.

    With `any_case`, letter case counts only if it tells two of them apart.
    """
    codes, distinct = column.factorize()
    keys, found = ([name_key(name) for name in each] for each in (known, distinct))
    if any_case and len({key.casefold() for key in keys}) == len(keys):
        keys, found = ([key.casefold() for key in each] for each in (keys, found))
    place = {key: position for position, key in enumerate(keys)}
    return np.array([place.get(key, -1) for key in found], np.int32)[codes]


def ids(column: pd.Series) -> tuple[np.ndarray, list[str]]:
    """Like `names`, but cells that differ in their letter case stay apart."""
    codes, distinct = column.factorize()
    merged, spellings = pd.Series([_tidy(spelling) for spelling in distinct.tolist()]).factorize()
    return merged[codes], spellings.tolist()


def _tidy(name: str) -> str:
    # A column of whole numbers with a gap is often saved as 1.0, 2.0 and so on.
    name = re.sub(r"^(-?\d+)[.,]00?$", r"\1", name)
    name = re.sub(rf"^({LIKE_THOUSANDS})00$", r"\1", name)  # The readers lengthen these.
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


def _spelled_numbers(column: pd.Series, mark: str) -> np.ndarray:
    fits, bare = marks_that_fit(column), _bare(column)
    own, other = fits[mark], fits[_OTHER_MARK[mark]]
    if not (own | other).all():
        refuse(column, ~(own | other), "which is not a number. Correct it, or leave it empty.")
    if not own.all() and (own & other & bare.str.contains("[.,]").to_numpy(bool)).any():
        refuse(column, ~own, f"whose other numbers have {mark!r} as their decimal mark.")
    digits = bare.str.replace(f"[^-+0-9eE{mark}]", "", regex=True)
    if not own.all():
        digits = digits.where(own, bare.str.replace(f"[{mark} ']", "", regex=True))
    found = pa.array(digits.str.replace(",", ".")).cast(pa.float64()).to_numpy()
    return found / np.where(column.str.endswith("%").to_numpy(bool), 100, 1)


def _date_parts(dates: pd.Series) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The first number, the sign after it and the second number; NaN where the year is first."""
    parts = dates.str.extract(r"^([0-9]{1,2})([-/.])([0-9]{1,2})[-/.]")
    first, second = (parts[i].astype("Float64").to_numpy(float, na_value=np.nan) for i in (0, 2))
    return first, parts[1].fillna(".").to_numpy(), second


def _shown_order(dates: pd.Series) -> str:
    first, sign, second = _date_parts(dates)
    if (first > 12).any() and (second > 12).any():
        refuse(dates, second > 12, _DATE_ORDER)
    if (first > 12).any() or (second > 12).any():
        return "day" if (first > 12).any() else "month"
    if not (open_to_doubt := np.abs(first - second) > 0).any():
        return "plain"
    if (sign == ".").all():  # Dates with points are written with the day first.
        return "day"
    refuse(dates, open_to_doubt, _DATE_ORDER)


def parse_dates(column: pd.Series, day_first: bool) -> pd.Series:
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
