"""Plans a launch. A run, a sweep, a comparison and tuning are all one list of runs."""

import dataclasses
import hashlib
import itertools
import math
import urllib.parse
from collections.abc import Collection, Mapping, Sequence
from types import MappingProxyType
from typing import Any, NamedTuple

from etils import epath

from normfed.config import stored
from normfed.config.choices import Choices, Source, all_fields, as_choices, checked
from normfed.config.fields import FIELDS, Value, by_dotted_name
from normfed.config.settings import Settings
from normfed.errors import InputError, look_up
from normfed.experiment import resolution, unused
from normfed.experiment.build import Materials
from normfed.experiment.data import SOURCE_FIELDS
from normfed.federated.parallel import processes
from normfed.tasks import checks
from normfed.workdir import comparison, record

Changes = Mapping[str, Value]
Grid = Mapping[str, Sequence[Value]]

_MOST_RUNS = 100_000
_LONGEST_NAME = 200  # File systems allow 255 bytes.
# These change the problem or how it is scored, so the best value would only be the easiest.
_NOT_TUNABLE = {
    *("seed", "task.kind", "data.validation_fraction", "eval_every", *SOURCE_FIELDS),
    *("partition.unseen", "partition.local", "partition.centralized", "partition.file"),
    *("privacy.epsilon", "privacy.noise_multiplier", "privacy.delta"),
    *("attack.kind", "attack.fraction", "attack.target"),
    *("evaluation.headline", "evaluation.positive_class", "evaluation.tuning_steps"),
}


class Design(NamedTuple):
    """What a launch varies, as `compare` takes it. If that is nothing, the launch is one run."""

    variants: Mapping[str, Changes] = MappingProxyType({})
    tune: Grid = MappingProxyType({})
    sweep: Grid = MappingProxyType({})
    baseline: str | None = None


class Run(NamedTuple):
    """A run that a launch may make.

    Attributes:
      name: its folder below the workdir; empty for a single run, which takes the workdir itself.
      settings: what it trains.
      part: its part in a comparison, if the launch is one.
    """

    name: str
    settings: Settings
    part: comparison.Part | None


def plan(chosen: Choices, design: Design, materials: Materials, root: epath.Path) -> list[Run]:
    """Every run, by variant, then by setting, by tuned value and by seed. Writes nothing."""
    variants, tune, sweep, baseline = design = _checked(design)
    is_single = not (variants or tune or sweep)
    found, found_parts = _stored_runs(root, is_single)
    seeds = _grid({"seed": sweep["seed"]} if "seed" in sweep else {})
    settings = _grid({field: values for field, values in sweep.items() if field != "seed"})

    def varied(changes: Changes) -> Choices:
        return resolution.with_kind_of_file(chosen | as_choices(changes, Source.VARIED))

    def why_unused(field: str, fixed: Changes, others: Grid) -> str | None:
        """None if the field has an effect with any of the other fields' values."""
        for each in _grid(others):
            choices = varied({**fixed, **each})
            earlier = stored.match({"": choices}, found)[""]
            resolved = resolution.resolve(choices, materials, earlier)
            if not (reason := unused.unused_fields(resolved, materials.given).get(field)):
                return None
        return reason

    planned: dict[str, Choices] = {}
    parts: dict[str, comparison.Part] = {}
    for position, (variant, fields) in enumerate((variants or {"": {}}).items()):
        free = {field: values for field, values in tune.items() if field not in fields}
        for field in fields:
            if reason := why_unused(field, fields, {**sweep, **free}):
                raise InputError(f"The variant {variant} sets {field} to no effect: {reason}.")
        for setting in settings:
            fixed, named = (
                {**fields, **setting},
                setting | ({"variant": variant} if variant else {}),
            )
            tuned = {
                f: list(values) for f, values in free.items() if not why_unused(f, fixed, free)
            }
            group = folder_name(named)
            own_seeds = _with_tuning_seed(seeds, found_parts, group, tuned)
            for values, seed in itertools.product(_grid(tuned), own_seeds):
                name = folder_name(named | values | seed)
                planned[name] = varied(fixed | values | seed)
                if variants or tune:
                    parts[name] = comparison.Part(
                        variant, position, list(fields), baseline or "", group, tuned, values
                    )

    _check_variants_are_kept(planned, found, found_parts)
    resolved = resolution.resolve_all(planned, materials, found)
    checks.check_same_headline(list(resolved.values()))
    tuning_seeds: dict[str, int] = {}
    for name, part in parts.items():
        first = tuning_seeds.setdefault(part.contest, resolved[name].seed)
        parts[name] = part._replace(tuning_seed=first)
    runs = [Run(name, each, parts.get(name)) for name, each in resolved.items()]
    _check_comparison(runs, design)
    return runs


def first_settings(
    chosen: Choices, design: Design, variant: str, materials: Materials, root: epath.Path
) -> Settings:
    """What a variant that sets nothing will train in the design's first setting."""
    first = {field: values[0] for field, values in _distinct(design.sweep).items()}
    choices = chosen | as_choices(first, Source.VARIED)
    found, parts = _stored_runs(root, is_single=False)
    name = next((name for name, part in parts.items() if part.variant == variant), "")
    return resolution.resolve(choices, materials, stored.match({name: choices}, found)[name])


def tasks(runs: Sequence[Run], is_tuned: bool) -> list[list[Run]]:
    """What each job of an array does: a run, or all those that wait for one choice of values."""
    if not is_tuned:
        return [[run] for run in runs]
    groups = itertools.groupby(runs, lambda run: run.part and run.part.contest)
    return [list(group) for _, group in groups]


def folder_name(changes: Changes) -> str:
    """The name is the same whatever order the fields were given in."""
    pairs = sorted(changes.items(), key=lambda pair: (pair[0] != "variant", pair[0]))
    name = ",".join(f"{field}={urllib.parse.quote(str(v), safe='')}" for field, v in pairs)
    if len(name) > _LONGEST_NAME:
        name = f"{name[:_LONGEST_NAME]}-{hashlib.sha256(name.encode()).hexdigest()[:12]}"
    return name


def _stored_runs(
    root: epath.Path, is_single: bool
) -> tuple[dict[str, Settings], dict[str, comparison.Part]]:
    """Those of a sweep below `root`, or the single run in it under the empty name."""

    def read() -> dict[str, Any]:
        inside = root.iterdir() if root.is_dir() and not is_single else ()
        names = (
            [""] if is_single else sorted(p.name for p in inside if "=" in p.name and p.is_dir())
        )
        contents = {}
        for name in names:
            if found := record.read_record(root / name):
                part, encoding = comparison.read(root / name), record.read_encoding(root / name)
                beside = {"part": part and comparison.as_json(part), "encoding": encoding}
                contents[name] = found | beside
        return contents

    contents = processes.from_leader(read)
    settings = {
        name: dataclasses.replace(record.settings_of(each), encoding=each["encoding"])
        for name, each in contents.items()
    }
    parts = {n: comparison.from_json(c["part"]) for n, c in contents.items() if c["part"]}
    return settings, parts


def _grid(values: Grid) -> list[dict[str, Value]]:
    return [dict(zip(values, each, strict=True)) for each in itertools.product(*values.values())]


def _with_tuning_seed(
    seeds: list[dict[str, Value]], parts: Mapping[str, comparison.Part], group: str, tuned: Grid
) -> list[dict[str, Value]]:
    """Puts first the seed that these fields were tuned on before, so that none is tuned again."""
    for name, part in parts.items() if tuned and seeds[0] else ():
        if part.contest == group and part.values.keys() == tuned.keys() and "seed=" in name:
            first: dict[str, Value] = {"seed": part.tuning_seed}
            return [first, *(seed for seed in seeds if seed != first)]
    return seeds


def _checked(design: Design) -> Design:
    """The design with each value once and in its field's type, and with a baseline if it can be."""
    variants = {name: by_dotted_name(fields) for name, fields in design.variants.items()}
    tune, sweep = _distinct(design.tune), _distinct(design.sweep)
    if max(len(variants), 1) * math.prod(map(len, [*tune.values(), *sweep.values()])) > _MOST_RUNS:
        names = ", ".join([*tune, *sweep])
        raise InputError(f"The values of {names} make more than {_MOST_RUNS:,} runs.")
    for field in tune:
        if field in _NOT_TUNABLE:
            raise InputError(f"{field} is no setting of a method, and cannot be tuned. Sweep it.")
        if field in sweep:
            raise InputError(f"{field} is both tuned and swept. Choose one of the two.")
    for name, fields in variants.items():
        if not isinstance(name, str) or not name.strip():
            raise InputError(f"{name!r} cannot name a variant. Give each one a name, as text.")
        for field in fields.keys() & sweep.keys():
            raise InputError(f"{field} is swept, so the variant {name} cannot set it.")
        if "seed" in fields:
            raise InputError(f"The variant {name} sets the seed, which all must share. Sweep it.")
    # Some file systems take two such names for one folder.
    if len({name.casefold() for name in variants}) < len(variants):
        raise InputError("The names of two variants differ only in letter case. Rename one.")
    if design.baseline is not None:
        if not variants:
            raise InputError("A baseline names a variant, and there is none. Give it to --report.")
        look_up("baseline", design.baseline, variants)
    return Design(variants, tune, sweep, design.baseline or next(iter(variants), None))


def _distinct(grid: Grid) -> dict[str, list[Value]]:
    distinct = {}
    for field, values in grid.items():
        if isinstance(values, str) or not isinstance(values, Collection) or not len(values):
            raise InputError(f"{field} needs a list of at least one value, not {values!r}.")
        if len(values) > _MOST_RUNS:
            raise InputError(f"The values of {field} make more than {_MOST_RUNS:,} runs.")
        fields = all_fields()
        distinct[field] = list(dict.fromkeys(checked(fields, field, value) for value in values))
    return distinct


def _check_variants_are_kept(
    planned: Mapping[str, Choices],
    found: Mapping[str, Settings],
    parts: Mapping[str, comparison.Part],
) -> None:
    """A field that is taken out of a variant would otherwise keep its stored value."""
    by_stem = {stored.without_seed(name): chosen for name, chosen in planned.items()}
    for name, part in parts.items():
        chosen = by_stem.get(stored.without_seed(name))
        for field in sorted(set(part.fields) - chosen.keys()) if chosen is not None else ():
            if field in FIELDS and found[name][field] == FIELDS[field].default:
                continue
            raise InputError(
                f"The stored variant {part.variant} sets {field}={found[name].get(field)}. Set "
                "that again, or give the new variant another name."
            )


def _check_comparison(runs: Sequence[Run], design: Design) -> None:
    tuned = {field for run in runs if run.part for field in run.part.candidates}
    for field in design.tune.keys() - tuned:
        raise InputError(f"Tuning {field} has no effect: each variant sets it or does not use it.")
    seen: dict[str, str] = {}
    for group in tasks(runs, is_tuned=True):
        if not (part := group[0].part):
            return
        if part.candidates and not group[0].settings.data.validation_fraction:
            raise InputError(
                "Tuning chooses on a validation split, and never on the test set. Hold one out of "
                "the training data with --config.data.validation_fraction=0.1."
            )
        if part.candidates and not all(run.settings.rounds for run in group):
            raise InputError("Tuning needs a validation score, and rounds=0 gives none.")
        other = seen.setdefault(repr([dict(run.settings) for run in group]), part.contest)
        if other != part.contest:
            raise InputError(f"{other} and {part.contest} have the same config. Remove one.")
