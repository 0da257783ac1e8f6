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
_DISTANCES = {
    "faulty/upload_distance": "updates",
    "faulty/upload_mean_distance": "running means",
    "faulty/upload_var_distance": "running variances",
}


def find(table: Table, means: Mapping[Run, CohortMeans]) -> Iterator[Finding]:
    """One finding for each kind of attack, from the first run that has it."""
    attacks: dict[tuple, SeedGroup] = {}
    for group in table.groups:
        if partition.faulty_clients((run := group.runs[0]).partition()):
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
        by_round = means[run].by_round
        distances = pd.Series(
            {what: by_round[c].median() for c, what in _DISTANCES.items() if c in by_round}
        )
        if distances.notna().any():
            text += (
                f" For {group.label}, their {distances.idxmax()} stand out most, at "
                f"{distances.max():.3g} times an honest client's distance from the honest mean."
            )
        yield Finding(text, "faults")


def named(run: Run) -> str:
    """The run's faulty clients by the ids that the user knows, or nothing if there are none."""
    ids = list(map(printable, partition.faulty_clients(run.partition())))
    if len(ids) > _MOST_NAMED:
        ids[_MOST_NAMED:] = [f"{len(ids) - _MOST_NAMED} more, which partition.json lists"]
    return listed(ids) if ids else ""
