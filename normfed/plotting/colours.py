"""Gives each method its own colour, which a colour-blind reader can tell from the others too."""

import functools
import itertools
from collections.abc import Iterable, Mapping

from coloraide import Color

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

# For methods that have no colour of their own; more of Paul Tol's.
_SPARE = ["#aa3377", "#117733", "#332288", "#e69f00", "#56b4e9", "#999933", "#661100", "#44aa99"]
_LEAST_DISTANCE = 10  # in CIEDE2000, where 2 is a difference that is just visible
_LEVELS = range(0, 205, 51)  # of red, green and blue; higher ones would give glaring colours
_LIGHTEST = 0.5  # A thin line with a higher luminance is hard to see on white.


def assign(wanted: Mapping[str, str | None]) -> dict[str, str]:
    """Returns a colour for each name: the one that it wants, unless that looks like an earlier one.

    The other names get a spare colour, and once none is left the one furthest from all so far.
    """
    chosen: dict[str, str] = {}

    def clearance(colour: str) -> float:
        return min(distance(colour, other) for other in ["#ffffff", *chosen.values()])

    for name, colour in wanted.items():
        if colour and clearance(colour) >= _LEAST_DISTANCE:
            chosen[name] = colour
    for name in wanted:
        if name not in chosen:
            spare = (each for each in _SPARE if clearance(each) >= 1.2 * _LEAST_DISTANCE)
            chosen[name] = next(spare, None) or max(_grid(), key=clearance)
    return {name: chosen[name] for name in wanted}


def palette(norms: Iterable[str]) -> dict[str, str]:
    """Returns a different colour for each norm, if possible the one in `NORM_COLOURS`."""
    return assign({norm: NORM_COLOURS.get(norm) for norm in in_order(norms)})


def in_order(norms: Iterable[str]) -> list[str]:
    """Sorts norms for tables and legends: those of `NORM_COLOURS` first, then the rest by name."""
    distinct = set(norms)
    listed = [norm for norm in NORM_COLOURS if norm in distinct]
    return listed + sorted(distinct - set(listed))


@functools.cache
def distance(a: str, b: str) -> float:
    """The least difference that the colours have in normal vision or with one kind of cone lost."""
    return min(x.delta_e(y, method="2000") for x, y in zip(_seen(a), _seen(b), strict=True))


@functools.cache
def _seen(colour: str) -> list[Color]:
    plain = Color(colour)
    simulated = [plain.filter(kind).clip() for kind in ("protan", "deutan", "tritan")]
    return [each.convert("lab-d65") for each in (plain, *simulated)]


@functools.cache
def _grid() -> list[str]:
    grid = ["#" + bytes(rgb).hex() for rgb in itertools.product(_LEVELS, repeat=3)]
    return [colour for colour in grid if Color(colour).luminance() <= _LIGHTEST]
