import itertools
import math

from matplotlib.colors import to_rgb

from normfed import models
from normfed.plotting.colours import GREY, NORM_COLOURS, in_order, palette


def test_every_built_in_norm_has_its_own_colour():
    assert len(set(palette(models.NORMS).values()) - {GREY}) == len(models.NORMS)


def test_unknown_norms_get_colours_that_are_far_from_all_others():
    new = palette([f"norm{i}" for i in range(8)]).values()
    taken = [GREY, "#ffffff", *NORM_COLOURS.values()]
    pairs = [*itertools.combinations(new, 2), *itertools.product(new, taken)]
    # The closest two of the published palettes' colours set the standard.
    published = itertools.combinations(NORM_COLOURS.values(), 2)
    closest = min(math.dist(to_rgb(a), to_rgb(b)) for a, b in published)
    assert min(math.dist(to_rgb(a), to_rgb(b)) for a, b in pairs) > closest


def test_a_colour_does_not_depend_on_which_listed_norms_are_present():
    together = palette(["mine", "layer", "batch"])
    assert together["layer"] == "#0072b2" and together["mine"] == palette(["mine"])["mine"]


def test_listed_norms_come_first():
    assert in_order(["b", "layer", "a", "none", "b"]) == ["none", "layer", "a", "b"]
