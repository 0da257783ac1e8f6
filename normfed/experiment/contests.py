"""Lays out the runs of a comparison, and refuses one that would not be fair or have no effect."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

from normfed.errors import InputError, look_up
from normfed.experiment.config import Choices, Source, all_fields, as_choices, checked
from normfed.experiment.data import SOURCE_FIELDS
from normfed.experiment.series import Planned, Series, check_count, combinations, folder_name
from normfed.fields import by_dotted_name
from normfed.workdir.comparison import Part

Variants = Mapping[str, Mapping[str, Any]]
Values = Mapping[str, Sequence[Any]]

# These change the problem or how it is scored, so the best value would only be the easiest.
_NOT_TUNABLE = {
    *("seed", "task.kind", "data.validation_fraction", "eval_every", *SOURCE_FIELDS),
    *("privacy.epsilon", "privacy.noise_multiplier", "privacy.delta"),
    *("attack.kind", "attack.fraction", "attack.target"),
}


class Contest(NamedTuple):
    """One variant in one setting of the swept fields, for which the tuned values are chosen once.

    Attributes:
      name: what the names of its runs have in common.
      candidates: for each tuned field that matters to this variant, its values.
      runs: for each combination of those values, a run for each seed.
    """

    name: str
    candidates: dict[str, list[Any]]
    runs: list[list[Planned]]


def lay_out(
    series: Series,
    chosen: Choices,
    variants: Variants,
    tune: Values,
    sweep: Values,
    baseline: str | None,
) -> list[Contest]:
    """Returns the contests in the order of the variants."""
    variants = {name: by_dotted_name(fields) for name, fields in variants.items()}
    tune, sweep = _distinct(tune), _distinct(sweep)
    _check_fields(variants, tune, sweep)
    check_count({**({"the variants": variants} if variants else {}), **tune, **sweep})
    if baseline is not None:
        if not variants:
            raise InputError("A baseline names a variant, and there is none. Give it to --report.")
        look_up("baseline", baseline, variants)
    baseline = baseline or next(iter(variants), "")
    seeds = [{"seed": seed} for seed in sweep.pop("seed")] if "seed" in sweep else [{}]

    def with_fields(changes: Mapping[str, Any]) -> Choices:
        return chosen | as_choices(changes, Source.VARIED)

    def unused(changes: Mapping[str, Any]) -> dict[str, str]:
        return series.unused_fields(with_fields(changes))

    def matters(field: str, fixed: Mapping[str, Any], open_fields: Values) -> bool:
        return any(field not in unused({**fixed, **each}) for each in combinations(open_fields))

    planned: dict[str, Choices] = {}
    laid_out: list[tuple[Part, list[list[str]]]] = []
    for position, (variant, fields) in enumerate((variants or {"": {}}).items()):
        free = {field: values for field, values in tune.items() if field not in fields}
        for field in fields:
            if not matters(field, fields, sweep | free):
                reason = unused({**fields, **combinations(sweep | free)[0]})[field]
                raise InputError(f"The variant {variant} sets {field} to no effect: {reason}.")
        for setting in combinations(sweep):
            fixed, named = (
                {**fields, **setting},
                setting | ({"variant": variant} if variant else {}),
            )
            candidates = {f: values for f, values in free.items() if matters(f, fixed, free)}
            names: list[list[str]] = []
            for values in combinations(candidates):
                names.append([folder_name(named | values | seed) for seed in seeds])
                for name, seed in zip(names[-1], seeds, strict=True):
                    planned[name] = with_fields(fixed | values | seed)
            contest = folder_name(named)
            part = Part(variant, position, list(fields), baseline, contest, candidates, {}, 0, None)
            laid_out.append((part, names))

    settings, contests = series.resolve(planned), []
    for part, names in laid_out:
        part = part._replace(tuning_seed=settings[names[0][0]].seed)
        runs = [
            [Planned(name, settings[name], part._replace(values=values)) for name in by_seed]
            for values, by_seed in zip(combinations(part.candidates), names, strict=True)
        ]
        contests.append(Contest(part.contest, part.candidates, runs))
    _check_contests(contests, tune)
    return contests


def _distinct(values: Values) -> dict[str, list[Any]]:
    for field, each in values.items():
        if isinstance(each, str) or not isinstance(each, Collection) or not len(each):
            raise InputError(f"{field} needs a list of at least one value, not {each!r}.")
    fields = all_fields()
    return {f: list(dict.fromkeys(checked(fields, f, v) for v in values[f])) for f in values}


def _check_fields(variants: Variants, tune: Values, sweep: Values) -> None:
    if not variants and not tune:
        raise InputError("A comparison needs variants, or fields to tune.")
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


def _check_contests(contests: Sequence[Contest], tune: Values) -> None:
    for field in tune.keys() - {field for contest in contests for field in contest.candidates}:
        raise InputError(f"Tuning {field} has no effect: each variant sets it or does not use it.")
    seen: dict[str, str] = {}
    for contest in contests:
        configs = [runs[0].settings for runs in contest.runs]
        if contest.candidates and not configs[0].data.validation_fraction:
            raise InputError(
                "Tuning chooses on a validation split, and never on the test set. Hold one out of "
                "the training data with --config.data.validation_fraction=0.1."
            )
        if contest.candidates and not all(config.rounds for config in configs):
            raise InputError("Tuning needs a validation score, and rounds=0 gives none.")
        other = seen.setdefault(repr([dict(config) for config in configs]), contest.name)
        if other != contest.name:
            raise InputError(f"{other} and {contest.name} have the same config. Remove one.")
