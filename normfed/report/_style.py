"""How every figure is laid out and saved, in the report and in the studies."""

import contextlib
import io
import math
import warnings
from collections.abc import Iterator, Mapping
from typing import Any

import matplotlib.style
import numpy as np
from etils import epath
from matplotlib import ticker
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from PIL import Image

from normfed.report import _files
from normfed.report._colours import GREY

Legend = Mapping[str, Mapping[str, Any]]  # by label, the properties of a `Line2D`

DPI = 160
RULE: dict[str, Any] = {"color": GREY, "linestyle": ":", "linewidth": 1.0}  # marks a reference

_STYLE: dict[Any, Any] = {
    "axes.edgecolor": "#555555",
    "axes.formatter.useoffset": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,  # to search for a free place takes longer than to draw the panel
    "font.size": 9,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,  # publishers refuse the default, Type 3
    "text.parse_math": False,  # names may hold dollar signs
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
}
_LEFT, _RIGHT, _TOP, _LEGEND_LINE = 0.72, 0.16, 0.46, 0.21  # inches


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Our style, whatever the user's is. Theirs is back afterwards."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield


class Sheet:
    """A grid of panels above a legend.

    The geometry is fixed, which is several times faster than a layout engine and lets the page cut
    the panels apart to flow them at any width. It does without pyplot, and so without a backend.

    Args:
      panels: how many there are.
      columns: how many fit in a row.
      legend: the entries below the panels.
      size: of a panel with its labels, in inches.
      bottom: the inches of that which the labels of the x axis get.
    """

    def __init__(
        self,
        panels: int,
        columns: int,
        legend: Legend,
        size: tuple[float, float] = (3.5, 2.7),
        bottom: float = 0.5,
    ) -> None:
        self.legend, self._size, self._bottom = legend, size, bottom
        self._columns = min(columns, panels)
        self._panels: list[Axes] = []
        width = self._columns * size[0]
        longest = 0.6 + 0.075 * max(map(len, legend), default=0)
        across = max(1, min(len(legend), int(width / longest)))
        lines = math.ceil(len(legend) / across)
        height = math.ceil(panels / self._columns) * size[1] + _LEGEND_LINE * lines + 0.12
        self.figure = Figure((max(width, longest), height), dpi=DPI)
        self._canvas = FigureCanvasAgg(self.figure)
        if legend:
            handles = [Line2D([], [], **line) for line in legend.values()]
            self.figure.legend(handles, list(legend), loc="lower center", ncols=across)

    def panel(self, title: str, xlabel: str, ylabel: str) -> Axes:
        """Adds the next panel."""
        row, column = divmod(len(self._panels), self._columns)
        (width, height), (sheet_width, sheet_height) = self._size, self.figure.get_size_inches()
        box = (
            (column * width + _LEFT) / sheet_width,
            1 - ((row + 1) * height - self._bottom) / sheet_height,
            (width - _LEFT - _RIGHT) / sheet_width,
            (height - _TOP - self._bottom) / sheet_height,
        )
        axes = self.figure.add_axes(box, title=title, xlabel=xlabel, ylabel=ylabel)
        axes.xaxis.set_label_coords(0.5, -(self._bottom - 0.22) / (box[3] * sheet_height))
        axes.yaxis.set_label_coords(-(_LEFT - 0.19) / (box[2] * sheet_width), 0.5)
        axes.locator_params(nbins=5)
        axes.grid(axis="y")
        axes.set_axisbelow(True)
        self._panels.append(axes)
        return axes

    def save(self, folder: epath.Path, name: str) -> None:
        """Writes the PNG and the PDF."""
        self._canvas.draw()
        self._image = Image.fromarray(np.asarray(self._canvas.buffer_rgba())).convert("RGB")
        _files.write(folder / f"{name}.png", _png(self._image))
        pdf = io.BytesIO()
        self.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        _files.write(folder / f"{name}.pdf", pdf.getvalue())

    def tiles(self) -> Iterator[tuple[str, bytes]]:
        """After `save`: each panel's description, and its PNG."""
        width, height = (round(inches * DPI) for inches in self._size)
        for i, axes in enumerate(self._panels):
            row, column = divmod(i, self._columns)
            box = column * width, row * height, (column + 1) * width, (row + 1) * height
            text = f"{axes.get_title('left')}: {axes.get_ylabel()} by {axes.get_xlabel()}"
            yield text.replace("\n", ", "), _png(self._image.crop(box))


def logarithmic(axes: Axes) -> None:
    """Call it after drawing. A narrow range, where a logarithm would show no more, stays linear."""
    low, high = axes.dataLim.minposy, axes.dataLim.y1
    if np.isfinite([low, high]).all() and high > 20 * low:
        axes.set_yscale("log", nonpositive="mask")
        plain_ticks(axes.yaxis, (1.0,) if high > 200 * low else (1.0, 3.0))


def plain_ticks(axis: Axis, subs: tuple[float, ...] = (1.0,)) -> None:
    """For a logarithmic axis, whose usual labels are mathtext."""
    axis.set_major_locator(ticker.LogLocator(subs=subs, numticks=6))
    axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
    axis.set_minor_locator(ticker.NullLocator())


def name_ticks(axis: Axis, names: list[str], most: int, length: int) -> None:
    """Labels positions 0, 1, ... with at most `most` of these names, cut to `length`."""
    shown = range(0, len(names), max(1, math.ceil(len(names) / most)))
    axis.set_ticks(shown, [shorten(names[i], length) for i in shown])


def shorten(text: str, length: int) -> str:
    """Keeps the end, where paths and layer names differ."""
    return text if len(text) <= length else "…" + text[1 - length :]


def _png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "png", compress_level=3, dpi=(DPI, DPI))
    return content.getvalue()
