"""Draws cells as lines: a colour for the norm, a marker for the setting, a band over seeds."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
from matplotlib import ticker
from matplotlib.axes import Axes

from normfed.report import _style
from normfed.report._cells import Cell, printable, rank
from normfed.report._colours import GREY, colour
from normfed.report._runs import Run

Values = Callable[[Run], pd.Series]

_MARKERS = "os^Dv*P<>hpd"
_ENDS = {"unfinished": "4", "diverged": "x"}
_LINES_IN_A_PANEL, _POINTS, _LONGEST_TITLE = 6, 250, 34


class Facet(NamedTuple):
    """Cells that share a panel, each with the marker that tells its setting from the others'."""

    title: str
    markers: dict[Cell, str]


def facets(cells: Sequence[Cell], most: int) -> list[Facet]:
    """Deals the settings out to at most `most` panels, so that few lines share one."""
    settings = list(dict.fromkeys(cell.setting for cell in cells))
    count = min(most, len(settings), math.ceil(len(cells) / _LINES_IN_A_PANEL))
    if len(settings) <= most and len(cells) > 2 * len(settings):
        count = len(settings)
    result: list[Facet] = []
    for part in np.array_split(np.arange(len(settings)), count):
        markers = {settings[i]: _MARKERS[i % len(_MARKERS)] for i in part}
        if count == len(settings):
            title, markers = settings[part[0]], dict.fromkeys(markers, "")
            if max(map(len, settings)) > _LONGEST_TITLE:  # the legend spells it out
                title = f"setting {len(result) + 1}"
        else:
            title = f"part {len(result) + 1} of {count}" if count > 1 else ""
        result.append(Facet(title, {c: markers[c.setting] for c in cells if c.setting in markers}))
    return result


def legend(facets: Sequence[Facet], ends: bool = True) -> dict[str, dict[str, Any]]:
    cells = [cell for facet in facets for cell in facet.markers]
    entries: dict[str, dict[str, Any]] = {
        norm: {"color": colour(norm)} for norm in sorted({cell.norm for cell in cells}, key=rank)
    }
    for facet in facets:
        prefix = f"{facet.title}: " if facet.title else ""
        for cell, marker in facet.markers.items():
            if cell.setting != facet.title and cell.setting:
                entries[prefix + cell.setting] = {"color": GREY, "marker": marker, "linestyle": ""}
    for state, marker in _ENDS.items():
        if ends and any(cell.runs_that_are(state) for cell in cells):
            entries[f"{state} run"] = {"color": GREY, "marker": marker, "linewidth": 0.8}
    return entries


def by_round(axes: Axes, facet: Facet, values: Values, log: bool = False, **line: Any) -> None:
    """The finished seeds' mean and range. Each other run is a thin line with a mark at its end."""

    def alone(state: str) -> None:
        for cell, marker in facet.markers.items():
            for run in cell.runs_that_are(state):
                if len(curve := _coarse(values(run).dropna().to_frame())):
                    axes.plot(curve, **_pen(cell, marker, len(curve)) | line, linewidth=0.8)
                    axes.plot(curve.tail(1), marker=_ENDS[state], color=colour(cell.norm), ms=8)

    for cell, marker in facet.markers.items():
        seeds = _coarse(_side_by_side(values, cell.runs_that_are("finished")))
        if len(seeds):
            _band(axes, seeds.index, seeds, _pen(cell, marker, len(seeds)) | line)
    alone("unfinished")
    if log and axes.lines:
        _style.logarithmic(axes)
        axes.set_ylim(axes.get_ylim())  # a run that blows up must not flatten the rest
    alone("diverged")
    if log and axes.get_autoscaley_on():
        _style.logarithmic(axes)
    axes.xaxis.set_major_locator(ticker.MaxNLocator(5, integer=True, min_n_ticks=1))


def by_layer(
    axes: Axes, facet: Facet, values: Values, log: bool = False, filled: Values | None = None
) -> None:
    """The seeds' mean and range in each layer. A point is hollow where `filled` is false."""
    tables = {cell: _side_by_side(values, healthiest(cell)) for cell in facet.markers}
    layers = list(dict.fromkeys(layer for table in tables.values() for layer in table.index))
    for cell, seeds in tables.items():
        if len(seeds):
            seeds = seeds.loc[[layer for layer in layers if layer in seeds.index]]
            x = np.array([layers.index(layer) for layer in seeds.index])
            pen: dict[str, Any] = {"color": colour(cell.norm), "marker": facet.markers[cell] or "o"}
            _band(axes, x, seeds, pen | {"linewidth": 1})
            if filled:
                hollow = ~filled(healthiest(cell)[0]).reindex(seeds.index, fill_value=False)
                y = seeds.mean(axis=1)[hollow]
                axes.plot(x[hollow], y, **pen, linestyle="", markerfacecolor="white")
    if log:
        _style.logarithmic(axes)
    _style.name_ticks(axes.xaxis, list(map(printable, layers)), most=8, length=12)
    for label in axes.get_xticklabels():
        label.set(rotation=30, horizontalalignment="right", rotation_mode="anchor")


def healthiest(cell: Cell) -> list[Run]:
    return cell.runs_that_are("finished") or cell.runs_that_are("unfinished") or cell.runs


def _side_by_side(values: Values, runs: Sequence[Run]) -> pd.DataFrame:
    columns = [series for run in runs if len(series := values(run).dropna())]
    return pd.concat(columns, axis=1, sort=False) if columns else pd.DataFrame()


def _coarse(curves: pd.DataFrame) -> pd.DataFrame:
    """Averages neighbouring rounds of a long curve, which has more points than pixels."""
    curves = curves.sort_index()
    if len(curves) <= _POINTS:
        return curves
    bins = np.arange(len(curves)) // math.ceil(len(curves) / _POINTS)
    return curves.groupby(bins).mean().set_axis(curves.index.to_series().groupby(bins).mean())


def _pen(cell: Cell, marker: str, points: int) -> dict[str, Any]:
    marker = marker or ("." if points <= 7 else "")  # a few points should not pass for a curve
    return {"color": colour(cell.norm), "marker": marker, "markevery": math.ceil(points / 7)}


def _band(axes: Axes, x: Any, seeds: pd.DataFrame, pen: dict[str, Any]) -> None:
    y = seeds.to_numpy(float)
    axes.plot(x, np.nanmean(y, 1), **pen)
    if y.shape[1] > 1:
        low, high = np.nanmin(y, 1), np.nanmax(y, 1)
        axes.fill_between(x, low, high, color=pen["color"], alpha=0.15, linewidth=0)
