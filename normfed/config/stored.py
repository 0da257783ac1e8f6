"""What the runs in a workdir pass on to a launch, so that they go on as they began.

A run takes every value from itself, or else from another seed of itself. A run that is new to its
sweep takes only what keeps it comparable with the others.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from normfed.config.choices import Choices, Source, all_fields
from normfed.config.fields import Value
from normfed.config.rules import CURRENT, Rules
from normfed.config.settings import Settings

_SEED = re.compile(r"(^|,)seed=\d+(?=,|$)")


class Stored(NamedTuple):
    """What one run of a launch finds in the workdir.

    Attributes:
      same: the run itself, or else another seed of it.
      is_itself: which of the two.
      shared: the values that the user gave the sweep's stored runs, and has not given again.
      others: the stored runs of its sweep.
    """

    same: Settings | None = None
    is_itself: bool = False
    shared: Mapping[str, Value] = {}
    others: tuple[Settings, ...] = ()

    def kept(
        self, name: str, follows: Collection[str], values: Mapping[str, Value]
    ) -> dict[str, Value]:
        """The earlier default that the sweep keeps for this field, in runs like this one."""
        for other in self.others:
            if name in other.origins.kept and all(other[f] == values[f] for f in follows):
                return {name: other[name]}
        return {}

    @property
    def rules(self) -> Rules:
        runs = [self.same] if self.same else self.others
        return dataclasses.replace(CURRENT, **{n: False for run in runs for n in run.rules.off})


def match(planned: Mapping[str, Choices], runs: Mapping[str, Settings]) -> dict[str, Stored]:
    """What each of a launch's runs finds among the stored `runs`, by its folder's name."""
    seeds: dict[str, list[str]] = {}
    for name in runs:
        seeds.setdefault(_without_seed(name), []).append(name)
    same = {}
    for name, chosen in planned.items():
        candidates = [name] if name in runs else seeds.get(_without_seed(name), [])
        # One that the user's values contradict is another experiment, and passes nothing on.
        if found := [each for each in candidates if _agrees(runs[each], chosen)]:
            same[name] = found[0]

    common = {
        field: choice
        for chosen in planned.values()
        for field, choice in chosen.items()
        if choice.source is not Source.VARIED
    }
    varied = {field for chosen in planned.values() for field in chosen} - common.keys()
    named = {name: runs[name] for name in same.values()}
    others = named or {name: run for name, run in runs.items() if _is_of_sweep(run, common)}
    shared = _shared(list(named.values()), {*varied, "seed"})
    sweep = Stored(shared=shared, others=tuple(others.values()))
    return {
        name: Stored(runs[same[name]], same[name] == name) if name in same else sweep
        for name in planned
    }


def _without_seed(name: str) -> str:
    return _SEED.sub("", name).lstrip(",")


def _agrees(run: Settings, chosen: Choices) -> bool:
    """A model of the user's may have moved to another file, which its fingerprint then shows."""
    fields = all_fields()
    return all(
        fields[name].may_change or name == "seed" or run.get(name, value) == value
        for name, (value, _) in chosen.items()
        if not (name == "model.name" and ":" in run.model.name)
    )


def _is_of_sweep(run: Settings, common: Choices) -> bool:
    """Whether a stored run has the data and the values that all the runs of a launch share."""
    data = common["data.name"].value if "data.name" in common else all_fields()["data.name"].default
    return run.data.name == data and _agrees(run, common)


def _shared(runs: list[Settings], varied: Collection[str]) -> dict[str, Value]:
    """The values that the user set alike in all these runs."""
    first, fields = runs[0] if runs else Settings(), all_fields()
    return {
        name: first[name]
        for name in first.origins.chosen
        if name in fields and name not in varied
        if all(run.get(name) == first[name] for run in runs)
    }
