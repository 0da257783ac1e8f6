"""`diagnostics/<first round>.parquet`: one row for each round, layer and client.

Parquet's page checksums cover the values, but not the footer with the columns' names and types.
So each file's metadata also holds a checksum of the decoded table.
"""

import io
import zlib
from collections.abc import Iterable, Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet
from etils import epath

from normfed.workdir import files

_ROWS_IN_A_FILE = 50_000  # Only the last file is held in memory and rewritten.
_LABELS = {"round": "int32", "layer": "string", "client": "Int32", "examples": "Int32"}
_CHECKSUM = b"normfed_checksum"


def paths(folder: epath.Path) -> list[epath.Path]:
    """A run's files, in the order of their rounds."""
    return sorted(p for p in (folder / "diagnostics").glob("*.parquet") if p.stem.isdigit())


def read_table(path: epath.Path) -> pa.Table:
    content = pa.BufferReader(path.read_bytes())
    try:
        file = pa.parquet.ParquetFile(content, page_checksum_verification=True)
        table, expected = file.read(), (file.metadata.metadata or {}).get(_CHECKSUM)
        table.validate(full=True)
        if expected is not None and expected != _checksum(table):
            raise ValueError("its checksum does not match")
    except (pa.ArrowException, OSError, ValueError) as error:
        cure = "Delete it to go on without the diagnostics of its rounds."
        raise files.DamagedError(path, error, cure) from error
    return table.replace_schema_metadata()


def read_tables(folder: epath.Path) -> Iterator[pa.Table]:
    """One table for each file, so that a long run need not fit in memory."""
    for path in paths(folder):
        try:
            yield read_table(path)
        except FileNotFoundError:  # A run that resumes deletes what lies past its checkpoint.
            continue


def as_frame(tables: list[pa.Table], leading_columns: Iterable[str] = ()) -> pd.DataFrame:
    """Joins tables whose columns differ. The labels are always there, and come first."""
    joined = pa.concat_tables(tables or [pa.table({})], promote_options="permissive").to_pandas()
    columns = list(dict.fromkeys([*leading_columns, *_LABELS, *joined]))
    return joined.reindex(columns=columns).astype(_LABELS)


class DiagnosticsLog:
    """Continues the files after `round`, and drops what a killed run wrote beyond it."""

    def __init__(self, folder: epath.Path, round: int) -> None:
        self._folder = folder / "diagnostics"
        self._folder.mkdir(exist_ok=True)
        for path in paths(folder):
            if int(path.stem) > round:
                path.unlink()
        self._first_round, self._tables = round + 1, []
        if earlier := paths(folder):
            self._first_round = int(earlier[-1].stem)
            self._tables.append(read_table(earlier[-1]).filter(pa.compute.field("round") <= round))

    def add(self, round: int, tables: Iterable[pa.Table]) -> None:
        if sum(map(len, self._tables)) >= _ROWS_IN_A_FILE:
            self.flush()
            self._first_round, self._tables = round, []
        self._tables.extend(tables)

    def flush(self) -> None:
        if not self._tables:
            return
        table = pa.concat_tables(self._tables, promote_options="default").combine_chunks()
        self._tables, content = [table], io.BytesIO()
        pa.parquet.write_table(
            table.replace_schema_metadata({_CHECKSUM: _checksum(table)}),
            content,
            compression="zstd",
            use_dictionary=list(_LABELS),
            write_page_checksum=True,
        )
        files.write(self._folder / f"{self._first_round:08d}.parquet", content.getvalue())


def _checksum(table: pa.Table) -> bytes:
    """Covers the names and the values, in a form that no library version changes."""
    checksum = zlib.crc32("\n".join(table.column_names).encode())
    for column in table.columns:
        if pa.types.is_string(column.type):
            content = "\n".join(map(str, column.to_pylist())).encode()
        else:
            numbers = column.cast(pa.float64()).to_numpy()
            content = np.where(np.isnan(numbers), np.nan, numbers).astype("<f8").tobytes()
        checksum = zlib.crc32(content, checksum)
    return str(checksum).encode()
