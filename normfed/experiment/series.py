"""Checks and trains a series of runs in one folder. Sweeps and comparisons are made of these."""

import collections
import dataclasses
import functools
import hashlib
import itertools
import math
import urllib.parse
from collections.abc import Mapping, Sequence, Sized
from typing import Any, NamedTuple, TypeVar

from absl import logging
from etils import epath

from normfed.errors import InputError
from normfed.experiment import processes, resolution, resume, runner, stored, task, unused
from normfed.experiment.build import compiled_values, set_up
from normfed.experiment.config import Choices
from normfed.experiment.materials import Materials
from normfed.experiment.results import DivergedError
from normfed.settings import Settings
from normfed.workdir import comparison

_LONGEST_NAME = 200  # File systems allow 255 bytes.
_MOST_RUNS = 100_000

T = TypeVar("T")


class Planned(NamedTuple):
    """A run that a launch may make: its folder's name, settings and part in a comparison."""

    name: str
    settings: Settings
    part: comparison.Part | None = None


@dataclasses.dataclass
class Series:
    """The runs of one launch, each in its own folder below `root`."""

    root: epath.Path
    materials: Materials
    callback: runner.Callback | None
    started: int = 0

    def resolve(self, planned: Mapping[str, Choices]) -> dict[str, Settings]:
        """The settings of each run by its name. Raises unless they can stand in one table."""
        runs = resolution.resolve_series(planned, self.materials, self.records)
        task.check_same_headline(list(runs.values()))
        return runs

    def unused_fields(self, chosen: Choices) -> dict[str, str]:
        """Those of a run that is yet to be planned, with what the stored runs would pass on."""
        settings = resolution.resolve(
            chosen, self.materials, stored.match({"": chosen}, self.records)[""]
        )
        return unused.unused_fields(settings, self.materials.given)

    @functools.cached_property
    def records(self) -> dict[str, dict[str, Any]]:
        """Those of the runs that were in `root` before this launch."""
        return processes.from_leader(
            lambda: stored.read(p for p in self.root.glob("*=*") if p.is_dir())
        )

    def check(self, runs: Sequence[Planned]) -> None:
        """Raises if a run is not valid, or may not continue what is in its folder."""
        for run in _grouped_by_program(runs):
            try:
                self._check(run.settings, self.root / run.name)
            except InputError as error:
                raise InputError(f"In the run {run.name}: {error}") from error

    def train(self, runs: Sequence[Planned], total: int) -> None:
        """Finished runs are skipped. A run that diverges is recorded, and the rest go on."""
        for name, settings, part in _grouped_by_program(runs):
            self.started += 1
            logging.info("Run %d of %d: %s", self.started, total, name)
            if processes.is_leader():
                comparison.write(self.root / name, part)
            try:
                setup = set_up(settings, self.materials)
                runner.execute(setup, self.root / name, self._callback_of(name))
            except DivergedError as error:
                logging.warning("%s: %s", name, error)

    def _callback_of(self, name: str) -> runner.Callback | None:
        callback = self.callback
        return None if callback is None else lambda row: callback(row | {"run": name})

    def _check(self, settings: Settings, folder: epath.Path) -> None:
        setup = set_up(settings, self.materials)
        if processes.from_leader(lambda: (folder / "config.json").exists()):
            processes.from_leader(lambda: resume.next_record(folder, setup))


def combinations(values: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Every combination of the values. The seed varies fastest; job arrays rely on this order."""
    check_count(values)
    names = sorted(values, key=lambda name: name == "seed")
    product = itertools.product(*(values[name] for name in names))
    return [dict(zip(names, each, strict=True)) for each in product]


def check_count(values: Mapping[str, Sized]) -> None:
    if math.prod(map(len, values.values())) > _MOST_RUNS:
        raise InputError(f"The values of {', '.join(values)} make more than {_MOST_RUNS:,} runs.")


def select(tasks: Sequence[T], index: int | None, what: str = "run") -> Sequence[T]:
    """What one task of a job array does, or without an index everything."""
    if index is None:
        return tasks
    if not 0 <= index < len(tasks):
        raise InputError(f"The sweep has {what}s 0 to {len(tasks) - 1}, and no {what} {index}.")
    return [tasks[index]]


def folder_name(changes: Mapping[str, Any]) -> str:
    """The name is the same whatever order the fields were given in."""
    pairs = sorted(changes.items(), key=lambda pair: (pair[0] != "variant", pair[0]))
    name = ",".join(f"{field}={urllib.parse.quote(str(v), safe='')}" for field, v in pairs)
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return name


def _grouped_by_program(runs: Sequence[Planned]) -> list[Planned]:
    """Only the latest programs are kept, so the runs that share them must follow each other."""
    groups = collections.defaultdict(list)
    for run in runs:
        groups[repr(compiled_values(run.settings))].append(run)
    return [run for group in groups.values() for run in group]
