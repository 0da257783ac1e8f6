"""The toy experiment of Du et al.: two clients whose images differ only in their mean value."""

from typing import TypedDict

import flax.linen as nn
import jax
import numpy as np
from tabulate import tabulate

from normfed import data, linen
from normfed.errors import InputError
from normfed.plotting.sheet import Sheet
from normfed.plotting.style import Line
from normfed.plotting.ticks import name_ticks, plain_ticks
from normfed.studies import training
from normfed.studies.training import Variables

SHIFT = 1.0  # added to the second client's pixels, which lie in [-1, 1]

# Each condition is the convolutions' padding, and whether both clients see their examples in the
# same order. Without zero padding and with the same order, the first batch norm cancels the shift
# exactly, so that all later layers get the same input on both clients.
CONDITIONS = {
    "both": ("SAME", False),
    "zero padding": ("SAME", True),
    "own batch order": ("VALID", False),
    "control": ("VALID", True),
}

_LAYERS, _SIDES = (1, 2, 3), {"before": "conv", "after": "norm"}
_BATCH_SIZE, _LEARNING_RATE, _TEST_EXAMPLES, _BINS = 32, 0.05, 1000, 50
_CLIENTS: dict[str, Line] = {
    "client 1": {"color": "#44aa99"},
    f"client 2 (pixels + {SHIFT:g})": {"color": "#aa4499", "linestyle": "--"},
}
_SIDE_STYLES: dict[str, Line] = {
    "before": {"color": "black", "marker": "o", "linestyle": ""},
    "after": {"color": "black", "marker": "o", "linestyle": "", "markerfacecolor": "white"},
}


class Run(TypedDict):
    histograms: dict[str, list[dict[str, list]]]  # By side and layer.
    distance: dict[str, list[float]]  # Likewise.
    accuracy: dict[str, float]


class Condition(TypedDict):
    """The first seed's histograms, and a list over the seeds of a run's other numbers."""

    histograms: dict[str, list[dict[str, list]]]
    distance: dict[str, list[list[float]]]
    accuracy: dict[str, list[float]]


class Numbers(TypedDict):
    image_shape: list[int]
    steps: int
    shift: float
    conditions: dict[str, Condition]


class Toy(nn.Module):
    """Three one-channel convolutions, each followed by batch norm and ReLU, and a classifier."""

    classes: int
    padding: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        for i in _LAYERS:
            x = training.Conv(1, (3, 3), padding=self.padding, name=f"conv{i}")(x)
            x = nn.relu(linen.BatchNorm(not train, momentum=0.9, name=f"norm{i}")(x))
        return nn.Dense(self.classes, name="classifier")(x.reshape(len(x), -1))


def measure(dataset: data.Dataset | None = None, steps: int = 400, seeds: int = 3) -> Numbers:
    dataset = dataset or data.load("digits")
    shape = dataset.train.x.shape[1:]
    if len(shape) != 3 or min(shape[:2]) < 7:
        raise InputError(
            f"two_clients needs images of at least 7x7, not examples of shape {shape}."
        )
    train, test = (
        _sample(split, count)
        for split, count in zip(
            training.scaled(dataset), (steps * _BATCH_SIZE, _TEST_EXAMPLES), strict=True
        )
    )
    conditions: dict[str, Condition] = {}
    for name, (padding, same_order) in CONDITIONS.items():
        model = Toy(dataset.num_classes, padding)
        runs = [_compare(model, train, test, same_order, steps, seed) for seed in range(seeds)]
        conditions[name] = {
            "histograms": runs[0]["histograms"],
            "distance": {side: [run["distance"][side] for run in runs] for side in _SIDES},
            "accuracy": {k: [run["accuracy"][k] for run in runs] for k in runs[0]["accuracy"]},
        }
    return {"image_shape": list(shape), "steps": steps, "shift": SHIFT, "conditions": conditions}


def distance(first: np.ndarray, second: np.ndarray) -> float:
    """Returns the Wasserstein distance of two samples, over their pooled standard deviation."""
    unit = np.sqrt((first.var(dtype=float) + second.var(dtype=float)) / 2)
    return float(np.abs(np.sort(first, None) - np.sort(second, None)).mean() / (unit or 1))


def _sample(split: data.Split, count: int) -> data.Split:
    rows = np.random.default_rng(0).permutation(len(split.y))[:count]
    return data.Split(split.x[rows], split.y[rows])


def _compare(
    model: Toy, train: data.Split, test: data.Split, same_order: bool, steps: int, seed: int
) -> Run:
    """Trains both clients from one start, and looks at each on its own version of the test set."""
    start, clients, tests = training.initialize(model, seed, train.x[:1]), [], []
    for i, shift in enumerate((0, SHIFT)):
        order = training.batches(2 * seed + i * (not same_order), len(train.y), _BATCH_SIZE, steps)
        own = train._replace(x=train.x + shift)
        clients.append(training.sgd(model, start, own, order, _LEARNING_RATE)[0])
        tests.append(test._replace(x=test.x + shift))

    def accuracy(models: list[Variables], batch_statistics: bool = False) -> float:
        pairs = zip(models, tests, strict=True)
        return float(np.mean([training.correct(model, *p, batch_statistics) for p in pairs]))

    outputs = [
        jax.device_get(layer_outputs(model, c, t.x)) for c, t in zip(clients, tests, strict=True)
    ]
    pairs = {
        side: [[each[f"{kind}{i}"]["__call__"][0] for each in outputs] for i in _LAYERS]
        for side, kind in _SIDES.items()
    }
    averaged = [training.average(*clients)] * 2
    return {
        "histograms": {side: [_histograms(*pair) for pair in pairs[side]] for side in pairs},
        "distance": {side: [distance(*pair) for pair in pairs[side]] for side in pairs},
        "accuracy": {
            "own_model": accuracy(clients),
            "averaged_model": accuracy(averaged),
            "averaged_model_own_statistics": accuracy(averaged, batch_statistics=True),
        },
    }


@jax.jit(static_argnums=0)
def layer_outputs(model: Toy, variables: Variables, x: jax.Array) -> Variables:
    """Returns every layer's output in training mode, as the running statistics lag behind."""
    mutable = ["batch_stats", "intermediates"]
    _, state = model.apply(variables, x, train=True, capture_intermediates=True, mutable=mutable)
    return state["intermediates"]


def _histograms(*clients: np.ndarray) -> dict[str, list]:
    low, high = np.quantile(clients, [0.001, 0.999])
    edges = np.histogram_bin_edges(clients, _BINS, (low, high))
    shares = [np.histogram(values, edges)[0] / values.size for values in clients]
    return {"edges": edges.tolist(), "shares": np.array(shares).tolist()}


def draw(numbers: Numbers) -> Sheet:
    conditions = numbers["conditions"]
    legend = _CLIENTS | {f"{side} the norm": style for side, style in _SIDE_STYLES.items()}
    sheet = Sheet(15, 3, legend, size=(3.5, 2.2))
    for name, heading in [("both", "Padding and own order"), ("control", "Control")]:
        for side in _SIDES:
            for i, histogram in zip(_LAYERS, conditions[name]["histograms"][side], strict=True):
                title = f"{heading}\nlayer {i}, {side} the norm"
                axes = sheet.panel(title, "output", "share of outputs")
                for shares, style in zip(histogram["shares"], _CLIENTS.values(), strict=True):
                    axes.stairs(shares, histogram["edges"], linewidth=1.4, **style)
                axes.set_yscale("log")  # the images' background makes one peak that dwarfs the rest
                plain_ticks(axes.yaxis)

    panels = [
        sheet.panel(f"All conditions and seeds\nlayer {i}", "", "distance (deviations)")
        for i in _LAYERS
    ]
    for layer, axes in enumerate(panels):
        for place, result in enumerate(conditions.values()):
            for offset, (side, style) in zip((-0.12, 0.12), _SIDE_STYLES.items(), strict=True):
                values = np.array(result["distance"][side])[:, layer]
                axes.semilogy(np.full(len(values), place + offset), values, **style)
        axes.sharey(panels[0])
        name_ticks(axes.xaxis, [name.replace(" ", "\n", 1) for name in conditions], 4, 20)
    plain_ticks(panels[0].yaxis)
    return sheet


def findings(numbers: Numbers) -> list[str]:
    height, width, _ = numbers["image_shape"]
    header, rows = ["", *(f"{side} {i}" for i in _LAYERS for side in _SIDES)], []
    for name, result in numbers["conditions"].items():
        means = np.mean([result["distance"][side] for side in _SIDES], axis=1)
        rows.append([name, *means.T.ravel()])
    deep, control = (
        np.mean(numbers["conditions"][name]["distance"]["before"], 0)[1:].max()
        for name in ("both", "control")
    )
    own, averaged, remeasured = map(np.mean, numbers["conditions"]["both"]["accuracy"].values())
    return [
        f"Images of {height}x{width} pixels are used for {numbers['steps']} local steps. The "
        "table has the distance between the two clients' outputs before and after each norm, in "
        "standard deviations, as the mean over seeds.",
        *tabulate(rows, header, "plain", floatfmt=".2g", numalign="right").splitlines(),
        f"The paper finds that layers 2 and 3 differ between the clients. Here it is by up to "
        f"{deep:.2g} with zero padding and separate batch orders, and by {control:.2g} in the "
        "control. The control's distance would be zero in exact arithmetic, but training can "
        "amplify float32's rounding errors.",
        f"With zero padding and separate batch orders, the clients' own models score {own:.1%}. "
        f"Their average scores {averaged:.1%} with the averaged statistics, and {remeasured:.1%} "
        "with the statistics of each client's test data.",
    ]
