"""Why standardize at all: gradient descent on two features of very different scale."""

from typing import TypedDict

import numpy as np

from normfed import ops
from normfed.plotting.colours import GREY
from normfed.plotting.sheet import Sheet
from normfed.plotting.style import REFERENCE_LINE, Line
from normfed.plotting.ticks import plain_ticks

# Descent has converged when the loss above its minimum has fallen to this fraction of its start.
TOLERANCE = 1e-6

_COLOURS = {"raw": "#999933", "standardized": "#aa4499"}
_MINIMUM: Line = {"color": "black", "marker": "*", "linestyle": "", "markersize": 9}
_MOST_STEPS = 100_000


class Descent(TypedDict):
    steps: int
    condition_number: float
    learning_rate: float
    hessian: list[list[float]]
    optimum: list[float]
    path: list[list[float]]
    excess_loss: list[float]


def measure(examples: int = 200, seed: int = 0) -> dict[str, Descent]:
    rng = np.random.default_rng(seed)
    x = rng.normal([5, 0.5], [5, 0.5], (examples, 2))
    y = x @ [2, 4] + rng.normal(0, 0.5, examples)
    standardized = np.asarray(ops.standardize(x, ops.moments(x, 0)), float)
    # Centered features cannot fit a mean, so the target is centered too.
    return {"raw": descend(x, y), "standardized": descend(standardized, y - y.mean())}


def descend(x: np.ndarray, y: np.ndarray) -> Descent:
    """Minimizes half the mean squared error from zero, at the best fixed rate for this problem."""
    hessian, optimum = x.T @ x / len(x), np.linalg.lstsq(x, y)[0]
    flattest, steepest = np.linalg.eigvalsh(hessian)
    rate = 2 / (flattest + steepest)
    path, start = [np.zeros(2)], _excess(hessian, optimum)
    while _excess(hessian, path[-1] - optimum) > TOLERANCE * start and len(path) <= _MOST_STEPS:
        path.append(path[-1] - rate * x.T @ (x @ path[-1] - y) / len(x))
    return {
        "steps": len(path) - 1,
        "condition_number": float(steepest / flattest),
        "learning_rate": float(rate),
        "hessian": hessian.tolist(),
        "optimum": optimum.tolist(),
        "path": np.array(path).tolist(),
        "excess_loss": (_excess(hessian, path - optimum) / start).tolist(),
    }


def draw(numbers: dict[str, Descent]) -> Sheet:
    legend: dict[str, Line] = {name: {"color": colour} for name, colour in _COLOURS.items()}
    sheet = Sheet(
        3, 3, legend | {"minimum": _MINIMUM, "converged": REFERENCE_LINE}, size=(3.4, 3.48)
    )
    for name, result in numbers.items():
        title = f"{name.capitalize()} features: {result['steps']} steps"
        axes = sheet.panel(title, "coefficient of x₁", "coefficient of x₂")
        optimum, path = np.array(result["optimum"]), np.array(result["path"])
        # Both axes span the same length, or a round bowl would not look round.
        offsets = 1.15 * np.abs(optimum).max() * np.linspace(-1, 1, 201)
        grid = np.stack(np.meshgrid(offsets, offsets), -1)
        height = np.sqrt(_excess(np.array(result["hessian"]), grid))
        axes.contour(*(grid + optimum).transpose(2, 0, 1), height, 12, colors=GREY, linewidths=0.5)
        axes.plot(*path.T, ".-", color=_COLOURS[name], linewidth=0.5 if len(path) > 20 else 1.6)
        axes.plot(*optimum, **_MINIMUM)
        axes.grid(False)
    axes = sheet.panel("Convergence", "step", "loss above the minimum (start = 1)")
    for name, result in numbers.items():
        axes.semilogy(result["excess_loss"], color=_COLOURS[name])
    axes.axhline(TOLERANCE, **REFERENCE_LINE)
    plain_ticks(axes.yaxis)
    return sheet


def findings(numbers: dict[str, Descent]) -> list[str]:
    return [
        f"Gradient descent runs at each problem's best fixed learning rate, until the loss above "
        f"its minimum has fallen to {TOLERANCE:g} of its initial value:",
        *(
            f"- {name} features: {result['steps']} steps (condition number "
            f"{result['condition_number']:.3g}, learning rate {result['learning_rate']:.3g})"
            for name, result in numbers.items()
        ),
    ]


def _excess(hessian: np.ndarray, offset: np.ndarray) -> np.ndarray:
    """Returns how far the loss lies above its minimum, at this offset from the optimum."""
    return np.einsum("...i,ij,...j", offset, hessian, offset) / 2
