"""Finds the table in a grid of cells, and its columns by name.

A grid is a data frame of strings whose index is the row's number in the file, counted from 1.
"""

import difflib
import re
import statistics
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import pandas as pd
from absl import logging

from normfed.data.labels import abridge
from normfed.errors import InputError

# The header is looked for in this many rows.
TOP_ROWS = 100
TEXT = pd.StringDtype("pyarrow")

_NUMBER = r"[-+]?[\d.,]+"
_SUMMARY = r"(?i)((grand |sub)?totals?|sum|average|mean):?"


def key(name: str) -> str:
    """The form in which `Chest Pain`, `chest_pain` and `chestPain` are one name."""
    return re.sub(r"[\s_\-\ufeff]+", "", unicodedata.normalize("NFKC", name).casefold())


def grid_of(rows: Mapping[int, list[str]]) -> pd.DataFrame:
    """Returns the grid of rows of any lengths, which are given by their number."""
    width = max(map(len, rows.values()))
    padded = [row + [""] * (width - len(row)) for row in rows.values()]
    return pd.DataFrame(padded, index=[*rows], dtype=TEXT)


def locate(rows: Sequence[Sequence[str]], wanted: Iterable[str]) -> tuple[int, int]:
    """Returns the position of the header among the top rows, and how many wanted names it has.

    It is the first row that has the most of those names and is not much emptier than the others.
    """
    keys = {key(part) for name in wanted for part in (name, *name.split(","))} - {""}
    filled = [sum(bool(cell.strip()) for cell in row) for row in rows]
    usual = statistics.median([count for count in filled if count] or [0])
    scores = [
        (len(keys & set(map(key, row))), count > max(usual / 2, min(usual - 1, 1)))
        for row, count in zip(rows, filled, strict=True)
    ]
    best = max(scores, default=(0, False))
    return (scores.index(best) if scores else 0), best[0]


def table_in(grid: pd.DataFrame, wanted: Iterable[str], source: str) -> pd.DataFrame:
    """Returns the rows below the header, under its names, without those that hold no data."""
    grid = pd.DataFrame({position: column.str.strip() for position, column in grid.items()})
    grid = _without(grid, (grid == "").all(axis=1))
    top = grid.head(TOP_ROWS).to_numpy().tolist()
    position, found = locate(top, wanted)
    if position + 1 >= len(grid):
        raise InputError(f"{source} has no rows below a header.")
    if position:
        logging.info("The header of %s is row %d.", source, grid.index[position])
    names, rows = top[position], grid.iloc[position + 1 :]
    if not found and 2 * sum(bool(re.fullmatch(_NUMBER, name)) for name in names) > len(names):
        raise InputError(
            f"The first row of {source} looks like data, and has none of the named columns: "
            f"{abridge(names, limit=100)}. Add a header, or name one of these in data.target."
        )
    # Joining files repeats their header.
    rows = _without(rows, (rows == names).all(axis=1))
    return named(_without_summary(rows, source), names, source)


def named(rows: pd.DataFrame, names: Sequence[str], source: str) -> pd.DataFrame:
    """Returns the rows with these column names. Only row numbers and empty columns may lack one."""
    columns: dict[str, pd.Series] = {}
    for name, (_, column) in zip(names, rows.items(), strict=True):
        name = " ".join(name.split())
        if name in columns:
            raise InputError(f"{source} has two columns named {name!r}. Rename or delete one.")
        if name and not re.fullmatch(r"Unnamed: \d+|__index_level_\d+__", name):
            columns[name] = column.rename(name)
        elif (filled := column[column != ""]).empty:
            continue
        elif name or not columns:
            logging.info("Leaving out a column of %s without a name, as row numbers.", source)
        else:
            raise InputError(
                f"Row {filled.index[0]} of {source} has {filled.iloc[0][:40]!r} in a column "
                "without a name. Name that column, or put quotes around cells that contain the "
                "separator."
            )
    return pd.DataFrame(columns)


def find(table: pd.DataFrame, name: str, role: str) -> str:
    """Returns the table's own spelling of a column's name. An error starts with `role`."""
    if name in table.columns:
        return name
    matches = [column for column in table.columns if key(column) == key(name)]
    if len(matches) > 1:
        raise InputError(f"{role}{name!r} could be {' or '.join(matches)}. Spell it exactly.")
    if not matches:
        close = difflib.get_close_matches(name, table.columns, n=1)
        raise InputError(
            f"{role}{name!r} is not a column. "
            + (f"Did you mean {close[0]!r}? " if close else "")
            + f"The columns are: {listing(table)}."
        )
    return matches[0]


def find_all(table: pd.DataFrame, names: str, field: str) -> list[str]:
    """Like `find`, for comma-separated names. One name may itself contain commas."""
    is_one = any(key(column) == key(names) for column in table.columns)
    parts = [names] if is_one else names.split(",")
    found = (find(table, part.strip(), f"{field}=") for part in parts if part.strip())
    return list(dict.fromkeys(found))


def pick(table: pd.DataFrame, names: Sequence[str], role: str) -> pd.DataFrame:
    """Returns these columns under these names, however the table spells and orders them."""
    return table[[find(table, name, role) for name in names]].set_axis(names, axis=1)


def listing(table: pd.DataFrame) -> str:
    return abridge((name[:60] for name in table.columns), limit=100)


def _without(rows: pd.DataFrame, unwanted: pd.Series) -> pd.DataFrame:
    return rows[~unwanted] if unwanted.any() else rows


def _without_summary(rows: pd.DataFrame, source: str) -> pd.DataFrame:
    """Leaves out a row near the end that starts with a word such as Total, as no other row does."""
    for number, row in rows.tail(5).iterrows():
        column, first = next((column, cell) for column, cell in row.items() if cell)
        if re.fullmatch(_SUMMARY, first) and (rows[column] == first).sum() == 1:
            logging.warning(
                "Leaving out row %d of %s, which starts with %r.", number, source, first
            )
            rows = rows.drop(number)
    return rows
