"""A norm makes the layer before it blind to the scale of W. What then becomes of |W|?"""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from normfed import data, diagnostics
from normfed.report._colours import GREY, colour
from normfed.report._style import RULE, Sheet, plain_ticks
from normfed.studies import _training
from normfed.studies._training import Variables

_LAYER = "conv"  # every norm follows it; instance norm is left out after the dense layer
_FACTORS = [10 ** (exponent / 2) for exponent in range(-8, 7)]
_STARTS = [0.01, 0.1, 1.0, 10.0]
_BATCH_SIZE, _LEARNING_RATE = 32, 0.05
# Lines that coincide, as those of the norms do, still show every colour in dashes of their own.
_DASHES = {"none": "-", "batch": "-", "layer": "--", "group": "-.", "instance": ":"}


def measure(norms: Sequence[str] = tuple(_DASHES), steps: int = 1000) -> dict[str, Any]:
    train, _ = _training.scaled(data.load("digits"))
    order = _training.batches(0, len(train.y), _BATCH_SIZE, steps)
    x, y = train.x[order[0]], train.y[order[0]]
    results = {}
    for norm in norms:
        model = _training.Net(norm)
        variables = _training.initialize(model, 0, x)
        change, gradient = np.array([_respond(model, variables, x, y, a) for a in _FACTORS]).T
        results[norm] = {
            "output_change": change.tolist(),
            "gradient_ratio": gradient.tolist(),
            "output_change_when_negated": float(_respond(model, variables, x, y, -1.0)[0]),
            "training": [_train(model, variables, train, order, scale) for scale in _STARTS],
        }
    return {"factors": _FACTORS, "starting_scales": _STARTS, "steps": steps, "norms": results}


@functools.partial(jax.jit, static_argnums=0)
def _respond(
    model: _training.Net, variables: Variables, x: jax.Array, y: jax.Array, factor: float
) -> tuple[jax.Array, jax.Array]:
    """At `factor` times W: the logits' relative change, and the gradient's norm over that at W."""

    def at(factor: jax.Array) -> tuple[jax.Array, jax.Array]:
        params = _training.rescale(variables, (_LAYER,), factor)["params"]
        gradient, (logits, _) = jax.grad(_training.loss, has_aux=True)(
            params, model, variables, x, y
        )
        return logits, optax.tree.norm(gradient[_LAYER])

    (before, after), lengths = jax.lax.map(at, jnp.array([1, factor]))
    return jnp.linalg.norm(after - before) / jnp.linalg.norm(before), lengths[1] / lengths[0]


def _watch(params: Variables, gradient: Variables, update: Variables) -> dict[str, jax.Array]:
    terms = diagnostics.step_terms(params[_LAYER], gradient[_LAYER], update[_LAYER])
    return terms | {"weight_norm": optax.tree.norm(params[_LAYER])}


def _train(
    model: _training.Net, variables: Variables, train: data.Split, order: np.ndarray, scale: float
) -> dict[str, Any]:
    start = _training.rescale(variables, (_LAYER,), scale)
    end, steps = _training.sgd(model, start, train, order, _LEARNING_RATE, watch=_watch)
    last = float(optax.tree.norm(end["params"][_LAYER]))
    return {
        "weight_norm": [*steps["weight_norm"].tolist(), last],
        "growth_inner": float(np.sum(steps["growth_inner"].tolist())),
        "growth_square": float(np.sum(steps["growth_square"].tolist())),
        "mean_absolute_cosine": float(np.abs(steps["gradient_cosine"]).mean()),
    }


def draw(numbers: dict[str, Any]) -> Sheet:
    results, factors, starts = numbers["norms"], numbers["factors"], numbers["starting_scales"]
    pens: dict[str, Any] = {n: {"color": colour(n), "linestyle": _DASHES[n]} for n in results}
    sheet = Sheet(4, 2, pens | {"1 / a": RULE | {"linewidth": 5, "alpha": 0.4}}, size=(4.2, 3.0))

    output = sheet.panel("The logits, when W is scaled", "factor a", "relative change at aW")
    gradient = sheet.panel("The gradient, when W is scaled", "factor a", "norm at aW / norm at W")
    growth = sheet.panel("Plain SGD from four starting scales", "step + 1", "|W|")
    cosine = sheet.panel("Angle of W and its gradient", "starting scale", "mean |cosine|")
    gradient.loglog(factors, np.reciprocal(factors), ":", color=GREY, linewidth=5, alpha=0.4)
    others = np.array(factors) != 1  # there the change is zero by definition
    for norm, result in results.items():
        change = np.array(result["output_change"])
        output.loglog(np.array(factors)[others], change[others], **pens[norm])
        gradient.loglog(factors, result["gradient_ratio"], **pens[norm])
        for run in result["training"]:
            growth.loglog(1 + np.arange(len(run["weight_norm"])), run["weight_norm"], **pens[norm])
        cosines = [run["mean_absolute_cosine"] for run in result["training"]]
        cosine.loglog(starts, cosines, marker="o", **pens[norm])
    for axes in (output, gradient, growth, cosine):
        plain_ticks(axes.xaxis)
        plain_ticks(axes.yaxis)
    return sheet


def describe(numbers: dict[str, Any]) -> list[str]:
    factors, starts = numbers["factors"], numbers["starting_scales"]
    ten, small, usual = factors.index(10), factors.index(0.001), starts.index(1)
    columns = ["change", "change", "change", "gradient", "|W| spread", "2<W,D>", "|D|^2"]
    places = ["a=10", "a=0.001", "a=-1", "a=10", f"from {starts[-1] / starts[0]:g}", "sum", "sum"]
    rows = {"": columns, "norm": places}
    for norm, result in numbers["norms"].items():
        change, run = result["output_change"], result["training"][usual]
        ends = [each["weight_norm"][-1] for each in result["training"]]
        values = [
            *(change[ten], change[small], result["output_change_when_negated"]),
            *(result["gradient_ratio"][ten], np.max(ends) / np.min(ends)),
            *(run["growth_inner"], run["growth_square"]),
        ]
        rows[norm] = [f"{value:.3g}" for value in values]
    return [
        "Digits, one convolution's W times a. Scale invariance predicts no change of the logits, "
        "and 0.1 times the gradient at a=10.",
        *(f"{name:<9}" + "".join(f"{text:>12}" for text in row) for name, row in rows.items()),
        "With a norm, a change at a=0.001 is the work of epsilon. The paper allows any non-zero a; "
        "a=-1 tests that.",
        f"The spread is the largest |W| over the smallest after {numbers['steps']} steps from "
        "different scales. The sums split the growth of |W|^2 from the usual scale: the "
        "orthogonality lemma says that with a norm the first is zero.",
    ]
