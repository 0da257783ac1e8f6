"""One colour for each norm, in every figure and table."""

OWN_MODEL = "own model"  # stands for the norm of a model that normfed did not build

# From the palettes of Okabe and Ito and of Paul Tol, which were made for colour-blind readers.
COLOURS = {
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
GREY = "#777777"


def colour(norm: str) -> str:
    return COLOURS.get(norm, GREY)
