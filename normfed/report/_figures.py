"""Draws the report's figures, one at a time."""

import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pandas as pd

from normfed.report import _lines, _wording
from normfed.report._cells import Cell, fingerprint, printable
from normfed.report._colours import GREY
from normfed.report._diagnostics import Summary
from normfed.report._runs import Run
from normfed.report._scores import Table
from normfed.report._style import RULE, Sheet, name_ticks, shorten
from normfed.report._topics import TOPICS, Panel, Topic

NAMES = ["accuracy", *TOPICS, "partition"]

_MOST_PARTITIONS, _MOST_CLIENTS = 6, 100


class Drawing(NamedTuple):
    """A figure, with its file's name and a line on how to read it."""

    name: str
    title: str
    reading: str
    sheet: Sheet


def draw(table: Table, summaries: Mapping[Run, Summary]) -> Iterator[Drawing]:
    """Those of `NAMES` that there is data for."""
    yield from _accuracy(table)
    for name, topic in TOPICS.items():
        yield from _topic(name, topic, table.cells, summaries)
    yield from _partitions(table.cells)


def _accuracy(table: Table) -> Iterator[Drawing]:
    def percent(metric: str) -> _lines.Values:
        return lambda run: 100 * run.metric(metric)

    running, test_batch = percent("test/accuracy"), percent("test/accuracy_batch_statistics")
    if not (cells := _having(running, table.cells)):
        return
    facets = _lines.facets(cells, most=12)
    legend = _lines.legend(facets)
    if _having(test_batch, cells):
        legend["test-batch statistics"] = {"color": GREY, "linestyle": "--"}
    if not math.isnan(table.target):
        legend[f"target, {_wording.percent(table.target)}"] = RULE

    sheet = Sheet(len(facets), 3, legend, (5.4, 3.4) if len(facets) == 1 else (3.5, 3.0))
    panels = [sheet.panel(_title("Global model", f), "round", "test accuracy (%)") for f in facets]
    for axes, facet in zip(panels, facets, strict=True):
        _lines.by_round(axes, facet, running)
        _lines.by_round(axes, facet, test_batch, linestyle="--")
        if not math.isnan(table.target):
            axes.axhline(100 * table.target, **RULE)
    limits = [limit for axes in panels for limit in axes.get_ylim()]
    for axes in panels:
        axes.set_ylim(max(min(limits), -1), min(max(limits), 101))

    reading = (
        "Higher and further left is better. Here and below, a line is the mean over seeds and its "
        "band runs from the lowest seed to the highest."
    )
    if "test-batch statistics" in legend:
        reading += " The gap from a dashed to a solid line is what the running statistics cost."
    if not all(cell.has_global_model for cell in cells):
        reading += " Under local and fedbn this curve is for reporting only."
    yield Drawing("accuracy", "Test accuracy", reading, sheet)


def _topic(
    name: str, topic: Topic, cells: Sequence[Cell], summaries: Mapping[Run, Summary]
) -> Iterator[Drawing]:
    def values(panel: Panel, run: Run) -> pd.Series:
        if panel.source == "metrics":
            return run.metric(panel.column) * (100 if "%" in panel.unit else 1)
        return getattr(summaries[run], panel.source).get(panel.column, pd.Series(dtype=float))

    def lemma_applies(run: Run) -> pd.Series:
        return summaries[run].lemma["lemma_applies"].astype(bool)

    having = {panel: _having(functools.partial(values, panel), cells) for panel in topic.panels}
    if not (panels := [panel for panel in topic.panels if having[panel]]):
        return
    facets = _lines.facets([c for c in cells if any(c in some for some in having.values())], most=3)
    sources = {panel.source for panel in panels}
    legend = _lines.legend(facets, ends=sources != {"by_layer"})
    filled = lemma_applies if name == "orthogonality" else None
    if filled:
        hollow = {"marker": "o", "markerfacecolor": "white", "linestyle": ""}
        legend["the lemma does not apply"] = {"color": GREY, **hollow}

    # With several facets, a row compares them on one metric.
    places = [(panel, facet) for panel in panels for facet in facets]
    bottom = 0.8 if "by_layer" in sources else 0.5
    columns = len(facets) if len(facets) > 1 else 3
    sheet = Sheet(len(places), columns, legend, (3.5, 2.1 + bottom), bottom)
    for panel, facet in places:
        title, of_run = _title(panel.title, facet), functools.partial(values, panel)
        if panel.source == "by_layer":
            axes = sheet.panel(title, "layer, as last measured", panel.unit)
            _lines.by_layer(axes, facet, of_run, panel.log, filled)
        else:
            over_layers = " (mean over layers)" if panel.source == "by_round" else ""
            axes = sheet.panel(title, f"round{over_layers}", panel.unit)
            _lines.by_round(axes, facet, of_run, panel.log)
        if not axes.lines:
            axes.set(xticks=[], yticks=[])
            axes.text(0.5, 0.5, "not measured", color=GREY, ha="center", transform=axes.transAxes)
        elif panel.reference is not None:
            axes.axhline(panel.reference, **RULE)
    yield Drawing(name, topic.title, topic.reading, sheet)


def _partitions(cells: Sequence[Cell]) -> Iterator[Drawing]:
    distinct: dict[str, Cell] = {}
    for cell in cells:
        run = cell.runs[0]
        fields = {k: v for k, v in run.config.items() if k.startswith("partition.")}
        if (run.folder / "partition.json").exists():
            distinct.setdefault(json.dumps([fingerprint(run, "data"), fields]), cell)
    if not (shown := list(distinct.values())[:_MOST_PARTITIONS]):
        return

    sheet = Sheet(len(shown), 3, {}, (5.4, 3.4) if len(shown) == 1 else (3.5, 3.0))
    for cell in shown:
        run = cell.runs[0]
        partition = run.partition() or {}
        counts, clients = np.array(partition["class_counts"]), "client"
        ids = np.arange(len(counts))
        if len(counts) > _MOST_CLIENTS:
            ids = np.linspace(0, len(counts) - 1, _MOST_CLIENTS).round().astype(int)
            clients = f"client ({len(ids)} of {len(counts):,})"
        own = [f"{k}={v}" for k, v in cell.fields.items() if k.startswith(("partition.", "data."))]
        title = [f"Examples held, seed {run.config['seed']}", shorten(printable(" ".join(own)), 36)]
        axes = sheet.panel("\n".join(filter(None, title)), clients, "class")
        image = axes.imshow(
            counts[ids].T, cmap="Greys", vmin=0, aspect="auto", interpolation="nearest"
        )
        axes.grid(False)
        name_ticks(axes.xaxis, list(map(str, ids)), most=10 if len(ids) <= 100 else 5, length=6)
        name_ticks(axes.yaxis, list(map(printable, partition["class_names"])), most=12, length=7)
        sheet.figure.colorbar(image, ax=axes, fraction=0.12, pad=0.03)

    reading = (
        "A column is a client, and darker means more examples of that class. The fewer dark spots "
        "a column has, the less its batches resemble the whole. Each seed deals its own partition."
    )
    if len(distinct) > len(shown):
        reading += f" These are the first {len(shown)} of {len(distinct)} partitions."
    yield Drawing("partition", "Who holds which classes", reading, sheet)


def _having(values: _lines.Values, cells: Sequence[Cell]) -> list[Cell]:
    return [cell for cell in cells if any(values(run).notna().any() for run in cell.runs)]


def _title(title: str, facet: _lines.Facet) -> str:
    return f"{title}\n{facet.title}" if facet.title else title
