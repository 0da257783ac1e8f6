"""Finds runs and reads their files."""

import dataclasses
import functools
import json
import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet
from etils import epath

from normfed.errors import InputError
from normfed.report._files import PathLike, as_path

Workdirs = PathLike | Iterable[PathLike]

FORMAT_VERSION = 1  # the newest that can be read

_PARTS_OF_A_RUN = {"checkpoints", "diagnostics", "figures", "tensorboard"}
_LABELS = {"round": "int32", "layer": "string", "client": "Int32", "examples": "Int32"}


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """One run's folder.

    Attributes:
      name: its path below the folder that holds all the runs that were found with it.
      folder: where it is.
      record: the content of `config.json`.
      status: that of `status.json`.
    """

    name: str
    folder: epath.Path
    record: dict[str, Any]
    status: dict[str, Any]

    @property
    def state(self) -> str:
        return self.status["state"]

    @functools.cached_property
    def config(self) -> dict[str, Any]:
        """By dotted field name."""
        return dict(_flatten(self.record["config"]))

    @functools.cached_property
    def metrics(self) -> pd.DataFrame:
        """By round."""
        path = self.folder / "metrics.jsonl"
        lines = path.read_bytes().splitlines() if path.exists() else []
        rows = _parse(path, b"[" + b",".join(filter(None, lines)) + b"]")
        return pd.DataFrame(rows or {"round": []}).astype({"round": int}).set_index("round")

    @property
    def reached(self) -> int:
        """The last round that was logged."""
        return int(max(self.metrics.index[-1:], default=0))

    def metric(self, name: str) -> pd.Series:
        """The values by round, where there are any."""
        values = self.metrics.get(name, pd.Series())
        return values.dropna().astype(float)

    def partition(self) -> dict[str, Any] | None:
        return _read_json(self.folder / "partition.json")

    def diagnostics(self) -> Iterator[pa.Table]:
        """One table a file, so that a long run need not fit in memory."""
        for path in sorted((self.folder / "diagnostics").glob("*.parquet")):
            try:
                yield pa.parquet.ParquetFile(pa.BufferReader(path.read_bytes())).read()
            except FileNotFoundError:  # a run that resumes drops what lies past its checkpoint
                continue
            except pa.ArrowInvalid as error:
                raise InputError(f"{path} is damaged: {error}") from error


def find_runs(workdirs: Workdirs) -> list[Run]:
    """Every run in or below these folders, each once."""
    given = [workdirs] if isinstance(workdirs, PathLike) else list(workdirs)
    records: dict[epath.Path, dict[str, Any]] = {}
    for root in map(as_path, given):
        found = dict(_walk(root, set())) if root.is_dir() else {}
        if not found:
            raise InputError(f"There is no run in or below {root}: no config.json of normfed's.")
        records |= found
    if not records:
        raise InputError("There is no run to read: the list of workdirs is empty.")

    parents = [folder.parts[:-1] for folder in records]
    shared = len(os.path.commonprefix(parents))  # noqa: RUF071 (these are whole components)
    return [
        Run(
            "/".join(folder.parts[shared:]).replace("//", "/"),
            folder,
            record,
            _read_json(folder / "status.json") or {"state": "unfinished"},
        )
        for folder, record in records.items()
    ]


def load_metrics(workdir: PathLike) -> pd.DataFrame:
    """`metrics.jsonl` of a run, or of all the runs below a folder: one row a run and round.

    The column `run` names the run's folder. A metric that a round lacks is NaN.
    """
    parts = [run.metrics.reset_index().assign(run=run.name) for run in find_runs(workdir)]
    table = pd.concat([part for part in parts if len(part)] or parts, ignore_index=True)
    metrics = [name for name in table if name not in ("run", "round")]
    return table[["run", "round"]].join(table[metrics].apply(pd.to_numeric))


def load_diagnostics(workdir: PathLike) -> pd.DataFrame:
    """The diagnostics of a run, or of all the runs below a folder.

    There is one row for each `run`, `round`, `layer` and `client`, and one column a metric, which
    is NaN where it was not taken. Rows without a client describe the server.
    """
    parts = [
        table.append_column("run", pa.repeat(run.name, len(table)).dictionary_encode())
        for run in find_runs(workdir)
        for table in run.diagnostics()
    ]
    return as_frame(parts, first=["run"])


def as_frame(tables: list[pa.Table], first: Iterable[str] = ()) -> pd.DataFrame:
    """Joins diagnostics whose columns differ. The labels are always there, and come first."""
    joined = pa.concat_tables(tables or [pa.table({})], promote_options="permissive").to_pandas()
    return joined.reindex(columns=list(dict.fromkeys([*first, *_LABELS, *joined]))).astype(_LABELS)


def _walk(folder: epath.Path, seen: set[epath.Path]) -> Iterator[tuple[epath.Path, dict]]:
    if folder in seen:  # links can form a cycle
        return
    seen.add(folder)
    record = _read_record(folder)
    if record:
        yield folder, record
    for child in sorted(folder.iterdir()):
        skipped = child.name.startswith(".") or (record and child.name in _PARTS_OF_A_RUN)
        if not skipped and child.is_dir():
            yield from _walk(as_path(child), seen)


def _read_record(folder: epath.Path) -> dict[str, Any] | None:
    try:
        record = _read_json(folder / "config.json")
    except InputError:
        if (folder / "status.json").exists():
            raise
        return None  # other programs use that name too
    if not (isinstance(record, dict) and {"format_version", "config"} <= record.keys()):
        return None
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {record['format_version']}, and this normfed reads up to "
            f"{FORMAT_VERSION}. Upgrade normfed."
        )
    return record


def _read_json(path: epath.Path) -> Any:
    return _parse(path, path.read_bytes()) if path.exists() else None


def _parse(path: epath.Path, content: bytes) -> Any:
    try:
        return json.loads(content)
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, Mapping):
            yield from _flatten(value, f"{prefix}{name}.")
        else:
            yield prefix + name, value
