"""Reads from a model's traced program what Python cannot see.

A layer is scale-invariant only if its output goes into a norm and nowhere else: in
`x + f(LayerNorm(x))`, the layer that gave `x` is not. And a layer under `scan` runs more often than
it is called. So the values of interest are marked while the model is traced, and the marks are then
followed in its jaxpr.
"""

import collections
from collections.abc import Hashable, Iterator
from typing import NamedTuple

import jax
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn

from normfed.adapters.variables import Path

_LOOPS_AND_BRANCHES = ("scan", "while", "cond")


class Runs(NamedTuple):
    """How a value is computed in one pass.

    Attributes:
      times: how often.
      is_plain: whether never in a loop, in a branch or vectorized.
    """

    times: int = 0
    is_plain: bool = True


class Marks:
    """The marks of one trace. A mark is an identity function that carries a name into the jaxpr."""

    def __init__(self) -> None:
        self._layers: dict[str, Path] = {}
        self._norms: dict[str, Path] = {}
        self._counted: dict[str, tuple[Hashable, int]] = {}

    def layer_output(self, path: Path, y: jax.Array) -> jax.Array:
        self._layers[f"output of {path}"] = path
        return checkpoint_name(y, f"output of {path}")

    def norm_input(self, path: Path, x: jax.Array) -> jax.Array:
        self._norms[f"input of {path}"] = path
        return checkpoint_name(x, f"input of {path}")

    def count(self, label: Hashable, value: jax.Array) -> None:
        """Marks a value for `runs`. This is no use of the value."""
        name = f"count {len(self._counted)}"
        self._counted[name] = label, value.ndim
        checkpoint_name(value, name)

    def normalized_by(self, jaxpr: Jaxpr) -> dict[Path, Path]:
        """For each marked layer whose outputs are used by one marked norm alone, that norm."""
        users = collections.defaultdict(set)
        for part, _ in _parts(jaxpr):
            for mark, user in _uses(part):
                if mark in self._layers and user not in self._counted:
                    users[self._layers[mark]].add(user)
        only_users = {layer: names.pop() for layer, names in users.items() if len(names) == 1}
        return {layer: self._norms[u] for layer, u in only_users.items() if u in self._norms}

    def runs(self, jaxpr: Jaxpr) -> dict[Hashable, Runs]:
        """How the values with each label of `count` are computed."""
        found: dict[Hashable, Runs] = collections.defaultdict(Runs)
        for part, (times, is_plain) in _parts(jaxpr):
            for equation in part.eqns:
                if (name := _mark(equation)) and name in self._counted:
                    label, ndim = self._counted[name]
                    is_mapped = getattr(equation.outvars[0].aval, "ndim", ndim) != ndim
                    before = found[label]
                    found[label] = Runs(
                        before.times + times, before.is_plain and is_plain and not is_mapped
                    )
        return found


def _parts(jaxpr: Jaxpr, runs: Runs = Runs(1)) -> Iterator[tuple[Jaxpr, Runs]]:  # noqa: B008
    """Yields the jaxpr and all those inside it, such as the body of a `remat` or a `scan`."""
    yield jaxpr, runs
    for equation in jaxpr.eqns:
        name = equation.primitive.name
        times = runs.times * (equation.params["length"] if name == "scan" else 1)
        inside = Runs(times, runs.is_plain and name not in _LOOPS_AND_BRANCHES)
        for parameter in jax.tree.leaves(equation.params):
            if isinstance(inner := getattr(parameter, "jaxpr", parameter), Jaxpr):
                yield from _parts(inner, inside)


def _uses(jaxpr: Jaxpr) -> Iterator[tuple[str, str | None]]:
    """For each use of a marked value, yields its mark and the user's, which may have none."""
    marks = {id(each.outvars[0]): name for each in jaxpr.eqns if (name := _mark(each))}
    for equation in jaxpr.eqns:
        for value in equation.invars:
            if id(value) in marks:
                yield marks[id(value)], _mark(equation)
    for value in jaxpr.outvars:
        if id(value) in marks:
            yield marks[id(value)], None


def _mark(equation: JaxprEqn) -> str | None:
    return equation.params["name"] if equation.primitive.name == "name" else None
