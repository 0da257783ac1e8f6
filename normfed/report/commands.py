"""Writes the command for a comparison that follows on from a run."""

import shlex
from collections.abc import Mapping
from typing import Any

from normfed.report import names
from normfed.report.grouping import SeedGroup

_LEAST_SEEDS = 3


def compare_with(
    group: SeedGroup, name: str, fields: Mapping[str, Any], more_seeds: bool = False
) -> str:
    """Compares the group's method with a variant of it, which sets these fields.

    A run whose model or data was passed in Python gets a call, as no flags can repeat it.
    """
    run = group.runs[0]
    defaults, launch = names.defaults(run), run.record["launch"]
    tune = run.part.candidates if run.part else {}
    changed = {k: v for k, v in run.config.items() if v != defaults.get(k, v) and k != "seed"}
    changed = {k: v for k, v in changed.items() if k not in tune}
    # The settings of one policy or norm have no effect under another.
    of_method = {k: changed.pop(k) for k in list(changed) if k.startswith("statistics.")}
    if "model.norm" in fields:
        of_method |= {k: changed.pop(k) for k in list(changed) if k.startswith("model.norm")}
    variants = {"before": of_method, name: dict(fields)}
    seeds = {each.config["seed"] for each in group.runs}
    count = max(len(seeds) * (2 if more_seeds else 1), _LEAST_SEEDS)
    all_seeds = sorted([*seeds, *(s for s in range(2 * count) if s not in seeds)][:count])
    workdir = f"runs/try-{name}"

    if launch["given"]:
        passed = "".join(f", {argument}={argument}" for argument in launch["given"])
        tuned = f", tune={tune!r}" if tune else ""
        return names.printable(
            f"experiment.compare(config, {workdir!r}, {variants!r}{tuned}, "
            f"sweep={ {'seed': all_seeds}!r}{passed})"
        )
    words = [f"--plugin={path}" for path in launch["plugins"]]
    words += [f"--config.{field}={value}" for field, value in sorted(changed.items())]
    for variant, own in variants.items():
        assignments = ",".join(f"{field}={value}" for field, value in own.items())
        words.append(f"--variant={variant}:{assignments}".removesuffix(":"))
    words += [f"--tune={field}={_items(values)}" for field, values in tune.items()]
    words += [f"--sweep=seed={_items(all_seeds)}", f"--workdir={workdir}"]
    return names.printable(shlex.join(["python", "launch.py", *words]))


def _items(values: list[Any]) -> str:
    return ",".join(f'"{value}"' if "," in str(value) else str(value) for value in values)
