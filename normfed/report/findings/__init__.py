"""The sentences that open a report. Each says what was measured, and where to see it."""

from collections.abc import Mapping

from normfed.report.diagnostics import CohortMeans
from normfed.report.findings import averaging, batch_norm, faults, layers
from normfed.report.findings.finding import Finding
from normfed.report.scores import Table
from normfed.workdir.runs import Run


def find(table: Table, means: Mapping[Run, CohortMeans]) -> list[Finding]:
    return [
        *faults.find(table, means),
        *batch_norm.find(table),
        *averaging.find(table),
        *layers.drift(table, means),
        *layers.growth(table, means),
    ]
