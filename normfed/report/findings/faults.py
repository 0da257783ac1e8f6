"""Who was faulty, and how their uploads stand out."""

from collections.abc import Iterator, Mapping

import pandas as pd

from normfed.report.diagnostics import CohortMeans
from normfed.report.findings.finding import Finding
from normfed.report.grouping import SeedGroup
from normfed.report.names import listed, printable
from normfed.report.scores import Table
from normfed.workdir import partition
from normfed.workdir.runs import Run

_MOST_NAMED, _MOST_ATTACKS = 10, 4
_FAR = 2  # An upload stands out from this many times an honest one's distance.
_DISTANCES = {
    "faulty/upload_distance": "updates",
    "faulty/upload_mean_distance": "running means",
    "faulty/upload_var_distance": "running variances",
}


def find(table: Table, means: Mapping[Run, CohortMeans]) -> Iterator[Finding]:
    """One finding for each kind of attack, from the first run that has it."""
    attacks: dict[tuple, SeedGroup] = {}
    for group in table.groups:
        if named(run := group.runs[0]):
            fields = tuple(
                value for name, value in run.config.items() if name.startswith("attack.")
            )
            attacks.setdefault(fields, group)
    for group in list(attacks.values())[:_MOST_ATTACKS]:
        run = group.runs[0]
        text = (
            f"Under the attack {printable(run.config['attack.kind'])}, the faulty clients of seed "
            f"{run.config['seed']} are: {named(run)}."
        )
        medians = means[run].by_round.filter(like="faulty/").median().dropna()
        yield Finding(text + _how_they_differ(group, medians), "faults")


def _how_they_differ(group: SeedGroup, medians: pd.Series) -> str:
    distances = medians.filter(list(_DISTANCES))
    if distances.empty:
        return ""
    how_far = f"{distances.max():.3g} times an honest client's distance from the honest mean"
    if distances.max() >= _FAR:
        part = _DISTANCES[distances.idxmax()]
        text = f" For {group.method}, their {part} stand out most, at {how_far}."
    else:
        text = f" For {group.method}, their uploads lie among the honest ones, within {how_far}."
    if (cosine := medians.get("faulty/upload_cosine", 1)) < 0:
        text += f" Their updates point against that mean, with a cosine of {cosine:.2f}."
    return text


def named(run: Run) -> str:
    """The run's faulty clients by the ids that the user knows, or nothing if there are none."""
    ids = list(map(printable, partition.faulty_clients(run.partition())))
    if len(ids) > _MOST_NAMED:
        ids[_MOST_NAMED:] = [f"{len(ids) - _MOST_NAMED} more, which partition.json lists"]
    return listed(ids) if ids else ""
