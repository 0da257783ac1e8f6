"""A norm makes the output independent of the scale of the preceding layer's weights W.

This study checks that, and shows what becomes of |W| in training.
"""

import functools
from collections.abc import Sequence
from typing import TypedDict

import jax
import jax.numpy as jnp
import numpy as np
import optax
from tabulate import tabulate

from normfed import data, diagnostics
from normfed.plotting.colours import GREY, palette
from normfed.plotting.sheet import Sheet
from normfed.plotting.style import REFERENCE_LINE, Dashes, Line
from normfed.plotting.ticks import plain_ticks
from normfed.studies import training
from normfed.studies.training import Variables

# Every norm follows the convolution, whereas instance norm is left out after the dense layer.
_LAYER = "conv"
_FACTORS = [10 ** (exponent / 2) for exponent in range(-8, 7)]
_STARTS = [0.01, 0.1, 1.0, 10.0]
_BATCH_SIZE, _LEARNING_RATE = 32, 0.05
# The norms' lines lie on top of each other. Different dashes keep every colour visible.
_DASHES: dict[str, Dashes] = {
    "none": "-",
    "batch": "-",
    "layer": "--",
    "group": "-.",
    "instance": ":",
}


class Growth(TypedDict):
    weight_norm: list[float]
    growth_inner: float
    growth_square: float
    mean_absolute_cosine: float


class OfNorm(TypedDict):
    output_change: list[float]  # By factor.
    gradient_ratio: list[float]
    output_change_when_negated: float
    training: list[Growth]  # By starting scale.


class Numbers(TypedDict):
    factors: list[float]
    starting_scales: list[float]
    steps: int
    norms: dict[str, OfNorm]


def measure(norms: Sequence[str] = tuple(_DASHES), steps: int = 1000) -> Numbers:
    train, _ = training.scaled(data.load("digits"))
    order = training.batches(0, len(train.y), _BATCH_SIZE, steps)
    x, y = train.x[order[0]], train.y[order[0]]
    results: dict[str, OfNorm] = {}
    for norm in norms:
        model = training.Net(norm)
        variables = training.initialize(model, 0, x)
        change, gradient = np.array(
            [effect_of_scaling(model, variables, x, y, a) for a in _FACTORS]
        ).T
        results[norm] = {
            "output_change": change.tolist(),
            "gradient_ratio": gradient.tolist(),
            "output_change_when_negated": float(effect_of_scaling(model, variables, x, y, -1.0)[0]),
            "training": [_train(model, variables, train, order, scale) for scale in _STARTS],
        }
    return {"factors": _FACTORS, "starting_scales": _STARTS, "steps": steps, "norms": results}


@functools.partial(jax.jit, static_argnums=0)
def effect_of_scaling(
    model: training.Net, variables: Variables, x: jax.Array, y: jax.Array, factor: float
) -> tuple[jax.Array, jax.Array]:
    """Scales W by `factor`.

    Returns the relative change of the logits, and the factor by which the gradient's norm changes.
    """

    def at(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
        params = training.rescale(variables, (_LAYER,), factor)["params"]
        gradient, (logits, _) = jax.grad(training.loss, has_aux=True)(
            params, model, variables, x, y
        )
        return logits, optax.tree.norm(gradient[_LAYER])

    (before, after), lengths = jax.lax.map(at, jnp.array([1, factor]))
    return jnp.linalg.norm(after - before) / jnp.linalg.norm(before), lengths[1] / lengths[0]


def _watch(params: Variables, gradient: Variables, update: Variables) -> dict[str, jax.Array]:
    terms = diagnostics.step_terms(params[_LAYER], gradient[_LAYER], update[_LAYER])
    return terms | {"weight_norm": optax.tree.norm(params[_LAYER])}


def _train(
    model: training.Net, variables: Variables, train: data.Split, order: np.ndarray, scale: float
) -> Growth:
    start = training.rescale(variables, (_LAYER,), scale)
    end, steps = training.sgd(model, start, train, order, _LEARNING_RATE, watch=_watch)
    last = float(optax.tree.norm(end["params"][_LAYER]))
    return {
        "weight_norm": [*steps["weight_norm"].tolist(), last],
        "growth_inner": float(np.sum(steps["growth_inner"].tolist())),
        "growth_square": float(np.sum(steps["growth_square"].tolist())),
        "mean_absolute_cosine": float(np.abs(steps["gradient_cosine"]).mean()),
    }


def draw(numbers: Numbers) -> Sheet:
    results, factors, starts = numbers["norms"], numbers["factors"], numbers["starting_scales"]
    styles: dict[str, Line] = {
        n: {"color": colour, "linestyle": _DASHES[n]} for n, colour in palette(results).items()
    }
    sheet = Sheet(
        4, 2, styles | {"1 / a": REFERENCE_LINE | {"linewidth": 5, "alpha": 0.4}}, size=(4.2, 3.0)
    )

    output = sheet.panel("The logits, when W is scaled", "factor a", "relative change at aW")
    gradient = sheet.panel("The gradient, when W is scaled", "factor a", "norm at aW / norm at W")
    growth = sheet.panel("Plain SGD from four starting scales", "step + 1", "|W|")
    cosine = sheet.panel("Angle of W and its gradient", "starting scale", "mean |cosine|")
    gradient.loglog(factors, np.reciprocal(factors), ":", color=GREY, linewidth=5, alpha=0.4)
    others = np.array(factors) != 1  # at a factor of 1 the change is 0, which has no logarithm
    for norm, result in results.items():
        change = np.array(result["output_change"])
        output.loglog(np.array(factors)[others], change[others], **styles[norm])
        gradient.loglog(factors, result["gradient_ratio"], **styles[norm])
        for run in result["training"]:
            growth.loglog(
                1 + np.arange(len(run["weight_norm"])), run["weight_norm"], **styles[norm]
            )
        cosines = [run["mean_absolute_cosine"] for run in result["training"]]
        cosine.loglog(starts, cosines, **styles[norm] | {"marker": "o"})
    for axes in (output, gradient, growth, cosine):
        plain_ticks(axes.xaxis)
        plain_ticks(axes.yaxis)
    return sheet


def findings(numbers: Numbers) -> list[str]:
    factors, starts = numbers["factors"], numbers["starting_scales"]
    ten, small, usual = factors.index(10), factors.index(0.001), starts.index(1)
    header = ["\nnorm", "change\na=10", "change\na=0.001", "change\na=-1", "gradient\na=10"]
    header += [f"|W| spread\nfrom {starts[-1] / starts[0]:g}", "2<W,D>\nsum", "|D|^2\nsum"]
    rows = []
    for norm, result in numbers["norms"].items():
        change, run = result["output_change"], result["training"][usual]
        ends = [each["weight_norm"][-1] for each in result["training"]]
        values = [
            *(change[ten], change[small], result["output_change_when_negated"]),
            *(result["gradient_ratio"][ten], np.max(ends) / np.min(ends)),
            *(run["growth_inner"], run["growth_square"]),
        ]
        rows.append([norm, *values])
    return [
        "The weights W of one convolution are multiplied by a, in a network for the digits. Scale "
        "invariance predicts that the logits do not change, and that a=10 divides the gradient "
        "by 10.",
        *tabulate(rows, header, "plain", floatfmt=".3g", numalign="right").splitlines(),
        "With a norm, the change at a=0.001 comes from the norm's epsilon. The paper claims "
        "invariance for any non-zero a, which a=-1 tests.",
        f"The spread is the largest |W| over the smallest after {numbers['steps']} steps from "
        "different starting scales. The two sums over the steps D add up to the growth of |W|^2 "
        "from the usual starting scale. The orthogonality lemma says that with a norm the first "
        "sum is zero.",
    ]
