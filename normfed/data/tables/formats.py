"""Reads the table in a CSV, TSV, Parquet or Excel file. Every cell becomes a string."""

import bz2
import contextlib
import gzip
import lzma
import zipfile
from collections.abc import Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import charset_normalizer
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from absl import logging

from normfed.data import limits
from normfed.data.labels import abridge
from normfed.data.tables import delimited, header
from normfed.errors import InputError

# The content decides the format, since browsers may unpack a download and keep .gz in its name.
_UNPACKERS: dict[bytes, Any] = {b"\x1f\x8b": gzip.open, b"BZh9": bz2.open, b"\xfd7zXZ": lzma.open}
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]


class Table(NamedTuple):
    """A file's rows.

    Attributes:
      rows: stripped strings under the columns' names. The index is the row's number in the file.
      separator: what divided the cells, which hints at the decimal mark; empty unless it is text.
    """

    rows: pd.DataFrame
    separator: str = ""


def read(path: Path, wanted: Sequence[str]) -> Table:
    """Returns the table whose header has the `wanted` column names, or else the likeliest."""
    with path.open("rb") as file:
        try:
            return _read(file, wanted, str(path))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # The unpackers, pyarrow and openpyxl raise many types.
            raise InputError(f"{path} is truncated, damaged or not a table ({error}).") from error


def from_frame(frame: pd.DataFrame) -> Table:
    """Returns a data frame's rows as if they had been read from a file."""
    cells = frame.astype(header.TEXT).fillna("").apply(lambda column: column.str.strip())
    cells.index = pd.RangeIndex(1, len(cells) + 1)
    return Table(header.named(cells, [str(name) for name in frame.columns], "the rows"))


def _read(file: IO[bytes], wanted: Sequence[str], source: str) -> Table:
    start = file.read(8)
    file.seek(0)
    if start.startswith(b"PAR1"):
        return Table(_parquet(file, source))
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{source} is an .xls or a password-protected workbook. Save it as a plain .xlsx."
        )
    if start.startswith(b"PK\x03\x04"):
        archive = zipfile.ZipFile(file)
        limits.check_text(sum(member.file_size for member in archive.infolist()), source)
        if "[Content_Types].xml" in archive.namelist():
            return Table(_workbook(file, wanted, source))
        file = archive.open(_only_member(archive, source))
    for magic, unpack in _UNPACKERS.items():
        if start.startswith(magic):
            file = unpack(file)
    grid, separator = delimited.read(_text(file, source), wanted, source)
    return Table(header.table_in(grid, wanted, source), separator)


def _only_member(archive: zipfile.ZipFile, source: str) -> str:
    names = [n for n in archive.namelist() if not n.endswith("/") and Path(n).name[0] != "."]
    if len(names) != 1:
        raise InputError(
            f"{source} is an archive of {abridge(names)}, not one table. Unpack it, or if it is a "
            "spreadsheet, save it as .xlsx or CSV."
        )
    return names[0]


def _text(file: IO[bytes], source: str) -> str:
    # Seeking unpacks a compressed file without keeping it, and stops at its end.
    file.seek(limits.text_limit())
    if file.read(1):
        limits.check_text(limits.text_limit() + 1, source)
    file.seek(0)
    matches = charset_normalizer.from_bytes(file.read(), cp_isolation=_ENCODINGS, threshold=10)
    # The library ranks by how the text looks, but valid UTF-8 is UTF-8 however odd it looks.
    match = min(matches, key=lambda match: _ENCODINGS.index(match.encoding), default=None)
    if match is None or "\0" in str(match):
        raise InputError(
            f"{source} has NUL bytes, or is not text in a known encoding. Save it as CSV in UTF-8."
        )
    if match.encoding == "cp1252":
        logging.warning(
            "%s is not UTF-8, so it is read as Western European Windows text. If it is in another "
            "script, save it as CSV in UTF-8.",
            source,
        )
    return str(match)


def _parquet(file: IO[bytes], source: str) -> pd.DataFrame:
    about = pyarrow.parquet.read_metadata(file)
    limits.check_table(about.num_rows, about.num_columns, source)
    groups = map(about.row_group, range(about.num_row_groups))
    limits.check_text(sum(group.total_byte_size for group in groups), source)
    schema = about.schema.to_arrow_schema()
    if nested := [field.name for field in schema if pa.types.is_nested(field.type)]:
        raise InputError(
            f"These columns of {source} hold lists or records: {abridge(nested)}. Give each value "
            "a column of its own, or use an .npz."
        )
    # A repeated string is stored once, so its full size is measured before it is written out.
    options = {"read_dictionary": schema.names, "page_checksum_verification": True}
    table = pyarrow.parquet.ParquetFile(file, **options).read()
    limits.check_text(sum(_full_size(part) for c in table.columns for part in c.chunks), source)
    texts = pa.table([c.cast(pa.large_string()) for c in table.columns], table.column_names)
    if not len(texts):
        raise InputError(f"{source} has no rows.")
    return from_frame(texts.to_pandas(types_mapper=lambda _: header.TEXT)).rows


def _full_size(part: pa.Array) -> int:
    if not pa.types.is_dictionary(part.type):
        return part.nbytes
    lengths = pc.binary_length(part.dictionary.cast(pa.large_string()))
    return pc.sum(lengths.take(part.indices)).as_py() or 0


def _workbook(file: IO[bytes], wanted: Sequence[str], source: str) -> pd.DataFrame:
    """Returns the table on the one sheet whose header has the most wanted names."""
    import openpyxl

    with contextlib.closing(openpyxl.load_workbook(file, read_only=True, data_only=True)) as book:
        scores = {}
        for sheet in book.worksheets:
            sheet.reset_dimensions()  # Some programs record a wrong size.
            if top := [*_sheet_rows(sheet, source, header.TOP_ROWS).values()]:
                found = header.locate(top, wanted)[1]
                scores[sheet.title] = found, sheet.sheet_state == "visible", len(top)
        if not scores:
            raise InputError(f"{source} is empty.")
        best = max(scores, key=lambda title: scores[title])
        rivals = [title for title in scores if scores[title][:2] == scores[best][:2]]
        if len(rivals) > 1 and scores[best][0]:
            raise InputError(
                f"The sheets {abridge(rivals)} of {source} all have the named columns. Put the "
                "rows on one sheet, and hide or delete the others."
            )
        logging.info("Reading the sheet %r of %s.", best, source)
        rows = _sheet_rows(book[best], source)
    return header.table_in(header.grid_of(rows), wanted, source)


def _sheet_rows(sheet: Any, source: str, most: int | None = None) -> dict[int, list[str]]:
    """Returns the first `most` rows that are not empty, by their number."""
    rows: dict[int, list[str]] = {}
    width = characters = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), 1):
        row = ["" if value is None else str(value) for value in values]
        if any(row):
            rows[number] = row
            width, characters = max(width, len(row)), characters + sum(map(len, row))
            if len(rows) == most:
                break
            if len(rows) % 1000 == 0:
                limits.check_table(len(rows), width, source)
    limits.check_table(len(rows), width, source)
    limits.check_text(characters, source)
    return rows
