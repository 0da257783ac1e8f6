"""Keeps stray text, such as <6 or 12o, from turning numbers or dates into categories."""

import numpy as np
import pandas as pd
from absl import logging

from normfed.data.labels import abridge
from normfed.data.tables import cells

_BOUND = r"([<>≤≥~≈]|[<>]=) ?[-+]?[0-9.,]+"
_WITH_UNIT = r"^[-+]?\d[\d.,]*( [^\d\s]\S{0,7}|[a-z°µ][^\d\s]{0,7})$"
# As many different numbers as this may be codes for categories, as in 1, 2, 3 and 4+.
_FEW_NUMBERS = 10
_CURE = "Correct it, leave it empty, or name the column in data.drop."


def are_words(distinct: pd.Series) -> np.ndarray:
    """Returns which cells are neither a number, with or without a bound or a unit, nor a date."""
    words = ~cells.are_numbers(distinct)
    for form in _BOUND, _WITH_UNIT:
        words[words] = ~distinct[words].str.fullmatch(form).to_numpy(bool)
    words[words] = ~cells.are_dates(distinct[words])
    return words


def check(column: pd.Series) -> None:
    """Raises unless these cells, which have no gaps and are not all numbers, are categories."""
    codes, distinct = column.factorize()
    distinct = pd.Series(distinct)
    is_number, is_date = cells.are_numbers(distinct), cells.are_dates(distinct)
    is_bound = distinct.str.fullmatch(_BOUND).to_numpy(bool)
    numbers, strays = distinct[is_number], ~is_number[codes]
    is_measured = len(numbers) > _FEW_NUMBERS or (
        is_bound.any()
        and (len(numbers) > _FEW_NUMBERS / 2 or numbers.str.contains("[.,]0*[1-9]").any())
    )
    is_slip = strays.sum() == 1 and len(column) > 2
    if is_slip or (is_measured and 2 * (is_number | is_bound).sum() >= len(distinct)):
        cells.refuse(column, strays, f"which otherwise holds numbers. {_CURE}")
    if 2 * is_date.sum() > len(distinct):
        cells.refuse(column, ~is_date[codes], f"which otherwise holds dates. {_CURE}")
    check_for_units(column)
    if len(numbers) > 1 and 2 * len(numbers) >= len(distinct):
        logging.warning(
            "The column %r is read as categories, because beside its few numbers it has: %s.",
            column.name,
            abridge(distinct[~is_number]),
        )


def check_for_units(column: pd.Series) -> None:
    """Measurements such as 12 kg are no categories, but a few doses may be."""
    distinct = column.head(1000).drop_duplicates()
    units = distinct.str.extract(_WITH_UNIT, expand=False)
    has_unit = units.notna().to_numpy(bool)
    most_doses = min(_FEW_NUMBERS, max(len(column) / 2, 4))
    if has_unit.sum() > max(most_doses, len(distinct) / 2) and units.nunique() <= 3:
        cells.refuse(
            distinct,
            has_unit,
            "a number with a unit. Move the unit to the column's name, or name it in data.drop.",
        )
