"""Lays out a figure as a grid of panels, and saves it."""

import io
import math
from collections.abc import Iterator, Mapping

import numpy as np
from etils import epath
from matplotlib.axes import Axes
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.markers import MarkerStyle
from matplotlib.path import Path
from matplotlib.transforms import Affine2D
from PIL import Image

from normfed.plotting.style import Line
from normfed.workdir import files

_DPI = 160
# A panel's margins, and the height of one line of the legend, in inches.
_LEFT, _RIGHT, _TOP, _LEGEND_LINE = 0.72, 0.16, 0.46, 0.21


class Sheet:
    """A grid of panels above a legend.

    Every panel has a fixed place. That is several times faster than matplotlib's layout engines,
    and it lets the HTML report cut the image into panels and rearrange them for any screen. A sheet
    does not use pyplot, so it needs no display and leaves the user's backend alone.

    Args:
      panels: the number of panels.
      columns: the largest number of panels in a row.
      legend: the entries below the panels, each with the properties of its `Line2D`.
      size: the width and height of one panel with its labels, in inches.
      bottom: how many inches of that height are left for the labels of the x axis.
    """

    def __init__(
        self,
        panels: int,
        columns: int,
        legend: Mapping[str, Line],
        size: tuple[float, float] = (3.5, 2.7),
        bottom: float = 0.5,
    ) -> None:
        self.legend, self._size, self._bottom = legend, size, bottom
        self._columns = min(columns, panels)
        self._panels: list[Axes] = []
        width = self._columns * size[0]
        entry_width = 0.6 + 0.075 * max(map(len, legend), default=0)
        legend_columns = max(1, min(len(legend), int(width / entry_width)))
        lines = math.ceil(len(legend) / legend_columns)
        height = math.ceil(panels / self._columns) * size[1] + _LEGEND_LINE * lines + 0.12
        self.figure = Figure((max(width, entry_width), height), dpi=_DPI)
        self._canvas = FigureCanvasAgg(self.figure)
        if legend:
            handles = [Line2D([], [], **line) for line in legend.values()]
            self.figure.legend(handles, list(legend), loc="lower center", ncols=legend_columns)

    def panel(self, title: str, xlabel: str, ylabel: str, indent: float = 0.0) -> Axes:
        """Adds the next panel. `indent` is more room for the labels of its y ticks, in inches."""
        left = _LEFT + indent
        row, column = divmod(len(self._panels), self._columns)
        (width, height), (sheet_width, sheet_height) = self._size, self.figure.get_size_inches()
        box = (
            (column * width + left) / sheet_width,
            1 - ((row + 1) * height - self._bottom) / sheet_height,
            (width - left - _RIGHT) / sheet_width,
            (height - _TOP - self._bottom) / sheet_height,
        )
        axes = self.figure.add_axes(box, title=title, xlabel=xlabel, ylabel=ylabel)
        axes.xaxis.set_label_coords(0.5, -(self._bottom - 0.22) / (box[3] * sheet_height))
        axes.yaxis.set_label_coords(-(left - 0.19) / (box[2] * sheet_width), 0.5)
        axes.locator_params(nbins=5)
        axes.grid(axis="y")
        axes.set_axisbelow(True)
        self._panels.append(axes)
        return axes

    def render(self) -> dict[str, bytes]:
        """Returns the content of the figure's files, under the suffixes `png` and `pdf`."""
        self._canvas.draw()
        self._image = Image.fromarray(np.asarray(self._canvas.buffer_rgba())).convert("RGB")
        pdf = io.BytesIO()
        self.figure.savefig(pdf, format="pdf", metadata={"CreationDate": None})
        return {"png": _png(self._image), "pdf": pdf.getvalue()}

    def save(self, folder: epath.Path, name: str) -> None:
        """Writes `<name>.png` and `<name>.pdf` in `folder`."""
        for suffix, content in self.render().items():
            files.write(folder / f"{name}.{suffix}", content)

    def panel_images(self) -> Iterator[tuple[str, bytes]]:
        """Yields each panel's alternative text and its own PNG. Call `render` first."""
        width, height = (round(inches * _DPI) for inches in self._size)
        for i, axes in enumerate(self._panels):
            row, column = divmod(i, self._columns)
            box = column * width, row * height, (column + 1) * width, (row + 1) * height
            text = f"{axes.get_title('left')}: {axes.get_ylabel()} by {axes.get_xlabel()}"
            yield text.replace("\n", ", "), _png(self._image.crop(box))


def outline(marker: str) -> str:
    """Converts a matplotlib marker to an SVG path. The page's legends are HTML, so they wrap."""
    style = MarkerStyle(marker)
    commands = {Path.MOVETO: "M", Path.LINETO: "L", Path.CURVE4: "C", Path.CLOSEPOLY: "Z"}
    to_pixels = style.get_transform() + Affine2D().scale(8, -8)
    segments = style.get_path().iter_segments(to_pixels, simplify=False)
    return "".join(
        commands[code] + ("" if code == Path.CLOSEPOLY else " ".join(f"{x:.1f}" for x in points))
        for points, code in segments
    )


def _png(image: Image.Image) -> bytes:
    content = io.BytesIO()
    image.save(content, "png", compress_level=3, dpi=(_DPI, _DPI))
    return content.getvalue()
