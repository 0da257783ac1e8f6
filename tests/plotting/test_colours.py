import itertools

import numpy as np
import pytest
from matplotlib.colors import to_rgb

from normfed.config import methods
from normfed.plotting.colours import GREY, NORM_COLOURS, assign, in_order, palette

# Machado, Oliveira and Fernandes 2009, for linear RGB. The palette uses other models.
VISIONS = {
    "normal": np.eye(3),
    "protanopia": [[0.152, 1.053, -0.205], [0.115, 0.786, 0.099], [-0.004, -0.048, 1.052]],
    "deuteranopia": [[0.367, 0.861, -0.228], [0.280, 0.673, 0.047], [-0.012, 0.043, 0.969]],
    "tritanopia": [[1.256, -0.077, -0.179], [-0.078, 0.931, 0.148], [0.005, 0.691, 0.304]],
}
TO_XYZ = np.array([[0.4124, 0.3576, 0.1805], [0.2126, 0.7152, 0.0722], [0.0193, 0.1192, 0.9505]])


def lab(colour, vision):
    rgb = np.array(to_rgb(colour))
    linear = np.where(rgb > 0.04045, ((rgb + 0.055) / 1.055) ** 2.4, rgb / 12.92)
    xyz = TO_XYZ @ np.clip(np.array(vision) @ linear, 0, 1) / TO_XYZ.sum(1)
    x, y, z = np.where(xyz > 0.008856, np.cbrt(xyz), 7.787 * xyz + 16 / 116)
    return np.array([116 * y - 16, 500 * (x - y), 200 * (y - z)])


@pytest.mark.parametrize("vision", VISIONS)
@pytest.mark.parametrize(
    "norms",
    [
        ["none", "batch", "layer", "instance", "group", "batch_fixed"],
        ["batch"] * 9,
        ["batch", "batch", "batch", "layer", "group", "mine", "fedwon"],
    ],
)
def test_the_methods_of_a_report_look_different_in_every_kind_of_vision(norms, vision):
    colours = assign({str(i): NORM_COLOURS.get(norm) for i, norm in enumerate(norms)}).values()
    seen = [lab(colour, VISIONS[vision]) for colour in [*colours, "#ffffff"]]
    assert min(np.linalg.norm(a - b) for a, b in itertools.combinations(seen, 2)) > 10


def test_every_built_in_norm_has_its_own_colour():
    assert len(set(palette(methods.REGISTRY["model.norm"]).values()) - {GREY}) == len(
        methods.REGISTRY["model.norm"]
    )


def test_the_usual_norms_keep_their_colours():
    usual = ["none", "batch", "layer", "instance", "group"]
    assert palette(["mine", *usual]).items() > {(norm, NORM_COLOURS[norm]) for norm in usual}


def test_listed_norms_come_first():
    assert in_order(["b", "layer", "a", "none", "b"]) == ["none", "layer", "a", "b"]
