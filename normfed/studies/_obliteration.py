"""A long weight vector drowns a short one in their average. Does that happen in training?"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes

from normfed import data, federated
from normfed.report._colours import GREY, colour
from normfed.report._style import RULE, Sheet, plain_ticks
from normfed.studies import _training

_HIDDEN = ("conv", "dense")
_RATIOS = [1.0, 1.5, 2.0, 3.0, 5.0, 10.0, 30.0]
_BATCH_SIZE, _LEARNING_RATE, _CLIENTS, _EPOCHS = 16, 0.05, 10, 10
_NOTICEABLE = 0.9  # a share below this much of its due counts as obliteration


def measure(
    norms: Sequence[str] = ("none", "batch", "layer"), rounds: int = 20, seeds: int = 3
) -> dict[str, Any]:
    train, test = _training.scaled(data.load("digits"))
    return {
        "vectors": [two_vectors(ratio) for ratio in (1, 10)],
        "ratios": _RATIOS,
        "forced": {norm: _forced(norm, train, test, seeds) for norm in norms},
        "federated": {norm: _federated(norm, train, rounds, seeds) for norm in norms},
    }


def two_vectors(ratio: float) -> dict[str, Any]:
    """Two orthogonal vectors, the first `ratio` times as long, and their average."""
    vectors = np.diag([ratio, 1.0])
    mean = vectors.mean(0)
    angles = np.degrees(np.arccos(mean / np.linalg.norm(mean)))
    return {"ratio": ratio, "clients": vectors.tolist(), "degrees_from_average": angles.tolist()}


def _forced(norm: str, train: data.Split, test: data.Split, seeds: int) -> dict[str, list]:
    """Two clients learn five classes each, and the first one's W is stretched before averaging.

    Returns the average's accuracy on each client's classes, by seed and ratio.
    """
    model, accuracy = _training.Net(norm), np.zeros((2, seeds, len(_RATIOS)))
    for seed in range(seeds):
        start, clients = _training.initialize(model, seed, train.x[:1]), []
        for own in np.flatnonzero(train.y < 5), np.flatnonzero(train.y >= 5):
            order = own[_training.batches(seed, len(own), _BATCH_SIZE, steps=200)]
            clients.append(_training.sgd(model, start, train, order, _LEARNING_RATE)[0])
        for i, ratio in enumerate(_RATIOS):
            mean = _training.average(_training.rescale(clients[0], _HIDDEN, ratio), clients[1])
            # Running statistics would not fit the stretched weights, which is another fault.
            hits = np.asarray(_training.correct(model, mean, test, batch_statistics=True))
            accuracy[:, seed, i] = hits[test.y < 5].mean(), hits[test.y >= 5].mean()
    return {"stretched_client": accuracy[0].tolist(), "other_client": accuracy[1].tolist()}


def _federated(norm: str, train: data.Split, rounds: int, seeds: int) -> dict[str, list]:
    """FedAvg on clients with two classes each. Returns `imbalance` by seed and round."""
    model = _training.Net(norm)
    starts = [_training.initialize(model, seed, train.x[:1]) for seed in range(seeds)]
    adapted = federated.adapt(model, starts[0], train.x.shape[1:])
    federation = federated.Federation(adapted, federated.Algorithm(_LEARNING_RATE))
    rows = []
    for seed, start in enumerate(starts):
        clients = data.partition(
            train, "classes", num_clients=_CLIENTS, examples_per_class=64, seed=seed
        )
        population = federation.populate(
            train.x, train.y, clients, batch_size=_BATCH_SIZE, epochs=_EPOCHS, seed=seed
        )
        state = federation.init(start)
        for _ in range(rounds):
            state, report = federation.round(state, population)
            rows.append(imbalance(report.diagnostics, report.sizes))
    return {k: np.reshape([row[k] for row in rows], (seeds, rounds)).tolist() for k in rows[0]}


def imbalance(measured: dict[str, dict[str, np.ndarray]], sizes: np.ndarray) -> dict[str, float]:
    """The worst over the hidden layers: of the clients' ratio of |W|, and of a share by its due."""
    norms, weights, updates = (
        np.array([measured[metric][layer] for layer in _HIDDEN])
        for metric in ("weight_norm", "weight_share", "update_share")
    )
    due = sizes / sizes.sum()
    return {
        "norm_ratio": float((norms.max(1) / norms.min(1)).max()),
        "weight_share": float((weights / due).min()),
        "update_share": float((updates / due).min()),
    }


def draw(numbers: dict[str, Any]) -> Sheet:
    legend: dict[str, Any] = {norm: {"color": colour(norm)} for norm in numbers["forced"]}
    legend["on the stretched client's classes"] = {"color": GREY, "linestyle": "--"}
    sheet = Sheet(6, 3, legend, size=(3.5, 2.9))
    for picture in numbers["vectors"]:
        degrees = picture["degrees_from_average"][0]
        title = f"|W₁| / |W₂| = {picture['ratio']}\nthe average is {degrees:.0f}° from W₁"
        _draw_vectors(sheet.panel(title, "first weight", "second weight"), picture)

    title = "Forced: one client's W is stretched\naccuracy on the other's classes"
    axes = sheet.panel(title, "stretch", "accuracy of the average (%)")
    for norm, result in numbers["forced"].items():
        _band(axes, numbers["ratios"], 100 * np.array(result["other_client"]), norm)
        stretched = 100 * np.mean(result["stretched_client"], 0)
        axes.semilogx(numbers["ratios"], stretched, "--", color=colour(norm), linewidth=1)
    plain_ticks(axes.xaxis, (1.0, 3.0))

    for key, title, unit in [
        ("norm_ratio", "how far the clients' |W| differ", "largest / smallest"),
        ("weight_share", "share of the averaged weights", "smallest share / due"),
        ("update_share", "share of the averaged update", "smallest share / due"),
    ]:
        axes = sheet.panel(f"Measured in FedAvg:\n{title}", "round", unit)
        for norm, result in numbers["federated"].items():
            _band(axes, 1 + np.arange(len(result[key][0])), np.array(result[key]), norm)
        axes.axhline(1, **RULE)
        axes.locator_params(axis="x", integer=True)
    return sheet


def _draw_vectors(axes: Axes, picture: dict[str, Any]) -> None:
    first, second = np.array(picture["clients"])
    for name, tip in {"W₁": first, "W₂": second, "average": (first + second) / 2}.items():
        shade = "#aa4499" if name == "average" else GREY
        arrow = {"arrowstyle": "-|>", "color": shade, "lw": 1.6, "shrinkA": 0, "shrinkB": 0}
        axes.annotate("", tip, (0, 0), arrowprops=arrow)
        axes.annotate(name, tip, (2, 4), textcoords="offset points", color=shade)
    span = picture["ratio"] * np.array([-0.15, 1.2])
    axes.set(xlim=span * 1.35, ylim=span, aspect="equal")
    axes.grid(False)


def _band(axes: Axes, x: Any, seeds: np.ndarray, norm: str) -> None:
    axes.plot(x, seeds.mean(0), color=colour(norm))
    axes.fill_between(x, seeds.min(0), seeds.max(0), facecolor=colour(norm), alpha=0.15)


def describe(numbers: dict[str, Any]) -> list[str]:
    picture, ten = numbers["vectors"][-1], numbers["ratios"].index(10)
    near, far = picture["degrees_from_average"]
    lines = [
        f"Two orthogonal vectors, one {picture['ratio']} times as long: their average lies "
        f"{near:.1f} degrees from it and {far:.1f} from the other.",
        "Forced, on the digits: the average's accuracy on one client's classes, before and after "
        "the other client's W is stretched 10 times:",
    ]
    for norm, result in numbers["forced"].items():
        accuracy = np.mean(result["other_client"], 0)
        lines.append(f"- {norm}: {accuracy[0]:.1%}, then {accuracy[ten]:.1%}")
    lines.append(f"Measured in FedAvg with {_CLIENTS} clients, at the worst layer, round and seed:")
    for norm, result in numbers["federated"].items():
        lines.append(
            f"- {norm}: |W| differs {np.max(result['norm_ratio']):.3f} times; a client keeps "
            f"{np.min(result['weight_share']):.1%} of its due in the weights and "
            f"{np.min(result['update_share']):.1%} in the update"
        )
    hit = [n for n, r in numbers["federated"].items() if np.min(r["weight_share"]) < _NOTICEABLE]
    verdict = f"A share of the weights fell below {_NOTICEABLE:.0%} of its due"
    if hit:
        return [*lines, f"{verdict} with: {', '.join(hit)}."]
    return [*lines, f"{verdict} in no run, so the obliteration of the paper did not arise here."]
