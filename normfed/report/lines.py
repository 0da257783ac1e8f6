"""Draws each group of seeds as a line.

The colour stands for the method and the marker for the setting. A band shows the range over seeds.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from normfed.plotting import ticks
from normfed.plotting.colours import GREY
from normfed.report.grouping import SeedGroup, method_colours
from normfed.report.names import printable
from normfed.workdir.runs import Run

Values = Callable[[Run], pd.Series]

_MARKERS = "os^Dv*P<>hpd"
_END_MARKERS = {"unfinished": "4", "diverged": "x"}
_LINES_IN_A_PANEL, _MOST_POINTS, _MARKERS_ON_A_LINE, _LONGEST_TITLE = 6, 250, 7, 34
_MOST_METHODS = 9  # in one panel

# A second metric in the same panel is dashed. Dashes do not show on a single point, so its markers
# are also hollow, and large enough to surround the first metric's marker if the values are equal.
SECOND_METRIC: dict[str, Any] = {"linestyle": "--", "markerfacecolor": "none", "markersize": 9}


class Facet(NamedTuple):
    """The groups that share a panel. Each has a marker, which is empty if all have one setting."""

    title: str
    markers: dict[SeedGroup, str]


def facets(groups: Sequence[SeedGroup], most: int) -> list[Facet]:
    """Divides the settings among at most `most` panels, so that few lines share a panel."""
    settings = list(dict.fromkeys(group.setting for group in groups))
    if len(settings) == 1 and len(groups) > _MOST_METHODS:
        count = min(most, math.ceil(len(groups) / _MOST_METHODS))
        parts = np.array_split(np.arange(len(groups)), count)
        return [
            Facet(f"part {number} of {count}", {groups[i]: "" for i in part})
            for number, part in enumerate(parts, 1)
        ]
    count = min(most, len(settings), math.ceil(len(groups) / _LINES_IN_A_PANEL))
    if len(settings) <= most and len(groups) > 2 * len(settings):
        count = len(settings)
    result: list[Facet] = []
    for part in np.array_split(np.arange(len(settings)), count):
        markers = {settings[i]: _MARKERS[i % len(_MARKERS)] for i in part}
        if count == len(settings):
            title, markers = settings[part[0]], dict.fromkeys(markers, "")
            if max(map(len, settings)) > _LONGEST_TITLE:  # the legend then gives the full text
                title = f"setting {len(result) + 1}"
        else:
            title = f"part {len(result) + 1} of {count}" if count > 1 else ""
        result.append(Facet(title, {g: markers[g.setting] for g in groups if g.setting in markers}))
    return result


def legend(facets: Sequence[Facet], ends: bool = True) -> dict[str, dict[str, Any]]:
    """Explains the colours and markers. `ends` adds the markers of runs that did not finish."""
    groups = [group for facet in facets for group in facet.markers]
    entries: dict[str, dict[str, Any]] = {
        method: {"color": colour} for method, colour in method_colours(groups).items()
    }
    for facet in facets:
        prefix = f"{facet.title}: " if facet.title else ""
        for group, marker in facet.markers.items():
            if group.setting != facet.title and group.setting:
                entries[prefix + group.setting] = {"color": GREY, "marker": marker, "linestyle": ""}
    for state, marker in _END_MARKERS.items():
        if ends and any(group.runs_that_are(state) for group in groups):
            entries[f"{state} run"] = {"color": GREY, "marker": marker, "linewidth": 0.8}
    return entries


def has_markers(facets: Sequence[Facet], values: Values) -> bool:
    """Whether `by_round` puts markers on any line of these values."""
    return any(
        _line_style(group, marker, points)["marker"]
        for facet in facets
        for group, marker in facet.markers.items()
        for run in group.runs
        if (points := values(run).count())
    )


def by_round(axes: Axes, facet: Facet, values: Values, log: bool = False, **line: Any) -> None:
    """Draws the mean and the range of the finished seeds, with `line` as further properties.

    A run that is unfinished or has diverged gets a thin line of its own, with a marker at its end.
    """

    def draw_singly(state: str) -> None:
        for group, marker in facet.markers.items():
            for run in group.runs_that_are(state):
                if len(curve := _downsampled(values(run).dropna().to_frame())):
                    axes.plot(curve, **_line_style(group, marker, len(curve)) | line, linewidth=0.8)
                    axes.plot(curve.tail(1), marker=_END_MARKERS[state], color=group.colour, ms=8)

    for group, marker in facet.markers.items():
        seeds = _downsampled(_side_by_side(values, group.runs_that_are("finished")))
        if len(seeds):
            _band(axes, seeds.index, seeds, _line_style(group, marker, len(seeds)) | line)
    draw_singly("unfinished")
    if log and axes.lines:
        ticks.log_scale_if_wide(axes)
        axes.set_ylim(axes.get_ylim())  # fixed now, or a diverged run would squeeze the others
    draw_singly("diverged")
    if log and axes.get_autoscaley_on():
        ticks.log_scale_if_wide(axes)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))


def by_amount(axes: Axes, facet: Facet, points: Callable[[Run], pd.DataFrame]) -> None:
    """Draws the seeds' mean of `y` against their mean of `x`, such as the bytes sent so far."""
    for group, marker in facet.markers.items():
        runs = _runs_to_show(group)
        x = _downsampled(_side_by_side(lambda run: points(run)["x"], runs))
        y = _downsampled(_side_by_side(lambda run: points(run)["y"], runs))
        if len(y):
            _band(axes, x.mean(axis=1).to_numpy(), y, _line_style(group, marker, len(y)))
    if axes.dataLim.x1 > 20 * axes.dataLim.minposx:
        axes.set_xscale("log")
        ticks.plain_ticks(axes.xaxis)


def by_name(
    axes: Axes,
    facet: Facet,
    values: Values,
    log: bool = False,
    filled: Values | None = None,
    most_names: int = 8,
    joined: bool = True,
) -> None:
    """Draws the seeds' mean and range for each layer or class.

    A point is hollow where `filled` is false. Layers have an order, so their points are `joined`.
    """
    tables = {group: _side_by_side(values, _runs_to_show(group)) for group in facet.markers}
    names = list(dict.fromkeys(name for table in tables.values() for name in table.index))
    for group, seeds in tables.items():
        if len(seeds):
            seeds = seeds.loc[[name for name in names if name in seeds.index]]
            x = np.array([names.index(name) for name in seeds.index])
            style: dict[str, Any] = {"color": group.colour, "marker": facet.markers[group] or "o"}
            if joined:
                _band(axes, x, seeds, style | {"linewidth": 1})
            else:
                # The groups stand side by side, so that equal scores do not hide each other.
                x = x + 0.6 * ((list(tables).index(group) + 0.5) / len(tables) - 0.5)
                axes.plot(x, seeds.mean(axis=1), **style, linestyle="")
                axes.vlines(x, seeds.min(axis=1), seeds.max(axis=1), group.colour, alpha=0.4)
            if filled:
                hollow = ~filled(_runs_to_show(group)[0]).reindex(seeds.index, fill_value=False)
                y = seeds.mean(axis=1)[hollow]
                axes.plot(x[hollow], y, **style, linestyle="", markerfacecolor="white")
    if log:
        ticks.log_scale_if_wide(axes)
    ticks.name_ticks(
        axes.xaxis, list(map(printable, names)), most_names, length=12 if joined else 16
    )
    for label in axes.get_xticklabels():
        label.set(rotation=30, horizontalalignment="right", rotation_mode="anchor")


def _runs_to_show(group: SeedGroup) -> list[Run]:
    """Prefers finished runs to unfinished ones, and those to diverged ones."""
    return group.runs_that_are("finished") or group.runs_that_are("unfinished") or group.runs


def _side_by_side(values: Values, runs: Sequence[Run]) -> pd.DataFrame:
    columns = [series for run in runs if len(series := values(run).dropna())]
    return pd.concat(columns, axis=1, sort=False) if columns else pd.DataFrame()


def _downsampled(curves: pd.DataFrame) -> pd.DataFrame:
    """Averages neighbouring rounds of a long curve, which has more points than pixels."""
    curves = curves.sort_index()
    if len(curves) <= _MOST_POINTS:
        return curves
    bins = np.arange(len(curves)) // math.ceil(len(curves) / _MOST_POINTS)
    return curves.groupby(bins).mean().set_axis(curves.index.to_series().groupby(bins).mean())


def _line_style(group: SeedGroup, marker: str, points: int) -> dict[str, Any]:
    # A line through a few points shows them, so that it does not look like a measured curve.
    marker = marker or ("o" if points <= _MARKERS_ON_A_LINE else "")
    every = math.ceil(points / _MARKERS_ON_A_LINE)
    return {"color": group.colour, "marker": marker, "markevery": every}


def _band(axes: Axes, x: Any, seeds: pd.DataFrame, style: dict[str, Any]) -> None:
    y = seeds.to_numpy(float)
    axes.plot(x, np.nanmean(y, 1), **style)
    if y.shape[1] > 1:
        low, high = np.nanmin(y, 1), np.nanmax(y, 1)
        width = 0 if len(y) > 1 else 6  # at a single point the band has no area, only its outline
        axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=width)
