"""Reads text whose cells are separated by commas, semicolons, tabs or bars into a grid."""

import csv
import io
import itertools
import statistics
from collections.abc import Sequence

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.csv

from normfed.data import limits
from normfed.data.tables import header
from normfed.errors import InputError

_SEPARATORS = "\t;|,"
_SAMPLE_CHARACTERS = 2**19
_LONGEST_ROW = 2**26


def read(text: str, wanted: Sequence[str], source: str) -> tuple[pd.DataFrame, str]:
    """Returns the grid, and the separator under which the header has the wanted names."""
    csv.field_size_limit(max(csv.field_size_limit(), _LONGEST_ROW))
    samples = {separator: _top_rows(text, separator) for separator in _SEPARATORS}
    separator = max(samples, key=lambda separator: _plausibility(samples[separator], wanted))
    if not samples[separator]:
        raise InputError(f"{source} is empty.")
    width = statistics.mode(map(len, samples[separator]))
    limits.check_table(max(text.count("\n"), text.count("\r")), width, source)

    content = text.encode()
    quoted = '"' in text and _has_quoted_cells(content, separator, source)
    uneven: dict[int, list[str]] = {}

    def set_aside(row: pyarrow.csv.InvalidRow) -> str:
        cells = csv.reader(
            [row.text], delimiter=separator, quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE
        )
        uneven[row.number] = next(cells)
        return "skip"

    names = [str(position) for position in range(width)]
    table = pyarrow.csv.read_csv(
        pa.BufferReader(content),
        # Only a single thread knows the rows' numbers.
        pyarrow.csv.ReadOptions(column_names=names, use_threads=False, block_size=_LONGEST_ROW),
        pyarrow.csv.ParseOptions(
            delimiter=separator,
            quote_char='"' if quoted else False,
            newlines_in_values=quoted,
            ignore_empty_lines=False,
            invalid_row_handler=set_aside,
        ),
        pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
    )
    grid = table.to_pandas(types_mapper=lambda _: header.TEXT).set_axis(range(width), axis=1)
    numbers = np.arange(1, len(grid) + len(uneven) + 1)
    grid.index = np.delete(numbers, np.array([*uneven], int) - 1)
    if uneven:  # These are titles, notes, and rows that leave out their last, empty cells.
        limits.check_table(len(numbers), max(map(len, uneven.values())), source)
        grid = pd.concat([grid, header.grid_of(uneven)]).sort_index().fillna("")
    return grid, separator


def _top_rows(text: str, separator: str) -> list[list[str]]:
    rows = csv.reader(io.StringIO(text[:_SAMPLE_CHARACTERS], newline=""), delimiter=separator)
    return list(itertools.islice((row for row in rows if "".join(row).strip()), header.TOP_ROWS))


def _plausibility(rows: list[list[str]], wanted: Sequence[str]) -> tuple[int, bool, int]:
    """The wanted names in the header, whether it is divided, and the rows that are as wide."""
    position, found = header.locate(rows, wanted)
    width = len(rows[position]) if rows else 0
    return found, width > 1, sum(len(row) == width for row in rows)


def _has_quoted_cells(content: bytes, separator: str, source: str) -> bool:
    """Whether quotes enclose cells. pyarrow would let an unclosed one swallow the rows after it."""
    lines = io.TextIOWrapper(io.BytesIO(content), "utf-8", newline="")
    rows = csv.reader(lines, delimiter=separator, strict=True)
    line = 0
    try:
        for _ in rows:
            line = rows.line_num
    except csv.Error:
        if separator == "\t":  # Many programs write tab-separated text without any quoting.
            return False
        raise InputError(
            f"Line {line + 1} of {source} has a quote that does not enclose a whole cell. Close "
            'it, and write a quote inside a cell as "".'
        ) from None
    return True
