"""Fills in the HTML template."""

import base64
import importlib.resources
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from normfed.report import _wording
from normfed.report._cells import Cell, effective_fields, printable
from normfed.report._colours import colour
from normfed.report._diagnostics import Summary
from normfed.report._figures import Drawing
from normfed.report._runs import Run
from normfed.report._scores import Table, score
from normfed.report._style import Legend

_SUBTITLE = {
    "data.name": "{}",
    "model.name": "{}",
    "partition.kind": "partition {}",
    "statistics.policy": "policy {}",
    "rounds": "{} rounds",
}


class Picture(NamedTuple):
    """What the page needs of a `Drawing`, whose figure can then be freed."""

    title: str
    reading: str
    legend: Legend
    tiles: list[tuple[str, bytes]]


def picture(drawing: Drawing) -> Picture:
    sheet = drawing.sheet
    return Picture(drawing.title, drawing.reading, sheet.legend, list(sheet.tiles()))


def render(
    table: Table,
    summaries: Mapping[Run, Summary],
    pictures: Mapping[str, Picture],
    downloads: Mapping[str, str],
) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        base64=_base64, colour=colour, outline=_outline, printable=printable, state=_wording.state
    )
    source = importlib.resources.files("normfed.report").joinpath("report.html.jinja")
    shared, details = _shared_fields(table.cells), _wording.details(table)
    groups = itertools.groupby(group for group, _ in details.columns)
    return environment.from_string(source.read_text("utf-8")).render(
        subtitle=[form.format(shared[name]) for name, form in _SUBTITLE.items() if name in shared],
        headline=_wording.headline(table),
        overview=_wording.overview(table),
        details=details,
        groups=[(name, len(list(members))) for name, members in groups],
        notes=_wording.notes(table),
        target="" if math.isnan(table.target) else _wording.percent(table.target),
        downloads=downloads,
        pictures=pictures,
        exceptions=_lemma_exceptions(table.cells, summaries),
        scores={run: _score(run) for cell in table.cells for run in cell.runs},
        shared=shared,
    )


def _shared_fields(cells: Sequence[Cell]) -> dict[str, str]:
    first, *others = (effective_fields(cell.runs[0]) for cell in cells)
    return {
        name: printable(value)
        for name, value in sorted(first.items())
        if all(name in other and other[name] == value for other in others)
    }


def _lemma_exceptions(
    cells: Sequence[Cell], summaries: Mapping[Run, Summary]
) -> dict[str, list[str]]:
    """For each statement of where and why the lemma does not apply, the cells that it is about."""
    exceptions: dict[str, list[str]] = {}
    for cell in cells:
        layers = max((summaries[run].lemma for run in cell.runs), key=len).astype(bool)
        reasons = {
            "not scale-invariant": ~layers["scale_invariant"],
            "the update is not plain SGD": layers["scale_invariant"] & ~layers["lemma_applies"],
        }
        parts = [
            f"{'every layer' if where.all() else ', '.join(layers.index[where])} ({reason})"
            for reason, where in reasons.items()
            if where.any()
        ]
        if parts:
            exceptions.setdefault(printable("; ".join(parts)), []).append(cell.label)
    return exceptions


def _score(run: Run) -> str:
    scored = run.state != "diverged" and len(run.metric("test/accuracy"))
    return f"{100 * score(run):.2f}" if scored else _wording.MISSING


def _outline(marker: Any) -> str:
    """A matplotlib marker as an SVG path, for a legend that is text and can wrap."""
    style = MarkerStyle(marker)
    commands = {Path.MOVETO: "M", Path.LINETO: "L", Path.CURVE4: "C", Path.CLOSEPOLY: "Z"}
    to_pixels = style.get_transform() + Affine2D().scale(8, -8)
    segments = style.get_path().iter_segments(to_pixels, simplify=False)
    return "".join(
        commands[code] + ("" if code == Path.CLOSEPOLY else " ".join(f"{x:.1f}" for x in points))
        for points, code in segments
    )


def _base64(content: bytes | str) -> str:
    return base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
