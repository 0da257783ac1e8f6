"""Groups runs that differ only in their seed into cells, and names what tells the cells apart."""

import collections
import dataclasses
import json
from collections.abc import Sequence
from typing import Any

from normfed.report._colours import COLOURS, OWN_MODEL
from normfed.report._runs import Run


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """One entry of the table.

    Attributes:
      norm: `model.norm`, or `OWN_MODEL`.
      fields: its values of the other fields that differ between cells.
      runs: one a seed.
    """

    norm: str
    fields: dict[str, Any]
    runs: list[Run]

    @property
    def setting(self) -> str:
        """What it shares with the cells in its row of the table; empty if there is one row."""
        return ", ".join(f"{name}={printable(value)}" for name, value in self.fields.items())

    @property
    def label(self) -> str:
        return ", ".join(filter(None, [self.norm, self.setting]))

    @property
    def has_global_model(self) -> bool:
        return self.runs[0].config.get("statistics.policy") not in ("local", "fedbn")

    def runs_that_are(self, state: str) -> list[Run]:
        return [run for run in self.runs if run.state == state]


def group(runs: Sequence[Run]) -> list[Cell]:
    """The cells, by setting and then by norm."""
    fields = {run: effective_fields(run) for run in runs}
    hidden = {run: _hidden_fields(run) for run in runs}
    # What the config does not show is named only where the config fails to tell runs apart.
    for alike in _equal(fields):
        for name in _varying([hidden[run] for run in alike]):
            for run in alike:
                fields[run][name] = hidden[run][name]
    # A seed that was run twice is no second sample.
    for alike in _equal(fields):
        seen: collections.Counter = collections.Counter()
        for run in alike:
            seen[run.config["seed"]] += 1
            fields[run]["repeat"] = seen[run.config["seed"]]

    names = [name for name in _varying(list(fields.values())) if name != "model.norm"]
    cells = [
        Cell(
            printable(fields[seeds[0]].get("model.norm", OWN_MODEL)),
            {name: fields[seeds[0]][name] for name in names if name in fields[seeds[0]]},
            sorted(seeds, key=lambda run: run.config["seed"]),
        )
        for seeds in _equal(fields)
    ]
    return sorted(
        cells, key=lambda cell: ([_order(cell.fields.get(n)) for n in names], rank(cell.norm))
    )


def effective_fields(run: Run) -> dict[str, Any]:
    """The config without the seed, and without `model.*` where the user brought a model."""
    fields = {name: value for name, value in run.config.items() if name != "seed"}
    if own := fingerprint(run, "model"):
        fields = {name: value for name, value in fields.items() if not name.startswith("model.")}
        fields["model.name"] = own.partition("(")[0]
    return fields


def fingerprint(run: Run, part: str) -> str:
    return run.record.get("fingerprints", {}).get(part) or ""


def rank(norm: str) -> tuple[int, str]:
    """Sorts norms into the order of `COLOURS`."""
    return [*COLOURS, norm].index(norm), norm


def printable(value: Any) -> str:
    """One line of text, without control characters."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def _hidden_fields(run: Run) -> dict[str, Any]:
    """What decides the training but is not in the config."""
    get = run.config.get
    decays = get("client.schedule", "constant") != "constant" and not get("client.decay_rounds")
    freezes = get("statistics.policy") == "freeze" and not get("statistics.freeze_round")
    return {
        "model": fingerprint(run, "model"),
        "data.fingerprint": fingerprint(run, "data")[:8],
        "initial_variables.fingerprint": fingerprint(run, "initial_variables")[:8],
        "planned_rounds": run.record.get("planned_rounds") if decays or freezes else None,
    }


def _equal(fields: dict[Run, dict[str, Any]]) -> list[list[Run]]:
    groups = collections.defaultdict(list)
    for run, values in fields.items():
        groups[json.dumps(values, sort_keys=True)].append(run)
    return list(groups.values())


def _varying(rows: list[dict[str, Any]]) -> list[str]:
    """The names with several values. A field that only some runs have counts as one too, unless
    it is of a built-in model: `model.name` tells those from the user's own."""
    names = sorted({name for row in rows for name in row})
    return [
        name
        for name in names
        if len({repr(row.get(name)) for row in rows if name in row or name[:6] != "model."}) > 1
    ]


def _order(value: Any) -> tuple[int, float, str]:
    """Numbers sort by size, also beside None and text."""
    if isinstance(value, int | float):
        return 1, value, ""
    return (0, 0, "") if value is None else (2, 0, str(value))
