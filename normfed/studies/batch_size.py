"""How noisy batch norm's statistics are in a small batch, and what that does to accuracy."""

from collections.abc import Sequence
from typing import TypedDict

import jax
import numpy as np
import tqdm
from matplotlib.axes import Axes
from tabulate import tabulate

from normfed import data, diagnostics, ops
from normfed.plotting.colours import NORM_COLOURS, palette
from normfed.plotting.sheet import Sheet
from normfed.plotting.style import REFERENCE_LINE, Line
from normfed.plotting.ticks import plain_ticks
from normfed.studies import training

# The learning rate is proportional to the batch size. Its sum over an epoch is then the same for
# every size.
_RATE_PER_EXAMPLE = 0.004
_LAYERS: dict[str, Line] = {
    "dense": {"color": NORM_COLOURS["batch"], "marker": "s"},
    "conv": {"color": NORM_COLOURS["batch"], "marker": "^", "linestyle": "--"},
}


class Numbers(TypedDict):
    batch_sizes: list[int]
    epochs: int
    accuracy: dict[str, list[list[float]]]  # By norm, batch size and seed.
    noise: dict[str, dict[str, list[float]]]  # By layer, statistic and batch size.


def measure(
    sizes: Sequence[int] = (2, 4, 8, 32, 128),  # few, as each one is compiled for each norm
    norms: Sequence[str] = ("batch", "layer", "instance", "group"),
    seeds: int = 3,
    epochs: int = 10,
) -> Numbers:
    train, test = training.scaled(data.load("digits"))

    def trained(norm: str, size: int, seed: int) -> training.Variables:
        model, steps = training.Net(norm), epochs * len(train.y) // size
        start = training.initialize(model, seed, train.x[:1])
        rates = _RATE_PER_EXAMPLE * size * np.linspace(1, 0, steps, endpoint=False)
        order = training.batches(seed, len(train.y), size, steps)
        return training.sgd(model, start, train, order, rates)[0]

    accuracy: dict[str, list] = {norm: [] for norm in norms}
    for norm, size in tqdm.tqdm([(n, s) for n in norms for s in sizes], leave=False, disable=None):
        results = [trained(norm, size, seed) for seed in range(seeds)]
        hits = [training.correct(training.Net(norm), each, test) for each in results]
        accuracy[norm].append(np.mean(hits, axis=1).tolist())

    # The noise is measured in one trained model for all sizes, so that only the sampling differs.
    _, state = training.Net("batch").apply(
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
    """Returns the root-mean-square error of a random batch's mean and standard deviation.

    There is one error for each batch size. Its unit is the standard deviation of all `activations`.
    """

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


def draw(numbers: Numbers) -> Sheet:
    sizes, colours = np.array(numbers["batch_sizes"]), palette(numbers["accuracy"])
    legend: dict[str, Line] = {f"after the {name} layer": style for name, style in _LAYERS.items()}
    legend["1 / √batch size"] = REFERENCE_LINE
    legend |= {norm: {"color": colours[norm], "marker": "o"} for norm in numbers["accuracy"]}
    sheet = Sheet(3, 3, legend, size=(3.5, 3.0))

    def panel(title: str, unit: str) -> Axes:
        axes = sheet.panel(title, "batch size", unit)
        axes.set_xscale("log")
        plain_ticks(axes.xaxis)
        axes.set_xticks(sizes)
        return axes

    for statistic in ("mean", "deviation"):
        axes = panel(f"Noise of a batch's {statistic}", "error (true deviations)")
        for layer, style in _LAYERS.items():
            axes.semilogy(sizes, numbers["noise"][layer][statistic], **style)
        axes.plot(sizes, sizes**-0.5, **REFERENCE_LINE, zorder=3)
        plain_ticks(axes.yaxis, (1.0, 3.0))
    axes = panel("Accuracy, with its range over seeds", "test accuracy (%)")
    for norm, values in numbers["accuracy"].items():
        percent = 100 * np.array(values)
        axes.plot(sizes, percent.mean(1), **legend[norm])
        axes.fill_between(sizes, percent.min(1), percent.max(1), fc=colours[norm], alpha=0.15)
    return sheet


def findings(numbers: Numbers) -> list[str]:
    sizes = numbers["batch_sizes"]
    accuracy = {norm: 100 * np.mean(values, 1) for norm, values in numbers["accuracy"].items()}
    changes = ", ".join(f"{norm} {each[0] - each[-1]:+.1f}" for norm, each in accuracy.items())
    rows = [
        [f"noise, {layer} layer", *(f"{error:.3f}" for error in errors["mean"])]
        for layer, errors in numbers["noise"].items()
    ]
    rows += [[f"accuracy, {n}", *(f"{x:.1f}" for x in each)] for n, each in accuracy.items()]
    table = tabulate(rows, ["batch size", *sizes], "plain", disable_numparse=True)
    return [
        f"The network trains on all the digits for {numbers['epochs']} epochs. Noise is the error "
        "of a batch's mean, in standard deviations of all the data. Accuracy is the mean over "
        "seeds, in percent.",
        *table.splitlines(),
        f"From batch size {sizes[-1]} to {sizes[0]}, the accuracy changes by this many points: "
        f"{changes}.",
    ]
