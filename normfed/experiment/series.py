"""Checks and trains a series of runs in one folder. Sweeps and comparisons are made of these."""

import collections
import dataclasses
import hashlib
import itertools
import urllib.parse
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

from absl import logging
from etils import epath
from ml_collections import ConfigDict

from normfed.errors import InputError
from normfed.experiment import processes, resume, runner, task, unused
from normfed.experiment.build import Builder, compiled_values
from normfed.experiment.config import values_of
from normfed.experiment.results import DivergedError
from normfed.workdir import comparison

_LONGEST_NAME = 200  # File systems allow 255 bytes.
_MOST_RUNS = 100_000

T = TypeVar("T")


class Planned(NamedTuple):
    """A run that a launch may make: its folder's name, its config and its part in a comparison."""

    name: str
    config: ConfigDict
    part: comparison.Part | None = None


@dataclasses.dataclass
class Series:
    """The runs of one launch, each in its own folder below `root`."""

    root: epath.Path
    builder: Builder
    callback: runner.Callback | None
    started: int = 0

    def check_settings(self, runs: Sequence[Planned]) -> None:
        """Raises unless these runs can stand in one table, and warns of settings without effect."""
        given, configs = self.builder.given, [run.config for run in runs]
        unused.check_settings(
            configs, given_model="model" in given, given_dataset="dataset" in given
        )
        task.check_same_headline([values_of(config) for config in configs])

    def check(self, runs: Sequence[Planned]) -> None:
        """Raises if a run is not valid, or may not continue what is in its folder."""
        for run in _grouped_by_program(runs):
            try:
                self._check(run.config, self.root / run.name)
            except InputError as error:
                raise InputError(f"In the run {run.name}: {error}") from error

    def train(self, runs: Sequence[Planned], total: int) -> None:
        """Finished runs are skipped. A run that diverges is recorded, and the rest go on."""
        for name, config, part in _grouped_by_program(runs):
            self.started += 1
            logging.info("Run %d of %d: %s", self.started, total, name)
            if processes.is_leader():
                comparison.write(self.root / name, part)
            try:
                setup = self.builder.setup(config)
                runner.execute(self.builder, setup, self.root / name, self._callback_of(name))
            except DivergedError as error:
                logging.warning("%s: %s", name, error)

    def _callback_of(self, name: str) -> runner.Callback | None:
        callback = self.callback
        return None if callback is None else lambda row: callback(row | {"run": name})

    def _check(self, config: ConfigDict, folder: epath.Path) -> None:
        setup = self.builder.setup(config)
        if processes.from_leader(lambda: (folder / "config.json").exists()):
            planned = processes.from_leader(lambda: resume.planned_rounds(folder, config.rounds))
            setup = self.builder.with_planned_rounds(setup, planned)
            processes.from_leader(lambda: resume.next_record(folder, setup))


def combinations(values: Mapping[str, Sequence[Any]]) -> list[dict[str, Any]]:
    """Every combination of the values. The seed varies fastest; job arrays rely on this order."""
    names = sorted(values, key=lambda name: name == "seed")
    product = itertools.islice(itertools.product(*(values[n] for n in names)), _MOST_RUNS + 1)
    grid = [dict(zip(names, each, strict=True)) for each in product]
    if len(grid) > _MOST_RUNS:
        raise InputError(f"The values of {', '.join(names)} make more than {_MOST_RUNS:,} runs.")
    return grid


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
        groups[repr(compiled_values(run.config))].append(run)
    return [run for group in groups.values() for run in group]
