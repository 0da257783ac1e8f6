"""Groups the runs that differ only in their seed, and names what tells the groups apart."""

import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from normfed.plotting import colours
from normfed.workdir.fingerprints import describes, same_code
from normfed.workdir.record import Traits
from normfed.workdir.runs import Run

OWN_MODEL = "own model"  # stands in for the norm of a model that normfed did not build


@dataclasses.dataclass(frozen=True, eq=False)
class SeedGroup:
    """Runs that differ only in their seed. They make one row of `table.csv` and one curve.

    Attributes:
      norm: their `model.norm`, or `OWN_MODEL`.
      colour: the colour of that norm in this report.
      fields: their values of the other fields that differ between the report's groups.
      runs: one run for each seed, in the order of the seeds.
    """

    norm: str
    colour: str
    fields: dict[str, Any]
    runs: list[Run]

    @property
    def setting(self) -> str:
        """`fields` as text. It is empty if the report's groups differ in nothing but the norm."""
        return ", ".join(f"{name}={printable(value)}" for name, value in self.fields.items())

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [self.norm, self.setting]))

    @property
    def traits(self) -> Traits:
        return self.runs[0].traits

    def runs_that_are(self, state: str) -> list[Run]:
        return [run for run in self.runs if run.state == state]


def group_seeds(runs: Sequence[Run]) -> list[SeedGroup]:
    """Returns the groups, sorted by setting and then by norm."""
    fields = _identifying_fields(runs)
    norms = {run: printable(fields[run].get("model.norm", OWN_MODEL)) for run in runs}
    palette = colours.palette(set(norms.values()) - {OWN_MODEL}) | {OWN_MODEL: colours.GREY}
    names = [name for name in _varying(list(fields.values())) if name != "model.norm"]
    groups = []
    for seeds in _with_equal_fields(fields):
        norm, values = norms[seeds[0]], fields[seeds[0]]
        setting = {name: values[name] for name in names if name in values}
        by_seed = sorted(seeds, key=lambda run: run.config["seed"])
        groups.append(SeedGroup(norm, palette[norm], setting, by_seed))
    order = colours.in_order(norms.values())
    return sorted(
        groups,
        key=lambda group: (
            [_sort_key(group.fields.get(n)) for n in names],
            order.index(group.norm),
        ),
    )


def norm_colours(groups: Sequence[SeedGroup]) -> dict[str, str]:
    """Returns the colour of each norm among these groups, in the order of the table's columns."""
    by_norm = {group.norm: group.colour for group in groups}
    return {norm: by_norm[norm] for norm in colours.in_order(by_norm)}


def effective_fields(run: Run) -> dict[str, Any]:
    """Returns the config without the seed. Most of `model.*` has no effect on an own model."""
    fields = {name: value for name, value in run.config.items() if name != "seed"}
    if own := fingerprint(run, "model"):
        fields = {name: value for name, value in fields.items() if not describes(name, run.config)}
        fields["model.name"] = own.partition("(")[0]
    return fields


def fingerprint(run: Run, part: str) -> str:
    return run.fingerprints.get(part) or ""


def printable(value: Any) -> str:
    """Returns the value as one line of text, with any control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def _identifying_fields(runs: Sequence[Run]) -> dict[Run, dict[str, Any]]:
    """Returns fields that are equal for two runs only if they are two seeds of one experiment.

    These are the config's fields. More are added only where the config fails to tell runs apart,
    so that the usual labels stay short.
    """
    fields = {run: effective_fields(run) for run in runs}
    for alike in _with_equal_fields(fields):
        others = {run: _outside_the_config(run) for run in alike}
        for name in _varying(list(others.values())):
            for run in alike:
                fields[run][name] = others[run][name]
    for alike in _with_equal_fields(fields):
        versions = _code_versions(alike)
        if max(versions) > 1:
            for run, version in zip(alike, versions, strict=True):
                fields[run]["code"] = version
    # A seed that was run twice is not a second sample, so it must not narrow the deviation.
    for alike in _with_equal_fields(fields):
        seen: collections.Counter = collections.Counter()
        for run in alike:
            seen[run.config["seed"]] += 1
            fields[run]["repeat"] = seen[run.config["seed"]]
    return fields


def _outside_the_config(run: Run) -> dict[str, Any]:
    """Returns what decides the training but is not a config field, apart from the user's code."""
    planned_rounds = run.record.get("planned_rounds")
    return {
        "model": fingerprint(run, "model"),
        "data.fingerprint": fingerprint(run, "data")[:8],
        "initial_variables.fingerprint": fingerprint(run, "initial_variables")[:8],
        "planned_rounds": planned_rounds if run.traits.depends_on_planned_rounds else None,
    }


def _code_versions(runs: Sequence[Run]) -> list[int]:
    """Numbers the versions of the user's model and plug-ins among runs of one config, from 1.

    `same_code` is not transitive: an old run that recorded no code matches two runs that differ.
    So two runs get the same number only if they match exactly the same runs.
    """
    prints = [run.fingerprints for run in runs]
    matches = [tuple(same_code(a, b) and same_code(b, a) for b in prints) for a in prints]
    distinct = list(dict.fromkeys(matches))
    return [distinct.index(each) + 1 for each in matches]


def _with_equal_fields(fields: dict[Run, dict[str, Any]]) -> list[list[Run]]:
    groups = collections.defaultdict(list)
    for run, values in fields.items():
        groups[json.dumps(values, sort_keys=True)].append(run)
    return list(groups.values())


def _varying(rows: list[dict[str, Any]]) -> list[str]:
    """Returns the names whose values differ between the rows.

    A missing value counts as a different one, except under `model.`. Runs of the user's own model
    lack those fields, and `model.name` already tells them from the others.
    """

    def values(name: str) -> set[str]:
        return {repr(row.get(name)) for row in rows if name in row or not name.startswith("model.")}

    return [name for name in sorted(set().union(*rows)) if len(values(name)) > 1]


def _sort_key(value: Any) -> tuple[int, float, str]:
    """Puts None first, then numbers by their size, then all other values by their text."""
    if isinstance(value, int | float):
        return 1, value, ""
    return (0, 0, "") if value is None else (2, 0, str(value))
