"""Writes the command for a comparison that follows on from a run."""

import shlex
from collections.abc import Mapping, Sequence
from typing import Any

from normfed.config.fields import FIELDS
from normfed.report import names
from normfed.report.grouping import SeedGroup
from normfed.workdir.runs import Run

_LEAST_SEEDS = 3
# A new variant that sets a field with one of these prefixes inherits no other such field.
_REPLACED = "statistics.", "model.norm", "model.replace_norms", "privacy.statistics_share"


def compare(
    groups: Sequence[SeedGroup],
    new: Mapping[str, Mapping[str, Any]] | None = None,
    more_seeds: bool = False,
) -> str:
    """Compares the groups' methods, and `new` variants of the first one, each with these fields.

    A run whose model or data was passed in Python gets a call, as no flags can repeat it.
    """
    run, new = groups[0].runs[0], new or {}
    launch, tune = run.record["launch"], run.part.candidates if run.part else {}
    first, *others = changes = [_changes(group.runs[0], tune) for group in groups]
    replaced = tuple(
        prefix
        for prefix in _REPLACED
        if any(f.startswith(prefix) for fields in new.values() for f in fields)
    )
    changed = {
        field: value
        for field, value in first.items()
        if all(other.get(field) == value for other in others) and not field.startswith(replaced)
    }
    variants = {
        group.method.replace(":", " "): {f: v for f, v in own.items() if f not in changed}
        for group, own in zip(groups, changes, strict=True)
    }
    kept = {f: v for f, v in first.items() if f not in changed and not f.startswith(replaced)}
    variants |= {
        f"new {n}" if n in variants else n: kept | dict(fields) for n, fields in new.items()
    }
    seeds = {each.config["seed"] for each in groups[0].runs}
    count = max(len(seeds) * (2 if more_seeds else 1), _LEAST_SEEDS)
    all_seeds = sorted([*seeds, *(s for s in range(2 * count) if s not in seeds)][:count])
    workdir = f"runs/try-{'-'.join(new) or 'more-seeds'}"

    if launch["given"]:
        passed = "".join(f", {argument}={argument}" for argument in launch["given"])
        tuned = f", tune={tune!r}" if tune else ""
        return names.printable(
            f"experiment.compare(config, {workdir!r}, {variants!r}{tuned}, "
            f"sweep={ {'seed': all_seeds}!r}{passed})"
        )
    plugins = {path for group in groups for path in group.runs[0].record["launch"]["plugins"]}
    words = [f"--plugin={path}" for path in sorted(plugins)]
    words += [f"--config.{field}={value}" for field, value in sorted(changed.items())]
    for variant, own in variants.items():
        assignments = ",".join(f"{field}={value}" for field, value in own.items())
        words.append(f"--variant={variant}:{assignments}".removesuffix(":"))
    words += [f"--tune={field}={_items(values)}" for field, values in tune.items()]
    words += [f"--sweep=seed={_items(all_seeds)}", f"--workdir={workdir}"]
    return names.printable(shlex.join(["python", "launch.py", *words]))


def _changes(run: Run, tuned: Mapping[str, Any]) -> dict[str, Any]:
    """The fields that the run sets, but for the seed and those that are tuned or unused."""
    defaults, origins = names.defaults(run), run.record["origins"]
    # Left out, a value that equals the general default could be derived as another.
    explicit = [name for name in origins["chosen"] if name in FIELDS and FIELDS[name].follows]
    own = {
        field: value
        for field, value in run.config.items()
        if value != defaults.get(field, value) or field in explicit
    }
    left_out = "seed", *tuned, *origins["derived"], *run.record["launch"]["unused"]
    return {field: value for field, value in own.items() if field not in left_out}


def _items(values: list[Any]) -> str:
    return ",".join(f'"{value}"' if "," in str(value) else str(value) for value in values)
