"""The matplotlib settings of every figure."""

import contextlib
import warnings
from collections.abc import Iterator
from typing import Any, Literal, TypedDict

import matplotlib.style

from normfed.plotting.colours import GREY

Dashes = Literal["-", "--", "-.", ":", ""]


class Line(TypedDict, total=False):
    """The properties of a `Line2D` that the figures use."""

    alpha: float
    color: str
    linestyle: Dashes
    linewidth: float
    marker: str
    markerfacecolor: str
    markersize: float
    markevery: int


# Lines that mark a value to compare with: any, such as the target, and the trivial score.
REFERENCE_LINE = Line(color=GREY, linestyle=":", linewidth=1.0)
TRIVIAL_LINE = Line(color=GREY, linestyle="--", linewidth=0.7)

_STYLE: dict[Any, Any] = {
    "axes.edgecolor": "#555555",
    "axes.formatter.useoffset": False,
    "axes.spines.right": False,
    "axes.spines.top": False,
    "axes.titlelocation": "left",
    "axes.titlesize": 9.5,
    "axes.titley": 1.0,  # placing titles automatically takes longer than drawing the panel
    "font.size": 9,
    "grid.color": "#e8e8e8",
    "legend.frameon": False,
    "lines.linewidth": 1.6,
    "lines.markersize": 4.5,
    "pdf.fonttype": 42,  # embeds TrueType fonts, since publishers refuse the default, Type 3
    "text.parse_math": False,  # a dollar sign in a user's name must not start a formula
    "xtick.labelsize": 8,
    "ytick.labelsize": 8,
}
# Newer matplotlib draws a missing letter with a fallback font, which takes seconds to embed in
# each PDF and still shows only a box.
if "font.enable_last_resort" in matplotlib.rcParams:
    _STYLE["font.enable_last_resort"] = False


@contextlib.contextmanager
def styled() -> Iterator[None]:
    """Replaces the user's matplotlib settings with ours, and restores theirs afterwards."""
    with matplotlib.style.context(["default", _STYLE]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing from")
        yield
