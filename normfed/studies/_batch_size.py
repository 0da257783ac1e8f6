"""How noisy batch norm's statistics are in a small batch, and what that does to accuracy."""

from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
import tqdm
from matplotlib.axes import Axes

from normfed import data, diagnostics, ops
from normfed.report._colours import colour
from normfed.report._style import RULE, Sheet, plain_ticks
from normfed.studies import _training

_RATE_PER_EXAMPLE = 0.004  # the rate grows with the batch, so every size travels equally far
_LAYERS: dict[str, dict[str, Any]] = {
    "dense": {"color": colour("batch"), "marker": "s"},
    "conv": {"color": colour("batch"), "marker": "^", "linestyle": "--"},
}


def measure(
    sizes: Sequence[int] = (2, 4, 8, 32, 128),  # each size compiles anew for each norm
    norms: Sequence[str] = ("batch", "layer", "instance", "group"),
    seeds: int = 3,
    epochs: int = 10,
) -> dict[str, Any]:
    train, test = _training.scaled(data.load("digits"))

    def trained(norm: str, size: int, seed: int) -> _training.Variables:
        model, steps = _training.Net(norm), epochs * len(train.y) // size
        start = _training.initialize(model, seed, train.x[:1])
        rates = _RATE_PER_EXAMPLE * size * np.linspace(1, 0, steps, endpoint=False)
        order = _training.batches(seed, len(train.y), size, steps)
        return _training.sgd(model, start, train, order, rates)[0]

    accuracy: dict[str, list] = {norm: [] for norm in norms}
    for norm, size in tqdm.tqdm([(n, s) for n in norms for s in sizes], leave=False, disable=None):
        results = [trained(norm, size, seed) for seed in range(seeds)]
        hits = [_training.correct(_training.Net(norm), each, test) for each in results]
        accuracy[norm].append(np.mean(hits, axis=1).tolist())

    # One trained model for all sizes, so that only the sampling differs.
    _, state = _training.Net("batch").apply(
        trained("batch", max(sizes), 0), train.x, train=False, capture_intermediates=True
    )
    outputs = {layer: state["intermediates"][layer]["__call__"][0] for layer in _LAYERS}
    return {
        "batch_sizes": list(sizes),
        "epochs": epochs,
        "accuracy": accuracy,
        "noise": {layer: noise(output, sizes) for layer, output in outputs.items()},
    }


def noise(activations: jax.Array, sizes: Sequence[int], draws: int = 500) -> dict[str, list[float]]:
    """The root-mean-square error of a random batch's mean and deviation, in true deviations."""

    @jax.jit
    def errors(activations: jax.Array, batches: jax.Array) -> jax.Array:
        axes = tuple(range(activations.ndim - 1))
        true = ops.moments(activations, axes)
        return jax.lax.map(
            lambda rows: diagnostics.statistics_gap(ops.moments(activations[rows], axes), true),
            batches,
        )

    rng = np.random.default_rng(0)
    found = [errors(activations, rng.integers(len(activations), size=(draws, n))) for n in sizes]
    means, deviations = np.sqrt(np.square(found).mean(-1)).T.tolist()
    return {"mean": means, "deviation": deviations}


def draw(numbers: dict[str, Any]) -> Sheet:
    sizes = np.array(numbers["batch_sizes"])
    legend: dict[str, Any] = {f"after the {name} layer": pen for name, pen in _LAYERS.items()}
    legend["1 / √batch size"] = RULE
    legend |= {norm: {"color": colour(norm), "marker": "o"} for norm in numbers["accuracy"]}
    sheet = Sheet(3, 3, legend, size=(3.5, 3.0))

    def panel(title: str, unit: str) -> Axes:
        axes = sheet.panel(title, "batch size", unit)
        axes.set_xscale("log")
        plain_ticks(axes.xaxis)
        axes.set_xticks(sizes)
        return axes

    for statistic in ("mean", "deviation"):
        axes = panel(f"Noise of a batch's {statistic}", "error (true deviations)")
        for layer, pen in _LAYERS.items():
            axes.semilogy(sizes, numbers["noise"][layer][statistic], **pen)
        axes.plot(sizes, sizes**-0.5, **RULE, zorder=3)
        plain_ticks(axes.yaxis, (1.0, 3.0))
    axes = panel("Accuracy, with its range over seeds", "test accuracy (%)")
    for norm, values in numbers["accuracy"].items():
        percent = 100 * np.array(values)
        axes.plot(sizes, percent.mean(1), **legend[norm])
        axes.fill_between(sizes, percent.min(1), percent.max(1), fc=colour(norm), alpha=0.15)
    return sheet


def describe(numbers: dict[str, Any]) -> list[str]:
    sizes = numbers["batch_sizes"]

    def row(label: str, values: Any, form: str) -> str:
        return f"{label:<28}" + "".join(f"{value:>7{form}}" for value in values)

    accuracy = {norm: 100 * np.mean(values, 1) for norm, values in numbers["accuracy"].items()}
    changes = ", ".join(f"{norm} {each[0] - each[-1]:+.1f}" for norm, each in accuracy.items())
    return [
        f"Digits, centralized, {numbers['epochs']} epochs. Noise is the error of a batch's mean in "
        "true deviations; accuracy is in percent, the mean over seeds.",
        row("batch size", sizes, "d"),
        *(row(f"noise, {name} layer", n["mean"], ".3f") for name, n in numbers["noise"].items()),
        *(row(f"accuracy, {norm}", values, ".1f") for norm, values in accuracy.items()),
        f"From batch {sizes[-1]} to batch {sizes[0]}, in points: {changes}.",
    ]
