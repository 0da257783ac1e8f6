"""Draws a section's figures, one at a time."""

import functools
import json
import math
from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib.axes import Axes

from normfed.metric import scored
from normfed.plotting import colours, lines
from normfed.plotting.colours import GREY
from normfed.plotting.sheet import Sheet
from normfed.plotting.style import REFERENCE_LINE, TRIVIAL_LINE, Line
from normfed.plotting.ticks import log_scale_if_wide, name_ticks, shorten, swept_ticks
from normfed.report import ablation, clients, scores, tables, topics
from normfed.report.topics import Panel, Topic
from normfed.report.words import axis, describe, field_text, joined, printable, value_text
from normfed.workdir import partition as partition_file

NAMES = [
    *("ablation", "accuracy", "score", "by_setting", "bytes", "loss", "other_scores", "clients"),
    *("by_client", *topics.DIAGNOSTICS, "partition"),
]

_MOST_PARTITIONS, _MOST_CLIENTS, _MOST_PANELS, _MOST_ROWS = 6, 100, 12, 60
_MOST_NAMED_CLIENTS = 6  # More names would not fit side by side.
# In these fields 0 lifts the limit, so it belongs beyond the largest number.
_ZERO_IS_ALL = "client.batch_size", "client.max_steps", "server.clients_per_round"


class Drawing(NamedTuple):
    """A figure, with the name of its files and a caption that says how to read it."""

    name: str
    title: str
    caption: str
    sheet: Sheet


def draw(runs: pd.DataFrame) -> Iterator[Drawing]:
    """Yields the figures that the runs have data for. The diagnostics need the column `means`."""
    yield from _ablation(runs)
    yield from _headline(runs)
    yield from _by_setting(runs)
    yield from _by_bytes(runs)
    for name, topic in (topics.of_scores(runs.metrics.iloc[0]) | topics.DIAGNOSTICS).items():
        yield from _topic(name, topic, runs)
    yield from _by_client(runs)
    yield from _partitions(runs)


def _curve(row: pd.Series, suffix: str = "") -> pd.Series:
    """The headline by round: the global model's, or without one the clients' mean."""
    metric = row.metrics[0]
    source = f"test/{metric.name}" if row.has_global_model else f"clients/{metric.name}_mean"
    return metric.scale * row.run.metric(source + suffix)


def _by_owner(facets: Mapping[str, pd.DataFrame]) -> dict[str, pd.DataFrame]:
    """Methods without a global model are scored on other data, so they get panels of their own."""
    return {
        _title(_owner(is_global), title): own
        for is_global in (True, False)
        for title, facet in facets.items()
        if len(own := facet[facet.has_global_model == is_global])
    }


def _headline(all_runs: pd.DataFrame) -> Iterator[Drawing]:
    if (runs := lines.having(all_runs, _curve)).empty:
        return
    metric, target = scores.headline(runs), runs.target.iloc[0]
    by_setting = lines.facets(runs, _MOST_PANELS)
    legend, facets = lines.legend(by_setting), _by_owner(by_setting)
    # A method without a curve would otherwise seem not to have run.
    for _, row in all_runs.drop(runs.index).query("state == 'diverged'").iterrows():
        legend[f"{row.label}: diverged"] = Line(color=row.colour, marker="x", linestyle="")
    test_batch = functools.partial(_curve, suffix="_batch_statistics")
    # With several methods that use batch norm, the second lines would hide the first.
    if has_second := lines.having(runs, test_batch).method.nunique() == 1:
        marker = "o" if lines.has_markers(pd.concat(facets.values()), test_batch) else ""
        legend["inference mode"] = Line(color=GREY, marker=marker)
        legend["test-batch statistics"] = Line(color=GREY, marker=marker) | lines.SECOND_METRIC
    if not math.isnan(target):
        legend[f"target, {tables.target(runs)}"] = REFERENCE_LINE

    sheet = _sheet(len(facets), legend | _trivial_key(runs))
    panels = [sheet.panel(title, "round", axis(metric, "test")) for title in facets]
    for axes, facet in zip(panels, facets.values(), strict=True):
        lines.by_round(axes, facet, _curve)
        if has_second:
            lines.by_round(axes, facet, test_batch, line=lines.SECOND_METRIC)
        if not math.isnan(target) and facet.has_global_model.all():
            axes.axhline(metric.scale * target, **REFERENCE_LINE)
        _mark_trivial(axes, facet)
    limits = [limit for axes in panels for limit in axes.get_ylim()]
    low, high = min(limits), max(limits)
    for axes in panels:
        axes.set_ylim((max(low, -1), min(high, 101)) if metric.is_fraction else (low, high))

    caption = (
        f"{'Higher' if metric.higher_is_better else 'Lower'} and further left is better. In all "
        "figures by round, a line is the mean over seeds and its band runs from the lowest seed to "
        "the highest."
    )
    if has_second:
        caption += (
            " Dashed lines and hollow markers show the same model when batch norm uses each test "
            "batch's own statistics. The gap between the two is what the running statistics cost."
        )
    if not runs.has_global_model.all():
        caption += (
            " Methods that have no global model are tested on each client's own data, which is "
            "another task."
        )
    name = "accuracy" if metric.name == "accuracy" else "score"
    yield Drawing(name, f"Test {metric.label}", caption, sheet)


def _ablation(runs: pd.DataFrame) -> Iterator[Drawing]:
    table = ablation.leads(runs).dropna(subset="lead")
    if not (panels := ablation.by_setting_and_norm(table)[:_MOST_PANELS]):
        return
    metric, rows = scores.headline(runs), max(len(own) for *_, own in panels)
    sheet = Sheet(len(panels), 2, {}, (5.4, 1.6 + 0.3 * min(rows, _MOST_ROWS)))
    for setting, norm, own in panels:
        names = [printable(replaced.label) for replaced in own.replaced]
        indent = 0.07 * max(min(max(map(len, names)), 30) - 3, 0)
        title = _title(f"Each norm in turn replaced by {printable(norm)}", shorten(setting, 36))
        unit = " (points)" if metric.is_fraction else ""
        axes = sheet.panel(
            title,
            f"lead in {metric.label}{unit}, with 95% interval",
            "depth, from the input",
            indent,
        )
        leads, errors = metric.scale * own.lead, metric.scale * (own.lead_high - own.lead)
        for row, (label, lead, error) in enumerate(zip(own.label, leads, errors, strict=True)):
            colour = runs.colour[runs.label == label].iloc[0]
            axes.errorbar(lead, row, xerr=error, marker="o", capsize=3, color=colour)
        axes.axvline(0, **REFERENCE_LINE)
        name_ticks(axes.yaxis, names, most=_MOST_ROWS, length=30)
        axes.set_ylim(len(own) - 0.5, -0.5)
    caption = (
        "A point is what the model gains when only this norm, or this stage of norms, is replaced. "
        "Its bar is the 95% interval over the paired seeds. A layer matters if its bar lies to the "
        "right of zero."
    )
    yield Drawing("ablation", "Which layer is at fault", caption, sheet)


def _by_setting(runs: pd.DataFrame) -> Iterator[Drawing]:
    """A panel for each swept number, and for each combination of the other settings."""
    metric, points = scores.headline(runs), []
    for _, seeds in (
        runs[runs.state == "finished"].dropna(subset="score").groupby("label", sort=False)
    ):
        row, (mean, low, high, _) = seeds.iloc[0], scores.interval(metric.scale * seeds.score)
        for field, value in (row.method_fields | row.setting_fields).items():
            if (
                type(value) in (int, float)
                and field in row.run.config
                and field not in row.run.tuned
            ):
                method, setting = (
                    describe({name: each for name, each in own.items() if name != field})
                    for own in (row.method_fields, row.setting_fields)
                )
                title = _title(_owner(row.has_global_model), shorten(setting, 36))
                point = {"field": field, "title": title, "setting": setting, "x": value}
                point |= {"line": joined(row.stem, method), "y": mean, "error": (high - low) / 2}
                points.append({**row} | point)
    if not points:
        return
    table, panel = pd.DataFrame(points), ["field", "title", "setting"]
    table = table[table.groupby([*panel, "line"]).x.transform("nunique") > 1]
    if not (panels := list(table.groupby(panel, sort=False))[:_MOST_PANELS]):
        return
    table = pd.concat(own for _, own in panels)
    palette = colours.assign(table.groupby("line", sort=False).colour.first().to_dict())
    legend = {name: Line(color=colour, marker="o") for name, colour in palette.items()}
    # A trivial score far from all the lines would squeeze them together. The table gives it.
    is_near = (table.y - metric.scale * table.trivial).abs().min() <= 2 * np.ptp(table.y)
    sheet = _sheet(len(panels), legend | (_trivial_key(table) if is_near else {}))
    for (field, title, _), own in panels:
        axes = sheet.panel(title, field_text(field), axis(metric, "test"))
        names = {x: value_text(x) for x in own.x.astype(float)}
        if field in _ZERO_IS_ALL and 0 in names:
            beyond = 2 * max(names)
            names[beyond], own = "all", own.assign(x=own.x.replace(0, beyond))
            del names[0]
        for name, line in own.sort_values("x").groupby("line"):
            axes.errorbar(line.x, line.y, line.error, capsize=3, elinewidth=0.8, **legend[name])
        swept_ticks(axes, names)
        if is_near:
            _mark_trivial(axes, own)
        if metric.is_fraction:
            low, high = axes.get_ylim()
            axes.set_ylim(max(low, -1), min(high, 101))
    caption = (
        "A point is the mean score of the finished seeds, and its bar Student's 95% interval for "
        "that mean. One seed has no bar. Bars can overlap although the paired lead is clear."
    )
    yield Drawing("by_setting", f"Test {metric.label} by setting", caption, sheet)


def _by_bytes(all_runs: pd.DataFrame) -> Iterator[Drawing]:
    def points(row: pd.Series) -> pd.DataFrame:
        sent = scores.uploaded_bytes(row.run) / 1e6
        return pd.concat([sent[sent > 0], _curve(row)], axis=1, keys=["x", "y"]).dropna()

    if (runs := lines.having(all_runs, lambda row: points(row)["y"])).empty:
        return
    metric, by_setting = scores.headline(runs), lines.facets(runs, _MOST_PANELS)
    facets = _by_owner(by_setting)
    sheet = _sheet(len(facets), lines.legend(by_setting, ends=False))
    for title, facet in facets.items():
        axes = sheet.panel(title, "uploaded by all clients (MB)", axis(metric, "test"))
        lines.by_amount(axes, facet, points)
    caption = (
        "The same scores, against all that the clients have sent so far: updates, statistics, "
        "controls, and a policy's further exchanges. What the server sends is not counted."
    )
    yield Drawing("bytes", f"Test {metric.label} by bytes uploaded", caption, sheet)


def _topic(name: str, topic: Topic, runs: pd.DataFrame) -> Iterator[Drawing]:
    having = {
        panel: lines.having(runs, functools.partial(_values, panel)) for panel in topic.panels
    }
    if not (panels := [panel for panel in topic.panels if len(having[panel])]):
        return
    facets = lines.facets(runs[runs.index.isin(pd.concat(having.values()).index)], most=3)
    sources = {panel.source for panel in panels}
    legend = lines.legend(facets, ends=bool(sources & {"metrics", "by_round"}))
    filled = _lemma_applies if name == "orthogonality" else None
    if filled:
        hollow = Line(color=GREY, marker="o", markerfacecolor="white", linestyle="")
        legend["the lemma may not apply"] = hollow

    # Slanted names need room below the axis, and those of classes may be longer than layers'.
    bottom = 0.95 if "by_class" in sources else 0.8 if "by_layer" in sources else 0.5
    # With several facets, each row of panels compares them on one metric.
    columns = len(facets) if len(facets) > 1 else 3
    sheet = Sheet(len(panels) * len(facets), columns, legend, (3.5, 2.1 + bottom), bottom)
    for panel in panels:
        values, of_layers = functools.partial(_values, panel), panel.source == "by_layer"
        for title, facet in facets.items():
            axes = sheet.panel(
                _title(panel.title, title), topics.X_LABELS[panel.source], panel.unit
            )
            if panel.source in ("metrics", "by_round"):
                lines.by_round(axes, facet, values, panel.log)
            else:
                names = list(map(printable, lines.by_name(axes, facet, values, of_layers, filled)))
                if panel.log:
                    log_scale_if_wide(axes)
                name_ticks(axes.xaxis, names, *((8, 12) if of_layers else (12, 16)))
                for label in axes.get_xticklabels():
                    label.set(rotation=30, horizontalalignment="right", rotation_mode="anchor")
            if not axes.lines:
                axes.set(xticks=[], yticks=[])
                axes.text(
                    0.5, 0.5, "not measured", color=GREY, ha="center", transform=axes.transAxes
                )
            elif panel.reference is not None:
                axes.axhline(panel.reference, **REFERENCE_LINE)
    yield Drawing(name, topic.title, topic.caption, sheet)


def _values(panel: Panel, row: pd.Series) -> pd.Series:
    if panel.source == "metrics":
        return row.run.metric(panel.column) * panel.scale
    if panel.source == "by_class":
        prefix = f"{panel.column}/"
        curves = {n: row.run.metric(n) for n in row.run.metrics if n.startswith(prefix)}
        by_class = {n.removeprefix(prefix): scored(own).mean() for n, own in curves.items()}
        return pd.Series(by_class, dtype=float) * panel.scale
    return getattr(row.means, panel.source).get(panel.column, pd.Series(dtype=float))


def _lemma_applies(row: pd.Series) -> pd.Series:
    return row.means.lemma["lemma_applies"].astype(bool)


def _by_client(runs: pd.DataFrame) -> Iterator[Drawing]:
    if (found := clients.by_client(runs)) is None:
        return
    metric, is_named = found.metric, not found.named.empty
    facets = lines.facets(found.named if is_named else found.runs, _MOST_PANELS)
    legend = lines.legend(facets, ends=False)
    if any(run.clients.unseen.any() for run in found.named.run):
        legend["unseen client"] = Line(
            color=GREY, marker="o", markerfacecolor="white", linestyle=""
        )
    sheet = Sheet(
        len(facets), 3, legend, (5.4 if len(facets) == 1 else 3.5, 3.4), 0.5 + 0.4 * is_named
    )
    for title, facet in facets.items():
        if is_named:
            axes = sheet.panel(title, "client", axis(metric))
            names = lines.by_name(
                axes,
                facet,
                lambda row: metric.scale * found.scores(row, True),
                False,
                found.has_trained,
            )
            name_ticks(axes.xaxis, names, clients.MOST_NAMED, 12)
            axes.set_xlim(-0.5, max(len(names), 1) - 0.5)
            for label in axes.get_xticklabels():
                label.set(rotation=30, horizontalalignment="right", rotation_mode="anchor")
        else:
            axes = sheet.panel(title, "clients, from the worst to the best (%)", axis(metric))
            axes.axvspan(0, 10, color=GREY, alpha=0.12, linewidth=0)
            lines.by_round(axes, facet, lambda row: metric.scale * clients.worst_first(found, row))
    caption = (
        "The shaded part is the worst tenth. A steep line means that the clients fare unequally."
    )
    if is_named:
        caption = f"A point is the mean over seeds, and its bar their range.{found.note}"
    caption = f"Each client is tested on its own data, after the last round. {caption}"
    yield Drawing("by_client", f"Each client's {metric.label}", caption, sheet)


def _partitions(runs: pd.DataFrame) -> Iterator[Drawing]:
    distinct: set[str] = set()
    shown: list[tuple[pd.Series, dict[str, Any]]] = []
    for _, row in runs.drop_duplicates("label").iterrows():
        run = row.run
        fields = {k: v for k, v in run.config.items() if k.startswith("partition.")}
        fields.pop("partition.local", None)  # Clients that train alone hold the same examples.
        key = json.dumps([row.fingerprint, fields], sort_keys=True)
        if key not in distinct and (partition := run.partition()):
            distinct.add(key)
            if len(shown) < _MOST_PARTITIONS:
                shown.append((row, partition))
    if not shown:
        return

    sheet = _sheet(len(shown), {})
    for row, partition in shown:
        count, clients = partition_file.count_clients(partition), "client"
        ids = np.arange(count)
        if count > _MOST_CLIENTS:
            ids = np.linspace(0, count - 1, _MOST_CLIENTS).round().astype(int)
            clients = f"client ({len(ids)} of {count:,})"
        counts = partition_file.class_counts(partition, ids)
        own = {k: v for k, v in row.fields.items() if k.startswith(("partition.", "data."))}
        own.pop("partition.local", None)
        title = [f"Examples held, seed {row.seed}", shorten(describe(own), 36)]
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
    if any(row.run.config["partition.kind"] != "natural" for row, _ in shown):
        caption += " Each seed has its own partition."
    if len(distinct) > len(shown):
        caption += f" These are the first {len(shown)} of {len(distinct)} partitions."
    yield Drawing("partition", heading, caption, sheet)


def _sheet(panels: int, legend: Mapping[str, Line]) -> Sheet:
    return Sheet(panels, 3, legend, (5.4, 3.4) if panels == 1 else (3.5, 3.0))


def _trivial_key(runs: pd.DataFrame) -> dict[str, Line]:
    return {tables.TRIVIAL: TRIVIAL_LINE} if runs.trivial[runs.has_global_model].count() else {}


def _mark_trivial(axes: Axes, runs: pd.DataFrame) -> None:
    for trivial in runs.trivial[runs.has_global_model].dropna().unique():
        axes.axhline(scores.headline(runs).scale * trivial, **TRIVIAL_LINE)


def _owner(has_global_model: bool) -> str:
    return "Global model" if has_global_model else "Clients' own models, on their own data"


def _title(*parts: str) -> str:
    return "\n".join(filter(None, parts))
