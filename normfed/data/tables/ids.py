"""Tells the columns that name a row or its subject from those that describe it.

A model that sees an id learns the order of the file, or recognizes a patient. A sorted measurement
can look just the same, so a column's name counts before its values.

A column is an id by

- its name: `patient_id`, `SubjectNo`, `ID`, `case number` or `mrn`, but not `body_mass_index`, nor
  a `ward_id` with up to ten values;
- its whole numbers, if they number the rows or equal blocks of rows, or are serial numbers such as
  `000417`. Years, timestamps and named measures, such as `age` or `n_visits`, are none;
- its text, if most values differ, as `S-001`, `S-002` and hashes do;
- its dates, if there is one for each row, rising in even steps.

`data.keep` and `data.drop` overrule the judgement.
"""

import re
from collections.abc import Hashable

import numpy as np
import pandas as pd
from absl import logging

from normfed.data.tables import cells, strays

# In fewer rows than this, values may all differ by chance.
_FEW = 20

_PERSON = (
    "patient|subject|u?subj|participant|person|individual|respondent|user|customer"
    "|client|member|student|employee|passenger|donor|animal|speaker|writer|author"
)
_RECORD = "record|case|sample|specimen|row|serial|ticket|encounter|accession|barcode"
_THING = f"{_RECORD}|household|family|account|order|invoice|transaction|loan|policy|phone|study"
_EVENT = "visit|admission|stay|session|image|scan|item|product|device"
_NUMBER = "id|no|nr|nbr|num|number|code|key|name|#"
# These match a name whose words are in lower case and joined by underscores.
_OF_A_PERSON = re.compile(rf"(.*_)?({_PERSON}|pat|pt|cust|emp)_?({_NUMBER})|id_({_PERSON})|mrn|ssn")
_SAYS_ID = re.compile(rf"(.*_)?(({_THING}|{_EVENT})?id|uu?id|guid|identifier)|id_.*")
_MAY_BE_ID = re.compile(rf"{_PERSON}|{_RECORD}|[ep]id|(.*_)?(mrn|({_THING})_?({_NUMBER}))")
_MAY_COUNT_ROWS = re.compile("index|idx|no|nr|key|#")
_MEASURE = re.compile(
    "(.*_)?(age|year|yr|month|week|day|hour|minute|second|time|timestamp|duration|count|total"
    "|amount|dose|weight|height|size|length|area|distance|depth|price|cost|income|salary|score"
    "|rank|rate|temperature|pressure|value|measurement|population)s?(_.*)?|(n|num|number_of)_.*"
)


def find(rows: pd.DataFrame) -> dict[str, str]:
    """Returns the columns that look like ids, each with the reason. Those of people come first."""
    names = sorted(rows.columns, key=lambda name: (not _OF_A_PERSON.fullmatch(_words(name)), name))
    return {name: reason for name in names if (reason := _reason(rows[name]))}


def tell(name: Hashable, reason: str) -> None:
    logging.warning(
        "Leaving out the column %r, which looks like an id: %s. To use it, name it in data.keep.",
        name,
        reason,
    )


def tell_if_rising(name: Hashable, values: np.ndarray) -> None:
    """Nothing tells an id with uneven steps from a sorted measurement, which stays a feature."""
    rises = len(values) > _FEW and (np.diff(values) > 0).all() and (values % 1 == 0).all()
    if rises and not _MEASURE.fullmatch(_words(name)):
        logging.warning(
            "The column %r rises from row to row, and is taken for a sorted measurement. If it is "
            "an id, name it in data.drop.",
            name,
        )


def is_code(name: Hashable) -> bool:
    """Whether a column that is no id, such as `ward_id`, has numbers that stand for categories."""
    return bool(re.fullmatch(".+_id", _words(name))) and not _OF_A_PERSON.fullmatch(_words(name))


def mostly_differ(column: pd.Series) -> bool:
    return column.nunique() > max(_FEW, len(column) / 2)


def _words(name: Hashable) -> str:
    spaced = re.sub("([a-z])([A-Z])", r"\1 \2", str(name))
    return "_".join(re.findall(r"[^\W\d_]+|#", spaced.casefold()))


def _reason(column: pd.Series) -> str | None:
    name, column = _words(column.name), cells.narrow(column)
    column = column[~cells.gaps(column, among_numbers=True)]
    if column.empty:
        return None
    if _OF_A_PERSON.fullmatch(name) and not name.startswith(("has_", "is_")):
        return "its name says so"
    are_whole = column.str.fullmatch("[0-9]{1,18}([.,]00?)?").all()
    if not are_whole and cells.are_numbers(column.head(1000)).all():
        is_long = column.head(1000).str.fullmatch("-?[0-9]+").all()
        return "its name says so" if is_long and _is_named(name, column) else None
    if _is_named(name, column):
        return "its name says so"
    return _of_numbers(name, column) if are_whole else _of_text(column)


def _is_named(name: str, column: pd.Series) -> bool:
    if not (_SAYS_ID.fullmatch(name) or _MAY_BE_ID.fullmatch(name)):
        return False
    counts = column.value_counts()
    if name == "id" or re.fullmatch(_PERSON, name):  # A school's subjects have no digits.
        has_digits = column.head(1000).str.contains("[0-9]").all()
        if len(counts) >= 5 and has_digits:
            return True
    # A few values that each fill much of the table are categories, such as wards.
    return counts.iloc[0] == 1 or (len(counts) > _FEW / 2 and counts.iloc[0] <= len(column) / 4)


def _of_numbers(name: str, column: pd.Series) -> str | None:
    digits = column.str.replace("[.,].*", "", regex=True)
    values = digits.astype("int64[pyarrow]").to_numpy(np.int64)
    counts, steps = pd.Series(values).value_counts(), np.diff(values)
    low, high = int(values.min()), int(values.max())
    are_years = low >= 1800 and high <= 2100
    are_times = any(low >= unit and high < 2.2 * unit for unit in (1e9, 1e12, 1e15, 1e18))
    if len(counts) <= _FEW or _MEASURE.fullmatch(name) or are_years or are_times:
        return None
    is_dense, is_unique = high - low < 2 * len(counts), len(counts) == len(values)
    if _MAY_COUNT_ROWS.fullmatch(name) and (steps == 1).mean() > 0.5:
        return "it numbers the rows"
    if is_unique and (is_dense or (steps == steps[0]).all()):
        return "it numbers the rows"
    in_blocks = np.count_nonzero(steps) == len(counts) - 1
    if is_dense and in_blocks and counts.iloc[0] == counts.iloc[-1]:
        return "it numbers blocks of rows"
    rises = is_unique and (steps > 0).all()
    widths = digits.str.len()
    is_serial = widths.iloc[0] >= 9 or (rises and widths.iloc[0] >= 5 and 2 * (high - low) < low)
    if widths.nunique() == 1 and mostly_differ(column) and (is_serial or _is_padded(digits)):
        return "it holds serial numbers"
    return None


def _is_padded(digits: pd.Series) -> bool:
    return bool(digits.str.match("00[0-9]{3}").any())


def _of_text(column: pd.Series) -> str | None:
    distinct = column.drop_duplicates()
    if len(distinct) <= _FEW:
        return None
    sample = distinct.head(1000)
    if cells.are_dates(sample).all():
        is_counter = len(distinct) == len(column) and _are_regular(sample)
        return "its dates number the rows" if is_counter else None
    if strays.are_words(sample).sum() <= _FEW:
        return None
    if mostly_differ(column):
        return "most of its values differ"
    prefixes = sample.str.extract(r"^(\D+)\d{3,}$", expand=False)
    are_numbered = prefixes.notna().all() and prefixes.nunique() == 1
    are_hashes = sample.str.fullmatch("[-0-9a-fA-F]{16,}").all()
    return "it holds serial numbers" if are_numbered or are_hashes else None


def _are_regular(dates: pd.Series) -> bool:
    """Whether dates rise in even steps. Months differ in length, and working days skip weekends."""
    for day_first in False, True:
        steps = np.diff(cells.parse_dates(dates, day_first).dropna().astype("int64"))
        if (
            len(steps)
            and steps.min() > 0
            and (abs(steps / np.median(steps) - 1) < 0.11).mean() > 0.75
        ):
            return True
    return False
