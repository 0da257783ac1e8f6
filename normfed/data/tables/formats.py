"""Reads the table in a CSV, TSV, Parquet or Excel file. Every cell becomes a string.

These give the same result as a clean file:

- commas, semicolons or tabs; decimal commas and grouped digits; percentages; full-width digits;
- UTF-8 with or without a byte-order mark, UTF-16 and Windows-1252, with any line ends;
- a title above the header, empty rows, a repeated header, a row of totals, a column of row numbers,
  and a workbook's other sheets;
- another letter case or spaces in a column's name, and another letter case in a category. Case
  counts in clients' names, and in names of one or two letters, such as the genotypes `Aa` and `AA`;
- `?`, `NA`, `N/A`, `NaN` or `null` for a gap, and among numbers also a dash, `none`, `missing` or
  `unknown`.

What is ambiguous is refused, with its row and column: `1,250` where nothing shows the decimal mark,
a date whose day and month could be swapped, stray text such as `<6` among numbers or dates, and
units in the cells. The old `.xls` format is not read.
"""

import bz2
import gzip
import io
import lzma
import zipfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import IO, Any, NamedTuple

import chardet
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet
from absl import logging

from normfed.data import limits
from normfed.data.labels import abridge
from normfed.data.tables import cells, delimited, header
from normfed.errors import InputError

# The content decides the format, since browsers may unpack a download and keep .gz in its name.
_UNPACKERS: dict[str, Callable[..., Any]] = {
    "application/gzip": gzip.open,
    "application/x-bzip2": bz2.open,
    "application/x-xz": lzma.open,
}
_START = 24  # These bytes tell a binary format from text, and not yet one kind of zip from another.
_PART = 2**25
_ENCODINGS = ["ascii", "utf-8", "utf-8-sig", "utf-16", "cp1252"]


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
    if not path.exists() or path.is_dir():
        raise InputError(f"Cannot read the table {path}: there is no such file.")
    with path.open("rb") as file:
        try:
            return _read(file, wanted, str(path))
        except (InputError, MemoryError):
            raise
        except Exception as error:  # The unpackers, pyarrow and openpyxl raise many types.
            raise InputError(f"{path} is truncated, damaged or not a table ({error}).") from error


def from_frame(frame: pd.DataFrame) -> Table:
    """Returns a data frame's rows as if they had been read from a file."""
    texts = frame.astype(header.TEXT).fillna("").apply(lambda column: column.str.strip())
    for position, (_, column) in enumerate(frame.items()):
        if column.dtype.kind in "fO" and not isinstance(column.dtype, pd.StringDtype):
            is_text = column.astype(object).map(lambda cell: isinstance(cell, str)).to_numpy(bool)
            texts.isetitem(position, _as_decimals(texts.iloc[:, position], ~is_text))
    return Table(_numbered(texts))


def _as_decimals(column: pd.Series, is_number: np.ndarray | bool = True) -> pd.Series:
    """Lengthens the number 1.074, so that it cannot be taken for a thousand and 74."""
    is_doubtful = is_number & column.str.fullmatch(cells.LIKE_THOUSANDS).to_numpy(bool)
    return column.mask(is_doubtful, column + "00")


def _numbered(texts: pd.DataFrame) -> pd.DataFrame:
    texts.index = pd.RangeIndex(1, len(texts) + 1)
    return header.named(texts, [str(name) for name in texts.columns], "the rows")


def _read(file: IO[bytes], wanted: Sequence[str], source: str) -> Table:
    if not (start := file.read(_START)):
        raise InputError(f"{source} is empty.")
    file.seek(0)
    kind = chardet.detect(start, include_encodings=_ENCODINGS)["mime_type"] or ""
    if kind == "application/vnd.apache.parquet":
        return Table(_parquet(file, source))
    if start.startswith(b"\xd0\xcf\x11\xe0"):
        raise InputError(
            f"{source} is an .xls or a password-protected workbook. Save it as a plain .xlsx."
        )
    if kind == "application/zip":
        archive = zipfile.ZipFile(file)
        limits.check_text(sum(member.file_size for member in archive.infolist()), source)
        if "[Content_Types].xml" in archive.namelist():
            from normfed.data.tables import workbooks  # openpyxl is slow to import.

            return Table(workbooks.read(file, wanted, source))
        file = archive.open(_only_member(archive, source))
    if not (unpack := _UNPACKERS.get(kind)):
        limits.check_text(file.seek(0, io.SEEK_END), source)
        file.seek(0)
    content = _unpacked(file, unpack, source) if unpack else file.read()
    grid, separator = delimited.read(_text(content, source), wanted, source)
    return Table(header.table_in(grid, wanted, source), separator)


def _only_member(archive: zipfile.ZipFile, source: str) -> str:
    names = [n for n in archive.namelist() if not n.endswith("/") and Path(n).name[0] != "."]
    if len(names) != 1:
        raise InputError(
            f"{source} is an archive of {abridge(names)}, not one table. Unpack it, or if it is a "
            "spreadsheet, save it as .xlsx or CSV."
        )
    return names[0]


def _unpacked(file: IO[bytes], unpack: Callable[..., IO[bytes]], source: str) -> bytes:
    """Unpacks a file, but gives up once its start shows that the whole is past the limit."""
    packed = _Trickle(file.read(limits.text_limit()))
    limits.check_text(packed.size + len(file.read(1)), source)
    parts: list[bytes] = []
    with unpack(packed) as stream:
        while part := stream.read(_PART):
            parts.append(part)
            # An unpacker reads a little ahead, which counts in a file of a few hundred bytes.
            used = max(packed.tell() - 128, 1) if len(part) == _PART else packed.size
            limits.check_text(sum(map(len, parts)) * packed.size // used, source)
    return b"".join(parts)


class _Trickle(io.BytesIO):
    """Hands out little at a time, so that its position tells how much has been unpacked."""

    def __init__(self, content: bytes) -> None:
        super().__init__(content)
        self.size = len(content)

    def read(self, size: int | None = -1) -> bytes:
        return super().read(min(size or 0, 16 + self.size // 4096))


def _text(content: bytes, source: str) -> str:
    found = chardet.detect(content, max_bytes=len(content) + 1, include_encodings=_ENCODINGS)
    encoding = found["encoding"]
    if encoding is None or "\0" in (text := content.decode(encoding)):
        raise InputError(
            f"{source} has NUL bytes, or is not text in a known encoding. Save it as CSV in UTF-8."
        )
    if encoding == "Windows-1252":
        logging.warning(
            "%s is not UTF-8, so it is read as Western European Windows text. If it is in another "
            "script, save it as CSV in UTF-8.",
            source,
        )
    return text


def _parquet(file: IO[bytes], source: str) -> pd.DataFrame:
    about = pyarrow.parquet.read_metadata(file)
    limits.check_table(about.num_rows, about.num_columns, source)
    groups = [about.row_group(i) for i in range(about.num_row_groups)]
    limits.check_text(sum(group.total_byte_size for group in groups), source)
    schema = about.schema.to_arrow_schema()
    if nested := [field.name for field in schema if pa.types.is_nested(field.type)]:
        raise InputError(
            f"These columns of {source} hold lists or records: {abridge(nested)}. Give each value "
            "a column of its own, or use an .npz."
        )
    if not about.num_rows:
        raise InputError(f"{source} has no rows.")
    # A repeated string is stored once, so its full size is measured before it is written out.
    # pyarrow cannot do that for strings that are stored as differences.
    parts = [group.column(i) for group in groups for i in range(group.num_columns)]
    plain = {part.path_in_schema for part in parts if "DELTA" in "".join(part.encodings)}
    repeated = [name for name in schema.names if name not in plain]
    reader = pyarrow.parquet.ParquetFile(
        file, read_dictionary=repeated, page_checksum_verification=True
    )
    batches, size = [], 0
    for batch in reader.iter_batches(256 if plain else 2**20):
        size += sum(map(_full_size, batch.columns))
        limits.check_text(size, source)
        batches.append(batch.cast(pa.schema([(name, pa.large_string()) for name in schema.names])))
    texts = pa.Table.from_batches(batches).to_pandas(
        types_mapper=lambda _: header.TEXT, ignore_metadata=True
    )
    texts = texts.fillna("").apply(lambda column: column.str.strip())
    for position, field in enumerate(schema):
        if pa.types.is_floating(field.type) or pa.types.is_decimal(field.type):
            texts.isetitem(position, _as_decimals(texts.iloc[:, position]))
    return _numbered(texts)


def _full_size(part: pa.Array) -> int:
    if not pa.types.is_dictionary(part.type):
        return part.nbytes
    lengths = pc.binary_length(part.dictionary.cast(pa.large_string()))
    return pc.sum(lengths.take(part.indices)).as_py() or 0
