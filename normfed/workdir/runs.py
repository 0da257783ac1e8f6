"""Finds the runs below some folders, and gives access to the files of each."""

import dataclasses
import functools
import os
from collections.abc import Iterable, Iterator
from typing import Any

import pandas as pd
import pyarrow as pa
from etils import epath

from normfed.config.fields import FIELDS, Value, by_dotted_name
from normfed.errors import InputError
from normfed.metric import Metric
from normfed.workdir import client_scores, comparison, diagnostics, files, metrics, partition
from normfed.workdir import record as records

Workdirs = files.PathLike | Iterable[files.PathLike]

_SUBFOLDERS_OF_A_RUN = {"checkpoints", "diagnostics", "figures", "tensorboard"}


@dataclasses.dataclass(frozen=True, eq=False)
class Run:
    """One run's folder.

    Attributes:
      name: its path below the folder that holds all the runs that were found with it.
      folder: where it is.
      record: the content of `config.json`; see `normfed.workdir.record`.
      status: the content of `status.json`.
      config: its fields by dotted name. One that belongs to a method of another of the runs has
        its default.
    """

    name: str
    folder: epath.Path
    record: dict[str, Any]
    status: dict[str, Any]
    config: dict[str, Any]

    @property
    def state(self) -> str:
        return self.status["state"]

    @property
    def traits(self) -> records.Traits:
        return records.Traits(**self.record["traits"])

    @property
    def task_metrics(self) -> list[Metric]:
        """How the run's task is scored."""
        return [Metric(**metric) for metric in self.record["metrics"]]

    @property
    def headline(self) -> Metric:
        """The metric by which the run is compared with others."""
        return self.task_metrics[0]

    @functools.cached_property
    def defaults(self) -> dict[str, Value]:
        """The default of each field that the run knows."""
        return {name: field.default for name, field in FIELDS.items()} | self.record["defaults"]

    def fingerprint(self, part: str) -> str:
        """It is empty if the run has none. See `normfed.workdir.fingerprints`."""
        return self.record["fingerprints"].get(part) or ""

    @functools.cached_property
    def part(self) -> comparison.Part | None:
        """Its part in a comparison of variants or of tuned values, if it has one."""
        return comparison.read(self.folder)

    @property
    def variant(self) -> str:
        return self.part.variant if self.part else ""

    @property
    def tuned(self) -> dict[str, Value]:
        """The run's value of each field that is tuned."""
        return self.part.values if self.part else {}

    @property
    def chosen(self) -> bool | None:
        """False if its values lost in tuning, and None until that has ended."""
        return self.part.chosen if self.part else True

    @functools.cached_property
    def metrics(self) -> pd.DataFrame:
        """The rows of `metrics.jsonl`, indexed by round."""
        rows = metrics.read_metrics(self.folder)
        if self.state == "finished":
            metrics.check_complete(self.folder, rows, self.status.get("round", 0))
        return pd.DataFrame(rows or {"round": []}).astype({"round": int}).set_index("round")

    @property
    def reached(self) -> int:
        """The last round that was logged."""
        return int(max(self.metrics.index[-1:], default=0))

    def metric(self, name: str) -> pd.Series:
        """One metric's values by round, for the rounds that have one."""
        return self.metrics.get(name, pd.Series()).dropna().astype(float)

    def partition(self) -> dict[str, Any] | None:
        """The content of `partition.json`, if the run has begun."""
        return files.read_json(self.folder / partition.FILE_NAME)

    @functools.cached_property
    def clients(self) -> pd.DataFrame | None:
        """The rows of `client_scores.json`, if the run has them."""
        return client_scores.read(self.folder)

    def diagnostics(self) -> Iterator[pa.Table]:
        return diagnostics.read_tables(self.folder)


def find_runs(workdirs: Workdirs) -> list[Run]:
    """Every run in or below these folders, each once."""
    given = [workdirs] if isinstance(workdirs, files.PathLike) else list(workdirs)
    found: dict[epath.Path, dict[str, Any]] = {}
    for root in map(files.as_path, given):
        below = dict(_walk(root, set())) if root.is_dir() else {}
        if not below:
            raise InputError(f"There is no run in or below {root}: no config.json of normfed's.")
        found |= below
    if not found:
        raise InputError("There is no run to read: the list of workdirs is empty.")

    defaults: dict[str, Value] = {}
    for record in found.values():
        defaults |= record["defaults"]
    parents = [folder.parts[:-1] for folder in found]
    shared = len(os.path.commonprefix(parents))  # noqa: RUF071 (these are whole components)
    return [
        Run(
            name="/".join(folder.parts[shared:]).replace("//", "/"),
            folder=folder,
            record=record,
            status=records.read_status(folder),
            config=defaults | by_dotted_name(record["config"]),
        )
        for folder, record in found.items()
    ]


def _walk(folder: epath.Path, seen: set[epath.Path]) -> Iterator[tuple[epath.Path, dict]]:
    if folder in seen:  # Links can form a cycle.
        return
    seen.add(folder)
    record = records.read_record(folder) if _holds_a_run(folder) else None
    if record:
        yield folder, record
    for child in sorted(folder.iterdir()):
        skipped = child.name.startswith(".") or (record and child.name in _SUBFOLDERS_OF_A_RUN)
        if not skipped and child.is_dir():
            yield from _walk(files.as_path(child), seen)


def _holds_a_run(folder: epath.Path) -> bool:
    try:
        return records.is_record(files.read_json(folder / "config.json"))
    except files.DamagedError:
        # Without a status file beside it, the unreadable file is another program's.
        return (folder / "status.json").exists()
