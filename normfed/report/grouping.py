"""Decides which runs are seeds of one experiment, and names its section, method and setting."""

import collections
import json
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import PurePath

import pandas as pd

from normfed.config.fields import Value
from normfed.plotting import colours
from normfed.report.words import describe, joined, printable
from normfed.workdir.fingerprints import describes, same_code
from normfed.workdir.runs import Run

Fields = dict[str, Value]

OWN_MODEL = "own model"  # stands in for the norm of a model that normfed did not build
# The value of each of these is the name of a method, and follows the norm's in a label.
_CHOICES = "statistics.policy", "client.correction", "server.aggregator", "compression.kind"
_OF_METHODS = (
    *_CHOICES,
    *("model.num_groups", "model.norm_momentum", "model.norm_epsilon"),
    *("model.norm_overrides", "model.keep_statistics", "model.trainable", "model.private"),
)
_LONGEST_NAME, _MOST_NAMED = 40, 3


def sections(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """The runs of each data set and model, by a short title. A lone section has no title."""
    # Where the variants differ in their models, those are what the user compares.
    compared = {
        run.folder.parent
        for run in runs
        if run.part and "model.name" in [*run.part.fields, *run.part.values]
    }

    def subject(run: Run) -> tuple[str, ...]:
        model = "" if run.folder.parent in compared else effective_fields(run)["model.name"]
        return data_name(run), str(model), run.config["data.target"], run.headline.name

    def source(run: Run) -> str:
        of_data = "data.", "privacy.public_data", "partition.unseen"
        return repr({name: value for name, value in run.config.items() if name.startswith(of_data)})

    found: dict[tuple[str, ...], list[Run]] = {}
    for alike in _grouped(runs, subject):
        # A fingerprint also changes with a swept field such as `data.resize`, which is a setting.
        differ = any(len({r.fingerprint("data") for r in s}) > 1 for s in _grouped(alike, source))
        for run in alike:
            fingerprint = f"fingerprint {run.fingerprint('data')[:8]}" * differ
            found.setdefault((*subject(run), fingerprint), []).append(run)
    if len(found) == 1:
        return {"": list(runs)}

    def title(key: tuple[str, ...]) -> str:
        data, model, *rest = key
        namesakes = [other for other in found if other[:2] == key[:2]]
        telling = [part for i, part in enumerate(rest, 2) if len({o[i] for o in namesakes}) > 1]
        short = PurePath(data).name
        is_clear = len({other[0] for other in found if PurePath(other[0]).name == short}) == 1
        return printable(joined(short if is_clear else data, model.rpartition("/")[2], *telling))

    return dict(zip(_numbered(map(title, found)), found.values(), strict=True))


def name_runs(runs: Sequence[Run]) -> pd.DataFrame:
    """A row for each of a section's runs, but for the values that lost in tuning.

    Runs that differ only in their seed have the same `label`, which is their `method` and their
    `setting`. The rows are in the order of the settings, the methods and the seeds.
    """
    fields = _without_lost_trials(_identifying_fields(runs))
    tuned = {name for run in fields for name in run.tuned}
    shown = sorted({*_varying(fields.values()), *tuned} - {"model.norm", "variant", "tuned"})
    shown = _without_consequences(shown, fields)
    seeds = [sorted(each, key=lambda run: run.config["seed"]) for each in _with_equal(fields)]
    # From here on, an experiment's first run stands for all its seeds.
    own = {run: {n: fields[run][n] for n in shown if n in fields[run]} for run, *_ in seeds}
    of_setting = [name for name in shown if _is_setting(name, own)]
    own = _sorted(own, [name for name in shown if name not in of_setting])

    details = {run: _details(run, own, of_setting) for run in own}
    places = {run: {n: values[n] for n in of_setting if n in values} for run, values in own.items()}
    methods = {run: joined(_stem(run), describe(details[run])) for run in own}
    settings = {run: _setting_text(run, places[run]) for run in own}
    # If no two methods meet in any setting, then the settings are what is being compared.
    if len(set(settings.values())) == len(own):
        methods = {run: joined(methods[run], settings[run]) for run in own}
        settings = dict.fromkeys(own, "")
    for alike in _grouped(own, settings.__getitem__):
        methods |= zip(alike, _numbered(methods[run] for run in alike), strict=True)
    # The first method with each norm gets the colour that this norm has in every report.
    palette = colours.assign({methods[run]: colours.NORM_COLOURS.get(_norm(run)) for run in own})

    all_seeds = {each[0]: each for each in seeds}
    order = sorted(own, key=lambda r: [_order(own[r].get(n)) for n in of_setting if settings[r]])
    return pd.DataFrame(
        {
            "run": run,
            "label": joined(methods[first], settings[first]),
            "method": methods[first],
            "setting": settings[first],
            "colour": palette[methods[first]],
            "norm": _norm(first),
            "variant": first.variant,
            "stem": _stem(first),
            "fields": own[first],
            "method_fields": details[first],
            "setting_fields": places[first],
        }
        for first in order
        for run in all_seeds[first]
    )


def effective_fields(run: Run) -> Fields:
    """Returns the config without the seed. Most of `model.*` has no effect on an own model."""
    fields = {name: value for name, value in run.config.items() if name != "seed"}
    if own := run.fingerprint("model"):
        fields = {name: value for name, value in fields.items() if not describes(name, run.config)}
        fields["model.name"] = own.partition("(")[0]
    return fields


def other_differences(run: Run, other: Run) -> list[str]:
    """The fields in which two methods differ, besides their norms and what each was tuned in."""
    ours, theirs = effective_fields(run), effective_fields(other)
    of_swaps = "model.replace_norms", "model.keep_statistics"
    of_norms = "model.norm", "model.num_groups", *of_swaps, "statistics."
    return [
        name
        for name in ours
        if ours[name] != theirs.get(name, ours[name])
        and not name.startswith((*of_norms, "server.average_decay", "privacy.statistics_"))
        and not (name in run.tuned and name in other.tuned)
    ]


def data_name(run: Run) -> str:
    """`data.name` says nothing about a data set that was passed in Python."""
    return "own data" if "dataset" in run.record["launch"]["given"] else run.config["data.name"]


def rivals(run: Run, runs: Iterable[Run]) -> list[Run]:
    """The runs in which values were tried for this run's variant and setting, by those values."""
    ours = _tuning(run)
    tried = [other for other in runs if other.tuned and _tuning(other) == ours]
    return sorted(tried, key=lambda other: [_order(other.config.get(name)) for name in run.tuned])


def _tuning(run: Run) -> tuple[str, str] | None:
    """It is equal for the runs among which one choice is made."""
    return (run.name.rpartition("/")[0], run.part.contest) if run.part else None


def _without_lost_trials(fields: Mapping[Run, Fields]) -> dict[Run, Fields]:
    """Leaves out values that lost to others among these runs, unless more seeds have finished."""
    decided = {_tuning(run) for run in fields if run.tuned and run.chosen}

    def has_lost(run: Run) -> bool:
        if not run.part or run.part.chosen is not False or not run.tuned:
            return False
        is_trial = run.config["seed"] == run.part.tuning_seed
        return _tuning(run) in decided and (is_trial or run.state != "finished")

    kept = (seeds for seeds in _with_equal(fields) if not all(map(has_lost, seeds)))
    return {run: fields[run] for seeds in kept for run in seeds}


def _without_consequences(shown: list[str], fields: dict[Run, Fields]) -> list[str]:
    """Leaves out the fields that only follow from others, such as each optimizer's own rate."""
    origins = [run.record["origins"] for run in fields]
    derived = {name for each in origins for name in each["derived"]}
    derived -= {name for each in origins for name in each["chosen"]} | {"model.norm"}
    count = len(_with_equal(fields))
    for name in sorted(derived.intersection(shown)):
        rest = {run: {k: v for k, v in own.items() if k != name} for run, own in fields.items()}
        if len(_with_equal(rest)) == count:
            fields, shown = rest, [other for other in shown if other != name]
    return shown


def _is_setting(name: str, own: Mapping[Run, Fields]) -> bool:
    """Whether the field says where methods are compared. The others say what the methods are."""
    is_brought = any(name in run.record["defaults"] for run in own)
    if name in _OF_METHODS or (is_brought and not name.startswith(("task.", "attack."))):
        return False
    if not any(run.part and name in [*run.part.fields, *run.tuned] for run in own):
        return True
    # Two launches may have given one variant different values.
    fixed = [run for run in own if name in own[run] and name not in run.tuned]
    by_variant = _grouped(fixed, lambda run: run.variant)
    return any(len({repr(own[run][name]) for run in alike}) > 1 for alike in by_variant)


def _sorted(own: Mapping[Run, Fields], of_method: Sequence[str]) -> dict[Run, Fields]:
    """Variants keep the user's order. Other methods go by their norm, with the defaults first."""
    norms = colours.in_order(map(_norm, own))

    def key(run: Run) -> tuple[object, ...]:
        values = own[run]
        changed = [values[name] != run.defaults[name] for name in _CHOICES if name in values]
        position = run.part.position if run.part and run.variant else len(own)
        rest = [_order(values.get(name)) for name in [*_CHOICES, *of_method, *values]]
        return position, run.variant, norms.index(_norm(run)), changed, rest

    return {run: own[run] for run in sorted(own, key=key)}


def _norm(run: Run) -> str:
    is_own = run.fingerprint("model") and describes("model.norm", run.config)
    return OWN_MODEL if is_own else printable(run.config["model.norm"])


def _stem(run: Run) -> str:
    """The variant's name, or one such as `batch + freeze` or `batch with dense:layer`."""
    chosen = [run.config[name] for name in _CHOICES if run.config[name] != run.defaults[name]]
    norms = " with ".join(filter(None, [_norm(run), run.config.get("model.norm_overrides")]))
    return printable(run.variant or " + ".join([norms, *chosen]))


def _setting_text(run: Run, values: Fields) -> str:
    """Where many fields differ, as between unrelated launches, defaults go without saying."""
    if len(values) <= _MOST_NAMED:
        return describe(values)
    defaults: Fields = {"repeat": 1, "without_rules": "", **run.defaults}
    return describe({n: v for n, v in values.items() if v != defaults.get(n)}) or "defaults"


def _details(run: Run, own: Mapping[Run, Fields], of_setting: Sequence[str]) -> Fields:
    """The values that a method's name needs besides its stem."""
    stem = _stem(run)
    alike = {
        other: {"model.norm": _norm(other)} | own[other] for other in own if _stem(other) == stem
    }
    varying = _varying(alike.values())
    winners = [other for other in rivals(run, alike) if other.chosen]

    def is_needed(name: str, value: Value) -> bool:
        if name in run.tuned:
            return winners != [run]
        if name in of_setting:
            return False
        if any(name in other.tuned for other in alike):
            return True
        if run.variant:
            return name in varying
        differs = name in varying or value != run.defaults.get(name, value)
        return differs and name not in ("model.norm", "model.norm_overrides", *_CHOICES)

    return {name: value for name, value in alike[run].items() if is_needed(name, value)}


def _identifying_fields(runs: Sequence[Run]) -> dict[Run, Fields]:
    """Returns fields that are equal for two runs only if they are two seeds of one experiment.

    These are the config's fields. More are added only where the config fails to tell runs apart,
    so that the usual labels stay short.
    """
    fields = {
        run: effective_fields(run) | {"variant": run.variant, "tuned": " ".join(run.tuned)}
        for run in runs
    }
    models = list(dict.fromkeys(run.fingerprint("model") for run in runs))
    for alike in _with_equal(fields):
        others = {run: _outside_the_config(run, models) for run in alike}
        for name in _varying(others.values()):
            for run in alike:
                fields[run][name] = others[run][name]
    for alike in _with_equal(fields):
        versions = _code_versions(alike)
        if max(versions) > 1:
            for run, version in zip(alike, versions, strict=True):
                fields[run]["code"] = version
    # A seed that was run twice is not a second sample, so it must not narrow the deviation.
    for alike in _with_equal(fields):
        for repeats in _grouped(alike, lambda run: run.config["seed"]):
            for number, run in enumerate(repeats, 1):
                fields[run]["repeat"] = number
    return fields


def _outside_the_config(run: Run, models: Sequence[str]) -> Fields:
    """Returns what decides the training but is not a config field, apart from the user's code."""
    model, planned_rounds = run.fingerprint("model"), run.record.get("planned_rounds")
    if len(model) > _LONGEST_NAME:
        model = f"{model.partition('(')[0]} {models.index(model) + 1}"
    return {
        "model": model,
        "initial_variables.fingerprint": run.fingerprint("initial_variables")[:8],
        "partition.fingerprint": run.fingerprint("partition")[:8],
        "without_rules": " ".join(run.record["rules_off"]),
        "planned_rounds": planned_rounds if run.traits.depends_on_planned_rounds else None,
    }


def _code_versions(runs: Sequence[Run]) -> list[int]:
    """Numbers the versions of the user's model and plug-ins among runs of one config, from 1.

    `same_code` is not transitive: a run that recorded no code matches two runs that differ. So two
    runs get the same number only if they match exactly the same runs.
    """
    prints = [run.record["fingerprints"] for run in runs]
    matches = [tuple(same_code(a, b) and same_code(b, a) for b in prints) for a in prints]
    distinct = list(dict.fromkeys(matches))
    return [distinct.index(each) + 1 for each in matches]


def _grouped(runs: Iterable[Run], key: Callable[[Run], Hashable]) -> list[list[Run]]:
    groups = collections.defaultdict(list)
    for run in runs:
        groups[key(run)].append(run)
    return list(groups.values())


def _with_equal(fields: Mapping[Run, Fields]) -> list[list[Run]]:
    return _grouped(fields, lambda run: json.dumps(fields[run], sort_keys=True))


def _varying(rows: Iterable[Fields]) -> list[str]:
    """Returns the names whose values differ between the rows.

    A missing value counts as a different one, except under `model.`. Runs of the user's own model
    lack those fields, and `model.name` already tells them from the others.
    """
    rows = list(rows)

    def values(name: str) -> set[str]:
        return {repr(row.get(name)) for row in rows if name in row or not name.startswith("model.")}

    return [name for name in sorted(set().union(*rows)) if len(values(name)) > 1]


def _numbered(names: Iterable[str]) -> list[str]:
    """Tells equal names apart, as `a`, `a (2)` and so on."""
    seen, result = collections.Counter[str](), []
    for name in names:
        seen[name] += 1
        result.append(name if seen[name] == 1 else f"{name} ({seen[name]})")
    return result


def _order(value: Value) -> tuple[int, float, str]:
    """Puts None first, then numbers by their size, then all other values by their text."""
    if isinstance(value, int | float):
        return 1, value, ""
    return (0, 0, "") if value is None else (2, 0, value)
