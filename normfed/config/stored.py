"""What the runs in a workdir pass on to a launch, so that they go on as they began.

A run takes every value from itself, or else from another seed of itself. A run that is new to its
sweep takes only what keeps it comparable with the others.
"""

import dataclasses
import re
from collections.abc import Collection, Mapping
from typing import NamedTuple

from normfed.config.choices import Choices, Source, all_fields, without_requests
from normfed.config.fields import FIELDS, Value
from normfed.config.rules import CURRENT, Rules
from normfed.config.settings import Settings

_SEED = re.compile(r"(^|,)seed=\d+(?=,|$)")
_MAY_CHANGE = {name for name, field in FIELDS.items() if field.may_change}
# These change only when and where a run is computed, saved and measured.
_OF_WATCHING = {
    *("eval_every", "checkpoint_every", "evaluation.clients", "diagnostics.every"),
    *("compute.stream", "compute.clients_in_flight"),
}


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
        seeds.setdefault(without_seed(name), []).append(name)
    same = {}
    for name, chosen in planned.items():
        for each in [name] if name in runs else seeds.get(without_seed(name), []):
            # Only a run of this launch has its content compared, and may so have moved or grown.
            if _agrees(runs[each], chosen, _MAY_CHANGE if each in planned else _OF_WATCHING):
                same[name] = each
                break

    common = {
        field: choice
        for chosen in planned.values()
        for field, choice in chosen.items()
        if choice.source is not Source.VARIED
    }
    varied = {field for chosen in planned.values() for field in chosen} - common.keys()
    named = {name: runs[name] for name in same.values()}
    if any(_SEED.search(name) for name in named):
        varied.add("seed")
    others = named | {name: run for name, run in runs.items() if _is_of_sweep(run, common)}
    sweep = Stored(shared=_shared(list(named.values()), varied), others=tuple(others.values()))
    return {
        name: Stored(runs[same[name]], same[name] == name) if name in same else sweep
        for name in planned
    }


def without_seed(name: str) -> str:
    """What the folders' names of all the seeds of a run have in common."""
    return _SEED.sub("", name).lstrip(",")


def _agrees(run: Settings, chosen: Choices, ignored: Collection[str]) -> bool:
    """A run that the user's values contradict is another experiment, and passes nothing on.

    A method's field may be idle in it, and a model of the user's may have moved to another file.
    """
    return all(
        run[name] == value
        for name, (value, _) in without_requests(chosen).items()
        if name in FIELDS and name not in ignored and name != "seed"
        if not (name == "model.name" and ":" in run.model.name)
    )


def _is_of_sweep(run: Settings, common: Choices) -> bool:
    """Whether a stored run has the data and the values that all the runs of a launch share."""
    data = common["data.name"].value if "data.name" in common else FIELDS["data.name"].default
    return run.data.name == data and _agrees(run, common, {*_OF_WATCHING, "rounds"})


def _shared(runs: list[Settings], varied: Collection[str]) -> dict[str, Value]:
    """The values that the user set alike in all these runs."""
    if not runs:
        return {}
    first, fields = runs[0], all_fields()
    return {
        name: first[name]
        for name in first.origins.chosen
        if name in fields and name not in varied
        if all(run.get(name) == first[name] for run in runs)
    }
