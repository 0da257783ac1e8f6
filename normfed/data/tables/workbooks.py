"""Reads the table in an Excel workbook, in a time that follows the cells that hold something."""

import contextlib
import re
from collections.abc import Iterator, Sequence
from typing import IO

import openpyxl
import pandas as pd
from absl import logging
from openpyxl.worksheet._read_only import ReadOnlyWorksheet
from openpyxl.worksheet._reader import WorkSheetParser
from openpyxl.xml.constants import MAX_ROW

from normfed.data import limits
from normfed.data.labels import abridge
from normfed.data.tables import cells, header
from normfed.errors import InputError

_Rows = dict[int, list[str]]


def read(file: IO[bytes], wanted: Sequence[str], source: str) -> pd.DataFrame:
    """Returns the table on the one sheet whose header has the most wanted names."""
    with contextlib.closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        tops, scores = {}, {}
        for sheet in book.worksheets:
            if top := [*_rows(sheet, source, header.TOP_ROWS).values()]:
                position, found = header.locate(top, wanted)
                tops[sheet.title] = top, position
                scores[sheet.title] = found, sheet.sheet_state == "visible", len(top)
        if not scores:
            raise InputError(f"{source} is empty.")
        best = max(scores.values())
        rivals = [title for title in scores if scores[title][:2] == best[:2]]
        tables = [
            title
            for title in rivals
            if not any(_describes(tops[title], tops[other]) for other in rivals if other != title)
        ] or rivals
        if len(tables) > 1 and best[0]:
            raise InputError(
                f"The sheets {abridge(tables)} of {source} all have the named columns. Put the "
                "rows on one sheet, and hide or delete the others."
            )
        title = max(tables, key=lambda title: scores[title])
        logging.info("Reading the sheet %r of %s.", title, source)
        rows = _rows(book[title], source)
    return header.table_in(header.grid_of(rows), wanted, source)


def _describes(one: tuple[list[list[str]], int], other: tuple[list[list[str]], int]) -> bool:
    """Whether one sheet is a codebook of the other. Each is its top rows and its header's place."""
    (rows, position), (other_rows, other_position) = one, other
    names = {header.key(name) for name in other_rows[other_position]} - {""}
    if any(
        len(names & set(map(header.key, column))) > max(len(names) / 2, 1)
        for column in zip(*rows, strict=True)
    ):
        return True
    # With the names across its top, it has words or nothing where the other sheet has numbers.
    below, other_below = rows[position + 1 :], other_rows[other_position + 1 :]
    return len(below) < len(other_below) and (
        not below or 2 * _share_of_numbers(below) < _share_of_numbers(other_below)
    )


def _share_of_numbers(rows: list[list[str]]) -> float:
    return cells.are_numbers(pd.Series([cell for row in rows for cell in row])).mean()


def _rows(sheet: ReadOnlyWorksheet, source: str, most: int | None = None) -> _Rows:
    """Returns the first `most` rows that are not empty, by number, without the empty columns."""
    rows: dict[int, dict[int, str]] = {}
    columns: set[int] = set()
    characters = 0
    for number, row in _filled(sheet):
        if number > MAX_ROW:
            raise InputError(
                f"The sheet {sheet.title!r} of {source} has a cell in row {number:,}, but a sheet "
                f"ends at row {MAX_ROW:,}. The file is damaged: save it again."
            )
        rows[number] = row
        columns.update(row)
        characters += sum(map(len, row.values()))
        if len(rows) == most:
            break
        if len(rows) % 1000 == 0:
            limits.check_table(len(rows), len(columns), source)
    limits.check_table(len(rows), len(columns), source)
    limits.check_text(characters, source)
    order = sorted(columns)
    return {number: [row.get(column, "") for column in order] for number, row in rows.items()}


def _filled(sheet: ReadOnlyWorksheet) -> Iterator[tuple[int, dict[int, str]]]:
    # openpyxl's `iter_rows` makes up every empty row and cell, however many there are.
    book = sheet.parent
    with sheet._get_source() as content:
        parser = WorkSheetParser(
            content,
            sheet._shared_strings,
            data_only=True,
            epoch=book.epoch,
            date_formats=book._date_formats,
            timedelta_formats=book._timedelta_formats,
        )
        for number, found in parser.parse():
            row = {c["column"]: _text(c["value"]) for c in found if c["value"] not in (None, "")}
            if row:
                yield number, row


def _text(value: object) -> str:
    is_doubtful = isinstance(value, float) and re.fullmatch(cells.LIKE_THOUSANDS, str(value))
    return f"{value}00" if is_doubtful else str(value)
