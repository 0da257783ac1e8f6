"""Draws a DataFrame of runs as lines, one for the seeds of each label.

The colour stands for the method and the marker for the setting. A band shows the range over seeds.
The frame needs the columns `label`, `method`, `setting`, `colour` and `state`.
"""

import math
from collections.abc import Callable, Mapping

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from normfed.plotting import ticks
from normfed.plotting.colours import GREY
from normfed.plotting.style import Line

Values = Callable[[pd.Series], pd.Series]  # gives what to draw for the run in this row

_MARKERS = "os^Dv*P<>hpd"
_END_MARKERS = {"unfinished": "4", "diverged": "x"}
_LINES_IN_A_PANEL, _MOST_POINTS, _MARKERS_ON_A_LINE, _LONGEST_TITLE = 6, 250, 7, 34
_MOST_METHODS = 9  # in one panel

# A second metric in the same panel is dashed. Dashes do not show on a single point, so its markers
# are also hollow, and large enough to surround the first metric's marker if the values are equal.
SECOND_METRIC = Line(linestyle="--", markerfacecolor="none", markersize=9)


def having(runs: pd.DataFrame, values: Values) -> pd.DataFrame:
    """The runs of the labels that have anything to draw."""
    return runs[runs.label.isin({r.label for _, r in runs.iterrows() if values(r).notna().any()})]


def facets(runs: pd.DataFrame, most: int) -> dict[str, pd.DataFrame]:
    """Divides the runs among at most `most` panels, by title, so that few lines share a panel.

    Each run gets a `marker`, which is empty if its panel has one setting.
    """
    settings, labels = list(runs.setting.unique()), list(runs.label.unique())
    if len(settings) == 1 and len(labels) > _MOST_METHODS:
        count = min(most, math.ceil(len(labels) / _MOST_METHODS))
        return {
            f"part {number} of {count}": runs[runs.label.isin(part)].assign(marker="")
            for number, part in enumerate(np.array_split(labels, count), 1)
        }
    count = min(most, len(settings), math.ceil(len(labels) / _LINES_IN_A_PANEL))
    if len(settings) <= most and len(labels) > 2 * len(settings):
        count = len(settings)
    result = {}
    for number, part in enumerate(np.array_split(np.arange(len(settings)), count), 1):
        markers = {settings[i]: _MARKERS[i % len(_MARKERS)] for i in part}
        title = f"part {number} of {count}" if count > 1 else ""
        if count == len(settings):
            title, markers = settings[part[0]], dict.fromkeys(markers, "")
            if max(map(len, settings)) > _LONGEST_TITLE:  # The legend then gives the full text.
                title = f"setting {number}"
        result[title] = runs.assign(marker=runs.setting.map(markers)).dropna(subset="marker")
    return result


def legend(facets: Mapping[str, pd.DataFrame], ends: bool = True) -> dict[str, Line]:
    """Explains the colours and markers. `ends` adds the markers of runs that did not finish."""
    runs = pd.concat(facets.values())
    entries = {m: Line(color=colour) for m, colour in zip(runs.method, runs.colour, strict=True)}
    for title, own in facets.items():
        for setting, marker in zip(own.setting, own.marker, strict=True):
            if setting not in (title, ""):
                name = f"{title}: {setting}" if title else setting
                entries[name] = Line(color=GREY, marker=marker, linestyle="")
    for state, marker in _END_MARKERS.items():
        if ends and runs.state.eq(state).any():
            entries[f"{state} run"] = Line(color=GREY, marker=marker, linewidth=0.8)
    return entries


def has_markers(runs: pd.DataFrame, values: Values) -> bool:
    """Whether `by_round` puts markers on any line of these values."""
    return any(
        _style(row, points)["marker"]
        for _, row in runs.iterrows()
        if (points := values(row).count())
    )


def by_round(
    axes: Axes, runs: pd.DataFrame, values: Values, log: bool = False, line: Line | None = None
) -> None:
    """Draws the mean and the range of the finished seeds, with `line` as further properties.

    A run that is unfinished or has diverged gets a thin line of its own, with a marker at its end.
    """
    further = line or Line()

    def draw_singly(state: str) -> None:
        for _, row in runs[runs.state == state].iterrows():
            if len(curve := _downsampled(values(row).dropna().to_frame())):
                axes.plot(curve, **_style(row, len(curve)) | further | Line(linewidth=0.8))
                axes.plot(curve.tail(1), marker=_END_MARKERS[state], color=row.colour, ms=8)

    for _, seeds in runs[runs.state == "finished"].groupby("label", sort=False):
        if len(curves := _downsampled(_side_by_side(seeds, values))):
            _band(axes, curves.index, curves, _style(seeds.iloc[0], len(curves)) | further)
    draw_singly("unfinished")
    if log and axes.lines:
        ticks.log_scale_if_wide(axes)
        axes.set_ylim(axes.get_ylim())  # fixed now, or a diverged run would squeeze the others
    draw_singly("diverged")
    if log and axes.get_autoscaley_on():
        ticks.log_scale_if_wide(axes)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))


def by_amount(axes: Axes, runs: pd.DataFrame, points: Callable[[pd.Series], pd.DataFrame]) -> None:
    """Draws the seeds' mean of `y` against their mean of `x`, such as the bytes sent so far."""
    for seeds in _seeds_to_show(runs):
        x = _downsampled(_side_by_side(seeds, lambda row: points(row)["x"]))
        if len(y := _downsampled(_side_by_side(seeds, lambda row: points(row)["y"]))):
            _band(axes, x.mean(axis=1).to_numpy(), y, _style(seeds.iloc[0], len(y)))
    if axes.dataLim.x1 > 20 * axes.dataLim.minposx:
        axes.set_xscale("log")
        ticks.plain_ticks(axes.xaxis)


def by_name(
    axes: Axes, runs: pd.DataFrame, values: Values, joined: bool, filled: Values | None = None
) -> list[str]:
    """Draws the seeds' mean and range for each layer or class, and returns their names in order.

    A point is hollow where `filled` is false. Layers have an order, so their points are `joined`.
    """
    tables = [(seeds.iloc[0], _side_by_side(seeds, values)) for seeds in _seeds_to_show(runs)]
    names = list(dict.fromkeys(name for _, table in tables for name in table.index))
    for place, (row, table) in enumerate(tables):
        if len(table):
            seeds = table.loc[[name for name in names if name in table.index]]
            x = np.array([names.index(name) for name in seeds.index])
            style = Line(color=row.colour, marker=row.marker or "o")
            if joined:
                _band(axes, x, seeds, style | Line(linewidth=1))
            else:
                # The labels stand side by side, so that equal scores do not hide each other.
                x = x + 0.6 * ((place + 0.5) / len(tables) - 0.5)
                axes.plot(x, seeds.mean(axis=1), **style | Line(linestyle=""))
                axes.vlines(x, seeds.min(axis=1), seeds.max(axis=1), row.colour, alpha=0.4)
            if filled:
                hollow = ~filled(row).reindex(seeds.index, fill_value=False)
                style |= Line(linestyle="", markerfacecolor="white")
                axes.plot(x[hollow], seeds.mean(axis=1)[hollow], **style)
    return names


def _seeds_to_show(runs: pd.DataFrame) -> list[pd.DataFrame]:
    """For each label its finished runs, or else its unfinished ones, or else the diverged ones."""
    rank = runs.state.map({"finished": 0, "unfinished": 1, "diverged": 2})
    best = runs[rank == rank.groupby(runs.label).transform("min")]
    return [seeds for _, seeds in best.groupby("label", sort=False)]


def _side_by_side(seeds: pd.DataFrame, values: Values) -> pd.DataFrame:
    columns = [series for _, row in seeds.iterrows() if len(series := values(row).dropna())]
    return pd.concat(columns, axis=1, sort=False) if columns else pd.DataFrame()


def _downsampled(curves: pd.DataFrame) -> pd.DataFrame:
    """Averages neighbouring rounds of a long curve, which has more points than pixels."""
    curves = curves.sort_index()
    if len(curves) <= _MOST_POINTS:
        return curves
    bins = np.arange(len(curves)) // math.ceil(len(curves) / _MOST_POINTS)
    return curves.groupby(bins).mean().set_axis(curves.index.to_series().groupby(bins).mean())


def _style(row: pd.Series, points: int) -> Line:
    # A line through a few points shows them, so that it does not look like a measured curve.
    marker = row.marker or ("o" if points <= _MARKERS_ON_A_LINE else "")
    return Line(color=row.colour, marker=marker, markevery=math.ceil(points / _MARKERS_ON_A_LINE))


def _band(axes: Axes, x: np.ndarray, seeds: pd.DataFrame, style: Line) -> None:
    y = seeds.to_numpy(float)
    axes.plot(x, np.nanmean(y, 1), **style)
    if y.shape[1] > 1:
        low, high = np.nanmin(y, 1), np.nanmax(y, 1)
        width = 0 if len(y) > 1 else 6  # at a single point the band has no area, only its outline
        axes.fill_between(x, low, high, color=style["color"], alpha=0.15, linewidth=width)
