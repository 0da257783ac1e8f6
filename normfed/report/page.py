"""Fills in the HTML template."""

import base64
import importlib.resources
import itertools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jinja2
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from matplotlib.transforms import Affine2D

from normfed.plotting.sheet import Legend
from normfed.report import findings, verdicts, wording
from normfed.report.diagnostics import CohortMeans
from normfed.report.figures import Drawing
from normfed.report.findings import faults
from normfed.report.grouping import SeedGroup, effective_fields, method_colours
from normfed.report.names import printable
from normfed.report.run_scores import curve, score
from normfed.report.scores import Table
from normfed.workdir.runs import Run

_SUBTITLE = {
    "data.name": "{}",
    "model.name": "{}",
    "partition.kind": "partition {}",
    "statistics.policy": "policy {}",
    "attack.kind": "attack {}",
    "rounds": "{} rounds",
}


class Picture(NamedTuple):
    """What the page needs of a `Drawing`. It takes far less memory than the matplotlib figure."""

    title: str
    caption: str
    legend: Legend
    panel_images: list[tuple[str, bytes]]


def picture(drawing: Drawing) -> Picture:
    sheet = drawing.sheet
    return Picture(drawing.title, drawing.caption, sheet.legend, list(sheet.panel_images()))


def render(
    table: Table,
    means: Mapping[Run, CohortMeans],
    pictures: Mapping[str, Picture],
    downloads: Mapping[str, str],
) -> str:
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    environment.filters.update(
        base64=_base64, outline=_outline, printable=printable, state=wording.state
    )
    source = importlib.resources.files("normfed.report").joinpath("report.html.jinja")
    shared, details = _shared_fields(table.groups), wording.details(table)
    overview = wording.overview(table)
    return environment.from_string(source.read_text("utf-8")).render(
        subtitle=[
            form.format(shared[name])
            for name, form in _SUBTITLE.items()
            if shared.get(name, "none") != "none"
        ],
        compresses=any(g.runs[0].config["compression.kind"] != "none" for g in table.groups),
        headlines=verdicts.headlines(table),
        findings=findings.find(table, means),
        overview=overview,
        settings=_spans(overview.columns),
        trials=wording.trials(table),
        details=details,
        sections=_spans(details.columns),
        notes=wording.notes(table),
        metric=table.headline.label,
        colours=method_colours(table.groups),
        downloads=downloads,
        pictures=pictures,
        exceptions=_lemma_exceptions(table.groups, means),
        scores={run: _score(run) for group in table.groups for run in group.runs},
        faulty={run: faults.named(run) for group in table.groups for run in group.runs},
        shared=shared,
    )


def _spans(columns: Sequence[tuple[str, str]]) -> list[tuple[str, int]]:
    """Each upper heading, with the number of columns below it."""
    upper = itertools.groupby(heading for heading, _ in columns)
    return [(heading, len(list(members))) for heading, members in upper]


def _shared_fields(groups: Sequence[SeedGroup]) -> dict[str, str]:
    first, *others = (effective_fields(group.runs[0]) for group in groups)
    return {
        name: printable(value)
        for name, value in sorted(first.items())
        if all(name in other and other[name] == value for other in others)
    }


def _lemma_exceptions(
    groups: Sequence[SeedGroup], means: Mapping[Run, CohortMeans]
) -> dict[str, list[str]]:
    """Maps each text on where and why the lemma may not apply to the groups that it is about."""
    exceptions: dict[str, list[str]] = {}
    for group in groups:
        layers = max((means[run].lemma for run in group.runs), key=len).astype(bool)
        reasons = {
            "not known to be scale-invariant": ~layers["scale_invariant"],
            "the update is not plain SGD": layers["scale_invariant"] & ~layers["lemma_applies"],
        }
        parts = [
            f"{'every layer' if where.all() else ', '.join(layers.index[where])} ({reason})"
            for reason, where in reasons.items()
            if where.any()
        ]
        if parts:
            exceptions.setdefault(printable("; ".join(parts)), []).append(group.label)
    return exceptions


def _score(run: Run) -> str:
    scored = run.state != "diverged" and len(curve(run))
    return run.headline.format(score(curve(run))) if scored else wording.MISSING


def _outline(marker: Any) -> str:
    """Converts a matplotlib marker to an SVG path. The page's legends are HTML, so they wrap."""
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
