"""Does one client's weight vector grow so long that the others no longer count in the average?

Du et al. 2022 call that obliteration. A client's *relative share* measures it: its share of the
averaged vector, divided by its share of the examples. It is 1 when all vectors are equally long.
"""

from collections.abc import Sequence
from typing import TypedDict

import numpy as np
from matplotlib.axes import Axes

from normfed import data, federated
from normfed.plotting.colours import GREY, palette
from normfed.plotting.sheet import Sheet
from normfed.plotting.style import REFERENCE_LINE, Line
from normfed.plotting.ticks import plain_ticks
from normfed.studies import training

_HIDDEN = ("conv", "dense")
_RATIOS = [1.0, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0]
_BATCH_SIZE, _LEARNING_RATE, _CLIENTS, _EPOCHS = 16, 0.05, 10, 10
_NOTICEABLE = 0.9  # a relative share below this counts as obliteration


class Vectors(TypedDict):
    ratio: float
    clients: list[list[float]]
    degrees_from_average: list[float]


class Numbers(TypedDict):
    vectors: list[Vectors]
    ratios: list[float]
    forced: dict[str, dict[str, list[list[float]]]]  # By norm, client, seed and ratio.
    federated: dict[str, dict[str, list[list[float]]]]  # By norm, measure, seed and round.


def measure(
    norms: Sequence[str] = ("none", "batch", "layer"), rounds: int = 20, seeds: int = 3
) -> Numbers:
    train, test = training.scaled(data.load("digits"))
    return {
        "vectors": [two_vectors(ratio) for ratio in (1, 10)],
        "ratios": _RATIOS,
        "forced": {norm: _forced(norm, train, test, seeds) for norm in norms},
        "federated": {norm: _federated(norm, train, rounds, seeds) for norm in norms},
    }


def two_vectors(ratio: float) -> Vectors:
    """Averages two orthogonal vectors, of which the first is `ratio` times as long."""
    vectors = np.diag([ratio, 1.0])
    mean = vectors.mean(0)
    angles = np.degrees(np.arccos(mean / np.linalg.norm(mean)))
    return {"ratio": ratio, "clients": vectors.tolist(), "degrees_from_average": angles.tolist()}


def _forced(norm: str, train: data.Split, test: data.Split, seeds: int) -> dict[str, list]:
    """Two clients learn five classes each, and the first one's W is stretched before averaging.

    Returns the average's accuracy on each client's classes, by seed and ratio.
    """
    model, accuracy = training.Net(norm), np.zeros((2, seeds, len(_RATIOS)))
    for seed in range(seeds):
        start, clients = training.initialize(model, seed, train.x[:1]), []
        for own in np.flatnonzero(train.y < 5), np.flatnonzero(train.y >= 5):
            order = own[training.batches(seed, len(own), _BATCH_SIZE, steps=200)]
            clients.append(training.sgd(model, start, train, order, _LEARNING_RATE)[0])
        for i, ratio in enumerate(_RATIOS):
            mean = training.average(training.rescale(clients[0], _HIDDEN, ratio), clients[1])
            # The running statistics do not fit the stretched weights. Batch statistics keep that
            # separate error out of the measurement.
            hits = np.asarray(training.correct(model, mean, test, batch_statistics=True))
            accuracy[:, seed, i] = hits[test.y < 5].mean(), hits[test.y >= 5].mean()
    return {"stretched_client": accuracy[0].tolist(), "other_client": accuracy[1].tolist()}


def _federated(norm: str, train: data.Split, rounds: int, seeds: int) -> dict[str, list]:
    """Runs FedAvg on clients with two classes each. Returns `imbalance` by seed and round."""
    model = training.Net(norm)
    starts = [training.initialize(model, seed, train.x[:1]) for seed in range(seeds)]
    adapted = federated.adapt(model, starts[0], train.x.shape[1:])
    federation = federated.Federation(adapted, federated.Algorithm(_LEARNING_RATE))
    rows = []
    for seed, start in enumerate(starts):
        clients = data.partition(
            train, "classes", num_clients=_CLIENTS, examples_per_class=64, seed=seed
        )
        population = federation.populate(
            train.x,
            train.y,
            clients,
            batch_size=_BATCH_SIZE,
            epochs=_EPOCHS,
            seed=seed,
            last_batch="short",
        )
        state = federation.init(start)
        for _ in range(rounds):
            state, report = federation.round(state, population)
            rows.append(imbalance(report.diagnostics, report.sizes))
    return {k: np.reshape([row[k] for row in rows], (seeds, rounds)).tolist() for k in rows[0]}


def imbalance(measured: dict[str, dict[str, np.ndarray]], sizes: np.ndarray) -> dict[str, float]:
    """Returns how unequal the clients of one round are, in the hidden layer where that is worst.

    `norm_ratio` is the largest client's |W| over the smallest one's. `weight_share` and
    `update_share` are the smallest relative share of the averaged weights and update.
    """
    norms, weights, updates = (
        np.array([measured[metric][layer] for layer in _HIDDEN])
        for metric in ("weight_norm", "weight_share", "update_share")
    )
    share_of_examples = sizes / sizes.sum()
    return {
        "norm_ratio": float((norms.max(1) / norms.min(1)).max()),
        "weight_share": float((weights / share_of_examples).min()),
        "update_share": float((updates / share_of_examples).min()),
    }


def draw(numbers: Numbers) -> Sheet:
    colours = palette(numbers["forced"])
    legend: dict[str, Line] = {norm: {"color": colour} for norm, colour in colours.items()}
    legend["on the stretched client's classes"] = {"color": GREY, "linestyle": "--"}
    sheet = Sheet(6, 3, legend, size=(3.5, 2.9))
    for picture in numbers["vectors"]:
        degrees = picture["degrees_from_average"][0]
        title = f"|W₁| / |W₂| = {picture['ratio']}\nthe average is {degrees:.0f}° from W₁"
        _draw_vectors(sheet.panel(title, "first weight", "second weight"), picture)

    title = "Forced: one client's W is stretched\naccuracy on the other's classes"
    axes = sheet.panel(title, "stretch", "accuracy of the average (%)")
    for norm, result in numbers["forced"].items():
        _band(axes, numbers["ratios"], 100 * np.array(result["other_client"]), colours[norm])
        stretched = 100 * np.mean(result["stretched_client"], 0)
        axes.semilogx(numbers["ratios"], stretched, "--", color=colours[norm], linewidth=1)
    plain_ticks(axes.xaxis, (1.0, 3.0))

    for key, title, unit in [
        ("norm_ratio", "how far the clients' |W| differ", "largest / smallest"),
        ("weight_share", "share of the averaged weights", "smallest relative share"),
        ("update_share", "share of the averaged update", "smallest relative share"),
    ]:
        axes = sheet.panel(f"Measured in FedAvg:\n{title}", "round", unit)
        for norm, result in numbers["federated"].items():
            _band(axes, 1 + np.arange(len(result[key][0])), np.array(result[key]), colours[norm])
        axes.axhline(1, **REFERENCE_LINE)
        axes.locator_params(axis="x", integer=True)
    return sheet


def _draw_vectors(axes: Axes, picture: Vectors) -> None:
    first, second = np.array(picture["clients"])
    for name, tip in {"W₁": first, "W₂": second, "average": (first + second) / 2}.items():
        shade = "#aa4499" if name == "average" else GREY
        arrow = {"arrowstyle": "-|>", "color": shade, "lw": 1.6, "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", tip, (0, 0), arrowprops=arrow)
        axes.annotate(name, tip, (2, 4), textcoords="offset points", color=shade)
    span = picture["ratio"] * np.array([-0.15, 1.2])
    axes.set(xlim=span * 1.35, ylim=span, aspect="equal")
    axes.grid(False)


def _band(axes: Axes, x: Sequence[float] | np.ndarray, seeds: np.ndarray, colour: str) -> None:
    axes.plot(x, seeds.mean(0), color=colour)
    axes.fill_between(x, seeds.min(0), seeds.max(0), facecolor=colour, alpha=0.15)


def findings(numbers: Numbers) -> list[str]:
    picture, ten = numbers["vectors"][-1], numbers["ratios"].index(10)
    near, far = picture["degrees_from_average"]
    lines = [
        f"If one of two orthogonal vectors is {picture['ratio']} times as long as the other, their "
        f"average lies {near:.1f} degrees from the long one and {far:.1f} from the short one.",
        "Two clients learn five digits each. This is the averaged model's accuracy on one client's "
        "classes, before and after the other client's W is stretched 10 times:",
    ]
    for norm, result in numbers["forced"].items():
        accuracy = np.mean(result["other_client"], 0)
        lines.append(f"- {norm}: {accuracy[0]:.1%}, then {accuracy[ten]:.1%}")
    lines.append(
        f"Next, FedAvg runs with {_CLIENTS} clients and no stretching. A client's relative share "
        "is its share of the average, divided by its share of the examples. In the worst layer, "
        "round and seed:"
    )
    for norm, result in numbers["federated"].items():
        lines.append(
            f"- {norm}: |W| differs by a factor of {np.max(result['norm_ratio']):.3f}; the "
            f"smallest relative share is {np.min(result['weight_share']):.1%} in the weights and "
            f"{np.min(result['update_share']):.1%} in the update"
        )
    hit = [n for n, r in numbers["federated"].items() if np.min(r["weight_share"]) < _NOTICEABLE]
    verdict = f"A relative share of the weights fell below {_NOTICEABLE:.0%}"
    if hit:
        return [*lines, f"{verdict} with: {', '.join(hit)}."]
    return [*lines, f"{verdict} in no run, so the obliteration of the paper did not arise here."]
