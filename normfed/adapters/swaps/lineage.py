"""Reads from a model's traced program which weight layers each norm follows.

Neither names nor the order of calls can tell: branches interleave, and a layer may be a bare
product. So each value of the jaxpr is given the nearest weight layers that it depends on.
"""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import jax
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.extend.core import Jaxpr, JaxprEqn

from normfed.adapters.variables import Path

_PRODUCTS = {"conv_general_dilated": "conv", "dot_general": "dense"}


class Source(NamedTuple):
    """A weight layer that a value comes from, through no other.

    Attributes:
      kind: "conv", "dense", or "" for an embedding.
      path: the layer's, or None for a product that the model writes out itself.
      is_first: whether it reads the model's input, through no other weight layer.
      rank: the fewest axes that its output has had on the way, as patches become tokens.
      number: its place in the order of computation.
    """

    kind: str
    path: Path | None
    is_first: bool
    rank: int
    number: int


# What a value depends on: sources, and whether on the model's input and on its variables at all.
_Origins = frozenset[Source | str]
_INPUT, _VARIABLES = frozenset({"input"}), frozenset({"variables"})


class Lineage:
    """Marks values while a model is traced, and then follows the marks.

    Attributes:
      before: for each marked norm, the layers that it follows, with the latest last.
    """

    def __init__(self) -> None:
        self._layers: dict[str, tuple[str, Path]] = {}
        self._norms: dict[str, Path] = {}
        self._numbers = itertools.count()
        self.before: dict[Path, tuple[Source, ...]] = {}

    def layer_output(self, path: Path, kind: str, y: jax.Array) -> jax.Array:
        self._layers[f"output of {path}"] = kind, path
        return checkpoint_name(y, f"output of {path}")

    def norm_input(self, path: Path, x: jax.Array) -> jax.Array:
        self._norms[f"input of {path}"] = path
        return checkpoint_name(x, f"input of {path}")

    def follow(self, jaxpr: Jaxpr) -> tuple[Source, ...]:
        """Fills `before`, and returns the layers that the output follows.

        The jaxpr's last argument is the model's input, and the others are its variables.
        """
        outputs = self._evaluate(jaxpr, [*(_VARIABLES for _ in jaxpr.invars[1:]), _INPUT])
        return _nearest(_union(outputs))

    def _evaluate(self, jaxpr: Jaxpr, arguments: Sequence[_Origins]) -> list[_Origins]:
        # A branch's index and a loop's condition come first among an equation's operands.
        known = dict(zip(map(id, jaxpr.invars[::-1]), arguments[::-1], strict=False))
        for equation in jaxpr.eqns:
            operands = [known.get(id(value), frozenset()) for value in equation.invars]
            known |= zip(map(id, equation.outvars), self._step(equation, operands), strict=True)
        return [known.get(id(value), frozenset()) for value in jaxpr.outvars]

    def _step(self, equation: JaxprEqn, operands: Sequence[_Origins]) -> list[_Origins]:
        primitive, count = equation.primitive.name, len(equation.outvars)
        parts = (getattr(each, "jaxpr", each) for each in jax.tree.leaves(equation.params))
        bodies = [part for part in parts if isinstance(part, Jaxpr) and len(part.outvars) == count]
        if bodies and not primitive.startswith(("scatter", "reduce")):  # Theirs combine scalars.
            results = [self._evaluate(body, operands) for body in bodies]
            if primitive == "scan":
                results = [self._evaluate(bodies[0], _next_step(equation, operands, results[0]))]
            return [_union(each) for each in zip(*results, strict=True)]

        origins, mark = _union(operands), equation.params["name"] if primitive == "name" else ""
        sources = _nearest(origins)
        if mark in self._norms:
            earlier = self.before.get(self._norms[mark], ())
            self.before[self._norms[mark]] = _nearest([*earlier, *sources])
        elif mark in self._layers:
            is_first = all(source.is_first for source in sources)  # They are its own products.
            origins = self._source(equation, *self._layers[mark], is_first)
        elif primitive in _PRODUCTS and _VARIABLES in operands and origins >= _INPUT:
            origins = self._source(equation, _PRODUCTS[primitive], None, not sources)
        return [_reduced(origins, getattr(each.aval, "ndim", 0)) for each in equation.outvars]

    def _source(self, equation: JaxprEqn, kind: str, path: Path | None, is_first: bool) -> _Origins:
        rank = getattr(equation.outvars[0].aval, "ndim", 0)
        return _INPUT | {Source(kind, path, is_first, rank, next(self._numbers))}


def _next_step(
    scan: JaxprEqn, operands: Sequence[_Origins], results: Sequence[_Origins]
) -> list[_Origins]:
    """A later step of a loop also gets what the one before it has added to the carry."""
    # Versions of JAX record the carry differently. What is scanned over has one more axis outside.
    body, later = scan.params["jaxpr"], list(operands)
    unscanned, carried = (
        sum(np.ndim(v.aval) == np.ndim(a) for v, a in zip(*pair, strict=True))
        for pair in ((scan.invars, body.in_avals), (scan.outvars, body.out_avals))
    )
    for i in range(carried):
        later[unscanned - carried + i] |= results[i]
    return later


def _reduced(origins: _Origins, rank: int) -> _Origins:
    higher = {each for each in origins if isinstance(each, Source) and each.rank > rank}
    return origins - higher | {each._replace(rank=rank) for each in higher}


def _union(origins: Iterable[_Origins]) -> _Origins:
    return frozenset().union(*origins)


def _nearest(origins: Iterable[Source | str]) -> tuple[Source, ...]:
    """A layer with fewer axes only gates or shifts the others, as in squeeze-and-excitation."""
    sources = {each for each in origins if isinstance(each, Source)}
    rank = max((each.rank for each in sources), default=0)
    return tuple(sorted((each for each in sources if each.rank == rank), key=lambda s: s.number))
