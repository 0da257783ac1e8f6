"""The scales of axes, and the labels of their ticks."""

import math

import numpy as np
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis


def log_scale_if_wide(axes: Axes) -> None:
    """Makes the y axis logarithmic if the values drawn so far span more than a factor of 20."""
    low, high = axes.dataLim.minposy, axes.dataLim.y1
    if np.isfinite([low, high]).all() and high > 20 * low:
        axes.set_yscale("log", nonpositive="mask")
        plain_ticks(axes.yaxis, (1.0,) if high > 200 * low else (1.0, 3.0))


def swept_ticks(axes: Axes, names: dict[float, str]) -> None:
    """Puts the x ticks at swept values, on a logarithmic axis if that spaces them more evenly."""
    values = np.array(sorted(names))
    positive = values[values > 0]
    if values[0] >= 0 and len(positive) > 2:
        gaps, log_gaps = np.diff(positive), np.diff(np.log(positive))
        if log_gaps.max() / log_gaps.min() < gaps.max() / gaps.min():
            # A logarithmic axis has no place for zero, so it is linear up to the next value.
            options = {} if values[0] else {"linthresh": positive[0], "linscale": 0.4}
            axes.set_xscale("symlog" if options else "log", **options)
            axes.xaxis.set_minor_locator(ticker.NullLocator())
    shown = values[:: math.ceil(len(values) / 8)]
    axes.set_xticks(shown, [names[value] for value in shown])


def plain_ticks(axis: Axis, subs: tuple[float, ...] = (1.0,)) -> None:
    """Labels a logarithmic axis with plain numbers, at `subs` times each power of ten.

    matplotlib's own labels are formulas, which our style would show as their source text.
    """
    axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=6))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def name_ticks(axis: Axis, names: list[str], most: int, length: int) -> None:
    """Labels positions 0, 1, ... with at most `most` of these names, cut to `length`."""
    shown = range(0, len(names), max(1, math.ceil(len(names) / most)))
    axis.set_ticks(shown, [shorten(names[i], length) for i in shown])


def shorten(text: str, length: int) -> str:
    """Cuts off the start of a long text, because paths and layer names differ at their end."""
    return text if len(text) <= length else "…" + text[1 - length :]
