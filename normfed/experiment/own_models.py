"""Scores a run in which every client has trained a model of its own.

No model serves all clients there. A score on data that belongs to none of them, such as the whole
test split, is therefore the mean of their models' scores. It says what a client's model is worth
beyond its own data, and compares with the score of a global model on the same examples.
"""

import math
import statistics
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import TypeVar

import numpy as np

from normfed import federated

T = TypeVar("T")
Scores = Mapping[str, float | None]

_MOST_MODELS = 20  # Each takes a pass over all the examples.


def sample(clients: Sequence[T], seed: int) -> list[T]:
    """The clients whose models are scored, of those that have trained."""
    order = np.random.default_rng([seed, *b"own_models"]).permutation(len(clients))
    return [clients[i] for i in order[:_MOST_MODELS]]


def mean(rows: Iterable[Scores]) -> dict[str, float]:
    """A model whose score is not defined leaves the mean undefined."""
    by_name: dict[str, list[float]] = {}
    for row in rows:
        for name, value in row.items():
            by_name.setdefault(name, []).append(math.nan if value is None else float(value))
    return {name: statistics.fmean(values) for name, values in by_name.items()}


def states(
    federation: federated.Federation, state: federated.State, seed: int
) -> Iterator[federated.State]:
    """The state itself, or if clients train alone one for each model that is scored."""
    if not federation.algorithm.local or not state.clients:
        return iter([state])
    return (federation.with_model_of(state, i) for i in sample(sorted(state.clients), seed))


def scores(
    score: Callable[[federated.State], Scores],
    federation: federated.Federation,
    state: federated.State,
    seed: int,
) -> Scores:
    """What `score` gives for the state's global model, or the mean over the clients' own."""
    found = mean(map(score, states(federation, state, seed)))
    return {name: value if math.isfinite(value) else None for name, value in found.items()}
