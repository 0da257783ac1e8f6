"""What the server's moving average is worth."""

from collections.abc import Iterator

from normfed.report import leads
from normfed.report.findings.finding import Finding
from normfed.report.scores import Table


def find(table: Table) -> Iterator[Finding]:
    gains = {group: leads.paired(group, group, "_averaged") for group in table.groups}
    measured = sorted((g for g in gains if gains[g].seeds), key=lambda g: gains[g].mean)
    if measured:
        ends = dict.fromkeys([measured[0], measured[-1]])
        parts = [f"{gains[g].as_change(table.headline)} for {g.label}" for g in ends]
        rest = " The other methods lie between." if measured[2:] else ""
        text = f"Against the last global model, its moving average {', and '.join(parts)}.{rest}"
        yield Finding(text, "scores")
