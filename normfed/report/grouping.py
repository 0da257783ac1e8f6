"""Groups the runs that differ only in their seed, and names each group's method and setting."""

import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from normfed.plotting import colours
from normfed.report import names
from normfed.report.names import printable
from normfed.workdir.fingerprints import describes, same_code
from normfed.workdir.record import Traits
from normfed.workdir.runs import Run

OWN_MODEL = "own model"  # stands in for the norm of a model that normfed did not build


@dataclasses.dataclass(frozen=True, eq=False)
class SeedGroup:
    """Runs that differ only in their seed. They make one row of `table.csv` and one curve.

    Attributes:
      norm: their `model.norm`, or `OWN_MODEL`.
      fields: their values of the other fields that were tuned or differ between the groups.
      runs: one run for each seed, in the order of the seeds.
      trials: if their values were tuned, one run for each value that was tried, theirs included.
      method: their variant's name, or one made of the norm and the other methods.
      setting: what they are compared in, such as `local epochs 5`; empty if there is only one.
      colour: the colour of their method in this report.
    """

    norm: str
    fields: dict[str, Any]
    runs: list[Run]
    trials: list[Run]
    method: str = ""
    setting: str = ""
    colour: str = ""

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [self.method, self.setting]))

    @property
    def traits(self) -> Traits:
        return self.runs[0].traits

    @property
    def variant(self) -> str:
        return variant_of(self.runs[0])

    @property
    def tuned(self) -> dict[str, Any]:
        """The value of each field that was tuned for these runs."""
        return part.values if (part := self.runs[0].part) else {}

    @property
    def is_undecided(self) -> bool:
        """Whether these are values that are being tried, and may yet lose."""
        return any(run.part and run.part.values and not run.part.chosen for run in self.runs)

    def runs_that_are(self, state: str) -> list[Run]:
        return [run for run in self.runs if run.state == state]


def group_seeds(runs: Sequence[Run]) -> list[SeedGroup]:
    """Returns the groups by setting and then by method. Values that lost in tuning form none."""
    fields = _identifying_fields(_without_lost_trials(runs))
    tuned = {name for run in fields if run.part for name in run.part.values}
    shown = sorted({*_varying(list(fields.values())), *tuned} - {"model.norm", "variant"})
    shown = _without_consequences(shown, fields)
    groups = []
    for seeds in _with_equal_fields(fields):
        values, seeds = fields[seeds[0]], sorted(seeds, key=lambda run: run.config["seed"])
        norm = printable(values.get("model.norm", OWN_MODEL))
        own = {name: values[name] for name in shown if name in values}
        groups.append(SeedGroup(norm, own, seeds, _trials(seeds[0], runs)))

    of_setting = _setting_fields(groups, shown)
    groups = _sorted(groups, [name for name in shown if name not in of_setting])
    groups = _named(groups, of_setting)
    palette = _palette(groups)
    groups.sort(key=lambda g: [_sort_key(g.fields.get(n)) for n in of_setting if g.setting])
    return [dataclasses.replace(group, colour=palette[group.method]) for group in groups]


def _without_consequences(shown: list[str], fields: dict[Run, dict[str, Any]]) -> list[str]:
    """Leaves out the fields that only follow from others, such as each optimizer's own rate."""
    origins = [run.record["origins"] for run in fields]
    derived = {name for each in origins for name in each["derived"]}
    derived -= {name for each in origins for name in each["chosen"]} | {"model.norm"}
    count = len(_with_equal_fields(fields))
    for name in sorted(derived.intersection(shown)):
        rest = {run: {k: v for k, v in own.items() if k != name} for run, own in fields.items()}
        if len(_with_equal_fields(rest)) == count:
            fields, shown = rest, [other for other in shown if other != name]
    return shown


def _without_lost_trials(runs: Sequence[Run]) -> list[Run]:
    """Leaves out the runs whose tuned values lost against others among these runs."""
    decided = {_contest(run) for run in runs if run.part and run.part.chosen}
    return [run for run in runs if _contest(run) not in decided or (run.part and run.part.chosen)]


def method_colours(groups: Sequence[SeedGroup]) -> dict[str, str]:
    """Returns the colour of each method among these groups, in the order of the table's rows."""
    return {group.method: group.colour for group in groups}


def variant_of(run: Run) -> str:
    return run.part.variant if run.part else ""


def _contest(run: Run) -> tuple[str, str] | None:
    return (str(run.folder.parent), run.part.contest) if run.part else None


def _trials(winner: Run, runs: Sequence[Run]) -> list[Run]:
    part = winner.part
    if not part or not part.values or not part.chosen:
        return []
    rivals = (run for run in runs if _contest(run) == _contest(winner))
    # The values of earlier launches have not competed, unless the last launch named them too.
    tried = [
        run
        for run in rivals
        if run.config["seed"] == part.tuning_seed
        and all(run.config.get(name) in values for name, values in part.candidates.items())
    ]
    return sorted(tried, key=lambda run: [_sort_key(run.config.get(name)) for name in part.values])


def _setting_fields(groups: Sequence[SeedGroup], shown: Sequence[str]) -> list[str]:
    """The fields that say where methods are compared. The others say what the methods are."""
    runs = [group.runs[0] for group in groups]
    of_variants = {name for run in runs if run.part for name in run.part.fields}
    by_variant = collections.defaultdict(list)
    for group in groups:
        untuned = {name: value for name, value in group.fields.items() if name not in group.tuned}
        by_variant[group.variant].append(untuned)

    def is_setting(name: str) -> bool:
        if names.is_of_method(name, runs):
            return False
        if name not in of_variants and not any(name in group.tuned for group in groups):
            return True
        # Two launches may have given one variant different values.
        return any(
            len({repr(f[name]) for f in own if name in f}) > 1 for own in by_variant.values()
        )

    return list(filter(is_setting, shown))


def _sorted(groups: Sequence[SeedGroup], of_method: Sequence[str]) -> list[SeedGroup]:
    """Variants keep the user's order. Other methods go by their norm, with the defaults first."""
    order = colours.in_order(group.norm for group in groups)

    def key(group: SeedGroup) -> Any:
        run, values = group.runs[0], group.fields
        changed = [
            values.get(n) != names.defaults(run).get(n) for n in names.CHOICES if n in values
        ]
        position = run.part.position if run.part and group.variant else len(groups)
        rest = [_sort_key(values.get(name)) for name in [*names.CHOICES, *of_method]]
        return position, group.variant, order.index(group.norm), changed, rest, _by_value(values)

    return sorted(groups, key=key)


def _by_value(values: dict[str, Any]) -> list[Any]:
    return [_sort_key(value) for value in values.values()]


def _named(groups: Sequence[SeedGroup], of_setting: Sequence[str]) -> list[SeedGroup]:
    """Gives each group a method and a setting, and no two groups the same pair."""
    stems = {group: _stem(group) for group in groups}
    methods, settings = {}, {}
    for group, stem in stems.items():
        alike = [other for other in groups if stems[other] == stem]
        methods[group] = ", ".join(filter(None, [stem, _details(group, alike, of_setting)]))
        settings[group] = names.describe(
            {n: group.fields[n] for n in of_setting if n in group.fields}
        )
    # If no two methods meet in any setting, then the settings are what is being compared.
    if len(set(settings.values())) == len(groups):
        methods = {g: ", ".join(filter(None, [methods[g], settings[g]])) for g in groups}
        settings = dict.fromkeys(groups, "")
    named, seen = [], collections.Counter[tuple[str, str]]()
    for group in groups:
        method, setting = pair = methods[group], settings[group]
        seen[pair] += 1
        method = method if seen[pair] == 1 else f"{method} ({seen[pair]})"
        named.append(dataclasses.replace(group, method=method, setting=setting))
    return named


def _stem(group: SeedGroup) -> str:
    """The variant's name, or one such as `batch + freeze`."""
    if group.variant:
        return printable(group.variant)
    run = group.runs[0]
    chosen = [run.config[n] for n in names.CHOICES if run.config[n] != names.defaults(run)[n]]
    return " + ".join([group.norm, *map(printable, chosen)])


def _details(group: SeedGroup, alike: Sequence[SeedGroup], of_setting: Sequence[str]) -> str:
    """The values that a method's name needs besides its stem, which it shares with `alike`."""
    values = {"model.norm": group.norm} | group.fields
    varying = _varying([{"model.norm": other.norm} | other.fields for other in alike])
    defaults = names.defaults(group.runs[0])

    def is_needed(name: str) -> bool:
        if name in group.tuned:
            return group.is_undecided
        if group.variant:
            return name in varying and name not in of_setting
        is_named = name in ("model.norm", *names.CHOICES, *of_setting)
        return not is_named and (
            name in varying or values[name] != defaults.get(name, values[name])
        )

    return names.describe({name: value for name, value in values.items() if is_needed(name)})


def _palette(groups: Sequence[SeedGroup]) -> dict[str, str]:
    """The first method with each norm gets the colour that this norm has in every report."""
    return colours.assign({group.method: colours.NORM_COLOURS.get(group.norm) for group in groups})


def effective_fields(run: Run) -> dict[str, Any]:
    """Returns the config without the seed. Most of `model.*` has no effect on an own model."""
    fields = {name: value for name, value in run.config.items() if name != "seed"}
    if own := fingerprint(run, "model"):
        fields = {name: value for name, value in fields.items() if not describes(name, run.config)}
        fields["model.name"] = own.partition("(")[0]
    return fields


def fingerprint(run: Run, part: str) -> str:
    return run.fingerprints.get(part) or ""


def _identifying_fields(runs: Sequence[Run]) -> dict[Run, dict[str, Any]]:
    """Returns fields that are equal for two runs only if they are two seeds of one experiment.

    These are the config's fields. More are added only where the config fails to tell runs apart,
    so that the usual labels stay short.
    """
    fields = {run: effective_fields(run) | {"variant": variant_of(run)} for run in runs}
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
        "without_rules": " ".join(run.record["rules_off"]),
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
