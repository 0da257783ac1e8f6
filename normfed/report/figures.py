"""Draws the report's figures, one at a time."""

import functools
import json
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from normfed.plotting.colours import GREY
from normfed.plotting.sheet import Sheet
from normfed.plotting.style import REFERENCE_LINE
from normfed.plotting.ticks import name_ticks, shorten
from normfed.report import lines, topics, wording
from normfed.report.diagnostics import CohortMeans
from normfed.report.grouping import SeedGroup, fingerprint
from normfed.report.names import describe, printable
from normfed.report.run_scores import curve, score, uploaded_bytes
from normfed.report.scores import Table
from normfed.report.topics import Panel, Topic
from normfed.workdir import partition as partition_file
from normfed.workdir.runs import Run

_MOST_PARTITIONS, _MOST_CLIENTS = 6, 100
_MOST_NAMED_CLIENTS = 6  # More names would not fit side by side.


class Drawing(NamedTuple):
    """A figure, with the name of its files and a caption that says how to read it."""

    name: str
    title: str
    caption: str
    sheet: Sheet


def draw(table: Table, means: Mapping[Run, CohortMeans]) -> Iterator[Drawing]:
    """Yields those of `topics.FIGURES` that the runs have data for."""
    yield from _headline(table)
    yield from _by_bytes(table)
    for name, topic in (topics.of_scores(table.metrics) | topics.DIAGNOSTICS).items():
        yield from _topic(name, topic, table.groups, means)
    yield from _partitions(table.groups)


def _headline(table: Table) -> Iterator[Drawing]:
    metric = table.headline

    def shown(column: str) -> lines.Values:
        return lambda run: metric.scale * run.metric(table.columns[column].source)

    running, test_batch = shown(metric.name), shown(f"{metric.name}_batch_statistics")
    if not (groups := _having(running, table.groups)):
        return
    facets = lines.facets(groups, most=12)
    legend = lines.legend(facets)
    for group in table.groups:  # A method without a curve would otherwise seem not to have run.
        if group not in groups and group.runs_that_are("diverged"):
            legend[f"{group.label}: diverged"] = {
                "color": group.colour,
                "marker": "x",
                "linestyle": "",
            }
    # With several methods that use batch norm, the second lines would hide the first.
    if len({group.method for group in _having(test_batch, groups)}) == 1:
        marker = "o" if lines.has_markers(facets, test_batch) else ""
        legend["inference mode"] = {"color": GREY, "marker": marker}
        legend["test-batch statistics"] = {"color": GREY, "marker": marker, **lines.SECOND_METRIC}
    if not math.isnan(table.target):
        legend[f"target, {wording.target(table)}"] = REFERENCE_LINE

    sheet = Sheet(len(facets), 3, legend, (5.4, 3.4) if len(facets) == 1 else (3.5, 3.0))
    label = wording.axis(metric, "test")
    panels = [sheet.panel(_title("Global model", facet), "round", label) for facet in facets]
    for axes, facet in zip(panels, facets, strict=True):
        lines.by_round(axes, facet, running)
        if "test-batch statistics" in legend:
            lines.by_round(axes, facet, test_batch, **lines.SECOND_METRIC)
        if not math.isnan(table.target):
            axes.axhline(metric.scale * table.target, **REFERENCE_LINE)
    limits = [limit for axes in panels for limit in axes.get_ylim()]
    low, high = min(limits), max(limits)
    for axes in panels:
        axes.set_ylim((max(low, -1), min(high, 101)) if metric.is_fraction else (low, high))

    caption = (
        f"{'Higher' if metric.higher_is_better else 'Lower'} and further left is better. Here and "
        "below, a line is the mean over seeds and its band runs from the lowest seed to the "
        "highest."
    )
    if "test-batch statistics" in legend:
        caption += (
            " Dashed lines and hollow markers show the same model when batch norm uses each test "
            "batch's own statistics. The gap between the two is what the running statistics cost."
        )
    if not all(group.traits.has_global_model for group in groups):
        caption += (
            f" The runs marked {wording.NO_GLOBAL_MODEL} in the table have no global model, so "
            "their curve is that of the clients' weighted mean."
        )
    name = "accuracy" if metric.name == "accuracy" else "score"
    yield Drawing(name, f"Test {metric.label}", caption, sheet)


def _by_bytes(table: Table) -> Iterator[Drawing]:
    metric = table.headline

    def points(run: Run) -> pd.DataFrame:
        sent = uploaded_bytes(run) / 1e6
        return pd.concat(
            [sent[sent > 0], metric.scale * curve(run)], axis=1, keys=["x", "y"]
        ).dropna()

    if not (groups := _having(lambda run: points(run)["y"], table.groups)):
        return
    facets = lines.facets(groups, most=12)
    size = (5.4, 3.4) if len(facets) == 1 else (3.5, 3.0)
    sheet = Sheet(len(facets), 3, lines.legend(facets, ends=False), size)
    for facet in facets:
        title, label = _title("Global model", facet), wording.axis(metric, "test")
        lines.by_amount(sheet.panel(title, "uploaded by all clients (MB)", label), facet, points)
    caption = (
        "The same scores, against all that the clients have sent so far: updates, statistics, "
        "controls, and a policy's further exchanges. What the server sends is not counted."
    )
    yield Drawing("bytes", f"Test {metric.label} by bytes uploaded", caption, sheet)


def _topic(
    name: str, topic: Topic, groups: Sequence[SeedGroup], means: Mapping[Run, CohortMeans]
) -> Iterator[Drawing]:
    def values(panel: Panel, run: Run) -> pd.Series:
        if panel.source == "metrics":
            return run.metric(panel.column) * panel.scale
        if panel.source == "by_class":
            return _by_class(run, panel.column) * panel.scale
        return getattr(means[run], panel.source).get(panel.column, pd.Series(dtype=float))

    def lemma_applies(run: Run) -> pd.Series:
        return means[run].lemma["lemma_applies"].astype(bool)

    having = {panel: _having(functools.partial(values, panel), groups) for panel in topic.panels}
    if not (panels := [panel for panel in topic.panels if having[panel]]):
        return
    facets = lines.facets([g for g in groups if any(g in some for some in having.values())], most=3)
    sources = {panel.source for panel in panels}
    legend = lines.legend(facets, ends=bool(sources & {"metrics", "by_round"}))
    filled = lemma_applies if name == "orthogonality" else None
    if filled:
        hollow = {"marker": "o", "markerfacecolor": "white", "linestyle": ""}
        legend["the lemma may not apply"] = {"color": GREY, **hollow}

    # With several facets, each row of panels compares them on one metric.
    places = [(panel, facet) for panel in panels for facet in facets]
    # Slanted names need room below the axis, and those of classes may be longer than layers'.
    bottom = 0.95 if "by_class" in sources else 0.8 if "by_layer" in sources else 0.5
    columns = len(facets) if len(facets) > 1 else 3
    sheet = Sheet(len(places), columns, legend, (3.5, 2.1 + bottom), bottom)
    for panel, facet in places:
        title, of_run = _title(panel.title, facet), functools.partial(values, panel)
        if panel.source == "by_layer":
            axes = sheet.panel(title, "layer, as last measured", panel.unit)
            lines.by_name(axes, facet, of_run, panel.log, filled)
        elif panel.source == "by_class":
            axes = sheet.panel(title, "in the last evaluations", panel.unit)
            lines.by_name(axes, facet, of_run, most_names=12, joined=False)
        else:
            over_layers = " (mean over layers)" if panel.source == "by_round" else ""
            axes = sheet.panel(title, f"round{over_layers}", panel.unit)
            lines.by_round(axes, facet, of_run, panel.log)
        if not axes.lines:
            axes.set(xticks=[], yticks=[])
            axes.text(0.5, 0.5, "not measured", color=GREY, ha="center", transform=axes.transAxes)
        elif panel.reference is not None:
            axes.axhline(panel.reference, **REFERENCE_LINE)
    yield Drawing(name, topic.title, topic.caption, sheet)


def _by_class(run: Run, column: str) -> pd.Series:
    """The run's score for each class, by the class's name."""
    prefix = f"{column}/"
    names = [name for name in run.metrics if name.startswith(prefix)]
    scores = {name.removeprefix(prefix): score(run.metric(name)) for name in names}
    return pd.Series(scores, dtype=float)


def _partitions(groups: Sequence[SeedGroup]) -> Iterator[Drawing]:
    distinct: set[str] = set()
    shown: list[tuple[SeedGroup, dict[str, Any]]] = []
    for group in groups:
        run = group.runs[0]
        fields = {k: v for k, v in run.config.items() if k.startswith("partition.")}
        key = json.dumps([fingerprint(run, "data"), fields], sort_keys=True)
        if key not in distinct and (partition := run.partition()):
            distinct.add(key)
            if len(shown) < _MOST_PARTITIONS:
                shown.append((group, partition))
    if not shown:
        return

    sheet = Sheet(len(shown), 3, {}, (5.4, 3.4) if len(shown) == 1 else (3.5, 3.0))
    for group, partition in shown:
        run = group.runs[0]
        count, clients = partition_file.count_clients(partition), "client"
        ids = np.arange(count)
        if count > _MOST_CLIENTS:
            ids = np.linspace(0, count - 1, _MOST_CLIENTS).round().astype(int)
            clients = f"client ({len(ids)} of {count:,})"
        counts = partition_file.class_counts(partition, ids)
        own = {k: v for k, v in group.fields.items() if k.startswith(("partition.", "data."))}
        title = [f"Examples held, seed {run.config['seed']}", shorten(describe(own), 36)]
        heading, names = "\n".join(filter(None, title)), partition["class_names"]
        if len(names) > 1:
            length = min(max(map(len, names)), 16 if len(shown) == 1 else 10)
            kind = printable(partition.get("class_title", "class"))
            axes = sheet.panel(heading, clients, kind, indent=0.07 * max(length - 5, 0))
            image = axes.imshow(counts.T, "Greys", vmin=0, aspect="auto", interpolation="nearest")
            axes.grid(False)
            name_ticks(axes.yaxis, list(map(printable, names)), most=12, length=max(length, 7))
            sheet.figure.colorbar(image, ax=axes, fraction=0.12, pad=0.03)
        else:
            axes = sheet.panel(heading, clients, "examples")
            axes.bar(np.arange(len(ids)), counts[:, 0], color=GREY)
        named = partition.get("client_names")
        if named and count <= _MOST_NAMED_CLIENTS and len(shown) == 1:
            name_ticks(axes.xaxis, list(map(printable, named)), most=count, length=48 // count)
        else:
            name_ticks(axes.xaxis, list(map(str, ids)), most=10, length=6)

    heading = "Who holds which classes"
    caption = (
        "A column is a client, and darker means more examples of that class. The fewer dark spots "
        "a column has, the less its batches resemble the whole data set."
    )
    if all(len(partition["class_names"]) == 1 for _, partition in shown):
        heading, caption = "Who holds how much", "A bar is a client, and its weight in the average."
    elif any("class_title" in partition for _, partition in shown):
        heading, caption = "Who holds which examples", caption.replace("that class", "that kind")
    if any(group.runs[0].config["partition.kind"] != "natural" for group, _ in shown):
        caption += " Each seed has its own partition."
    if len(distinct) > len(shown):
        caption += f" These are the first {len(shown)} of {len(distinct)} partitions."
    yield Drawing("partition", heading, caption, sheet)


def _having(values: lines.Values, groups: Sequence[SeedGroup]) -> list[SeedGroup]:
    return [group for group in groups if any(values(run).notna().any() for run in group.runs)]


def _title(title: str, facet: lines.Facet) -> str:
    return f"{title}\n{facet.title}" if facet.title else title
