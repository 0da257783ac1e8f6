"""Finds the layers whose output goes into a norm and nowhere else.

Only those are scale-invariant: in `x + f(LayerNorm(x))`, the layer that gave `x` is not. Python
cannot see the other uses of a value, but the traced program can. So the values of interest are
marked while the model is traced, and the marks are then followed in its jaxpr.
"""

import collections
from collections.abc import Iterator
from typing import Any

import jax
from jax.ad_checkpoint import checkpoint_name

from normfed.federated.variables import Path


class Marks:
    """The marks of one trace. A mark is an identity function that carries a name into the jaxpr."""

    def __init__(self) -> None:
        self._layers: dict[str, Path] = {}
        self._norms: dict[str, Path] = {}

    def layer_output(self, path: Path, y: jax.Array) -> jax.Array:
        self._layers[f"output of {path}"] = path
        return checkpoint_name(y, f"output of {path}")

    def norm_input(self, path: Path, x: jax.Array) -> jax.Array:
        self._norms[f"input of {path}"] = path
        return checkpoint_name(x, f"input of {path}")

    def normalized_by(self, jaxpr: Any) -> dict[Path, Path]:
        """For each marked layer whose outputs are used by one marked norm alone, that norm."""
        users = collections.defaultdict(set)
        for mark, user in _uses(jaxpr):
            if mark in self._layers:
                users[self._layers[mark]].add(user)
        only_users = {layer: names.pop() for layer, names in users.items() if len(names) == 1}
        return {layer: self._norms[u] for layer, u in only_users.items() if u in self._norms}


def _uses(jaxpr: Any) -> Iterator[tuple[str, str | None]]:
    """For each use of a marked value, yields its mark and the user's, which may have none."""
    marks = {id(each.outvars[0]): name for each in jaxpr.eqns if (name := _mark(each))}
    for equation in jaxpr.eqns:
        for value in equation.invars:
            if id(value) in marks:
                yield marks[id(value)], _mark(equation)
        for parameter in jax.tree.leaves(equation.params):  # Such as the body of an `nn.remat`.
            if hasattr(inner := getattr(parameter, "jaxpr", parameter), "eqns"):
                yield from _uses(inner)
    for value in jaxpr.outvars:
        if id(value) in marks:
            yield marks[id(value)], None


def _mark(equation: Any) -> str | None:
    return equation.params["name"] if equation.primitive.name == "name" else None
