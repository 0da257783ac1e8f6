"""Gives each norm its own colour, for use in every figure and table."""

import colorsys
import itertools
from collections.abc import Iterable

import numpy as np

# These come from the palettes of Okabe and Ito and of Paul Tol, which were made for colour-blind
# readers. A norm does not have to be listed here: `palette` finds a colour for any other.
NORM_COLOURS = {
    "none": "#000000",
    "batch": "#d55e00",
    "batch_fixed": "#e69f00",
    "batch_renorm": "#661100",
    "layer": "#0072b2",
    "instance": "#cc79a7",
    "group": "#009e73",
    "rms": "#56b4e9",
    "feature": "#ddcc77",
    "fedwon": "#332288",
    "fedws": "#882255",
}
GREY = "#777777"  # for lines and legend entries that belong to no norm

_LEVELS = range(17, 205, 17)  # of red, green and blue; the extremes would give glaring colours
_LIGHTEST = 0.6  # a thin line with a higher luma is hard to see on white


def palette(norms: Iterable[str]) -> dict[str, str]:
    """Returns a different colour for each norm.

    A norm in `NORM_COLOURS` always has the colour given there. The others take turns, and each gets
    the colour that lies furthest from those in the table and those already given out.
    """
    chosen: dict[str, str] = {}
    for norm in in_order(norms):
        taken = [GREY, *NORM_COLOURS.values(), *chosen.values()]
        chosen[norm] = NORM_COLOURS.get(norm) or _furthest_from(taken)
    return chosen


def in_order(norms: Iterable[str]) -> list[str]:
    """Sorts norms for tables and legends: those of `NORM_COLOURS` first, then the rest by name."""
    distinct = set(norms)
    listed = [norm for norm in NORM_COLOURS if norm in distinct]
    return listed + sorted(distinct - set(listed))


def _furthest_from(taken: list[str]) -> str:
    """Searches a grid of colours. Distances are taken in YIQ, which is closer to sight than RGB."""
    grid = ["#" + bytes(rgb).hex() for rgb in itertools.product(_LEVELS, repeat=3)]
    candidates = [colour for colour in grid if _yiq(colour)[0] <= _LIGHTEST]
    points, others = (np.array([_yiq(colour) for colour in each]) for each in (candidates, taken))
    distances = np.linalg.norm(points[:, None] - others, axis=-1)
    return candidates[distances.min(axis=1).argmax()]


def _yiq(colour: str) -> tuple[float, float, float]:
    red, green, blue = bytes.fromhex(colour[1:])
    return colorsys.rgb_to_yiq(red / 255, green / 255, blue / 255)
