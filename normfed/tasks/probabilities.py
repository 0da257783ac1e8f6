"""AUROC, average precision and calibration error, from the logits of classes or of labels.

The first two are no sums over examples, so they cannot be tallied. The devices give each example a
key for each class, and the host sorts those. A key holds log-odds and no probability, since float32
would round all confident predictions to 1, and so tie them.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Int32, Shaped

from normfed.metric import AUPRC, AUROC, CALIBRATION_ERROR, Metric
from normfed.tasks.base import Task, ratio, top_class

METRICS = AUROC, AUPRC, CALIBRATION_ERROR
RANKED = AUROC, AUPRC  # These need the predictions sorted.
BINS = 15
_PADDING = np.iinfo(np.int32).min  # It sorts first, and counts as no positive.

Keys = Sequence[Int32[np.ndarray, "questions batch"]]  # Those of a test set's batches.


class Evidence(NamedTuple):
    """What a batch says about each of several questions, such as "is it of class 3?".

    Attributes:
      keys: they order the examples by the probability of yes. Their lowest bit is the true answer.
      gaps: for each calibration curve and each bin of probability, the number of yeses less the
        sum of the probabilities.
    """

    keys: Int32[Array, "questions batch"]
    gaps: Float[Array, "curves bins"]


def metrics_of(task: Task) -> list[Metric]:
    """Those of the task's metrics that this module can give."""
    return [m for m in task.metrics if m in METRICS and task.labels in ("classes", "flags")]


def can_be_ranked(y: Shaped[np.ndarray, "examples *labels"]) -> bool:
    """Whether AUROC and average precision are defined for these classes or labels."""
    return bool((y != y[:1]).any())


def observe(
    task: Task,
    logits: Float[Array, "batch classes"],
    y: Shaped[Array, "batch *labels"],
    real: Bool[Array, " batch"],
) -> Evidence | None:
    """A label is one question, and so are two classes. Of more, each is set against the rest."""
    if not metrics_of(task) or logits.ndim != 2:
        return None
    logits = logits.astype(jnp.float32)
    if task.labels == "classes" and logits.shape[1] != 2:
        return _one_against_rest(logits, y, real)
    if task.labels == "classes":
        logits = (logits[:, task.positive] - logits[:, 1 - task.positive])[:, None]
        y = (y == task.positive)[:, None]
    return Evidence(_keys(logits, y > 0, real), _gaps(jax.nn.sigmoid(logits), y > 0, real))


def _one_against_rest(
    logits: Float[Array, "batch classes"], y: Int[Array, " batch"], real: Bool[Array, " batch"]
) -> Evidence:
    top, classes = top_class(logits)[:, None], jnp.arange(logits.shape[1])[None]
    shifted = logits - logits.max(-1, keepdims=True)
    odds = -jax.nn.logsumexp(jnp.where(classes == top, -jnp.inf, shifted), -1, keepdims=True)
    # Up to one half, the probability's logarithm orders as finely as the log-odds, and costs less.
    order = jnp.where((classes == top) & (odds > 0), odds, shifted + jax.nn.log_sigmoid(odds))
    keys = _keys(order, classes == y[:, None], real)
    return Evidence(keys, _gaps(jax.nn.sigmoid(odds), top == y[:, None], real))


def _keys(
    order: Float[Array, "batch questions"],
    true: Bool[Array, "batch questions"],
    real: Bool[Array, " batch"],
) -> Int32[Array, "questions batch"]:
    # A float's bits sort as its size does. Giving up the sizes below 1e-19 and above 1e19 frees a
    # bit for the answer, so that the host needs only a plain sort, its fastest.
    bits = jax.lax.bitcast_convert_type(jnp.abs(order), jnp.int32)
    size = jnp.clip(bits - (1 << 29), 0, (1 << 30) - 1)
    keys = jnp.where(real[:, None], 2 * jnp.where(order < 0, -size, size) + true, _PADDING)
    return jax.lax.optimization_barrier(keys).T  # Fused with the transpose, it is not vectorized.


def _gaps(
    probability: Float[Array, "batch curves"],
    true: Bool[Array, "batch curves"],
    real: Bool[Array, " batch"],
) -> Float[Array, "curves bins"]:
    bins = jnp.clip(jnp.ceil(BINS * probability).astype(jnp.int32) - 1, 0, BINS - 1)
    gaps, curves = jnp.where(real[:, None], true - probability, 0), probability.shape[1]
    places = bins + BINS * jnp.arange(curves)[None]
    return jax.ops.segment_sum(gaps.ravel(), places.ravel(), curves * BINS).reshape(curves, BINS)


def score(
    gaps: Float[np.ndarray, "sets curves bins"],
    keys: Sequence[Keys] | None,
    sizes: Int[np.ndarray, " sets"],
) -> dict[str, Float[np.ndarray, " sets"]]:
    """Scores several test sets, from their summed gaps, their batches' keys and their sizes."""
    errors = ratio(np.abs(gaps).sum(2).mean(1), sizes)
    areas = {} if keys is None else _areas(keys, sizes)
    # A logit that is NaN has a key like any other, but shows in the gaps.
    areas = {name: np.where(np.isnan(errors), np.nan, values) for name, values in areas.items()}
    return areas | {CALIBRATION_ERROR.name: errors}


def _areas(
    keys: Sequence[Keys], sizes: Int[np.ndarray, " sets"]
) -> dict[str, Float[np.ndarray, " sets"]]:
    """Each test set's AUROC and average precision.

    Both are means over the questions to which the set holds both answers, or else NaN. The sets lie
    end to end in one array, question by question, so that many take no longer than a large one.
    """
    questions, width = keys[0][0].shape
    stops = np.cumsum(np.repeat([len(batches) * width for batches in keys], questions))
    ordered = np.empty(stops[-1], np.int32)
    for batches, own in zip(
        keys, np.split(ordered, stops[questions - 1 : -1 : questions]), strict=True
    ):
        np.concatenate(batches, axis=1, out=own.reshape(questions, -1)).sort()

    places = np.flatnonzero(np.bitwise_and(ordered, 1, dtype=np.int8, casting="unsafe").view(bool))
    ends = np.searchsorted(places, stops)
    positives, examples = np.diff(ends, prepend=0), np.repeat(sizes, questions)
    # With a positive's own score as the threshold, so many are predicted, and so many rightly.
    predicted = np.repeat(stops, positives) - places
    hits = np.repeat(ends, positives) - np.arange(len(places))
    # The negatives that lie above it count against it in full, and those that tie by half.
    losses = np.subtract(predicted, hits, dtype=float)
    tied, positives_before, negatives = _ties(ordered, places, stops - examples)
    hits[tied] += positives_before
    predicted[tied] += positives_before + negatives
    losses[tied] += negatives / 2

    def mean(values: np.ndarray, count: np.ndarray) -> np.ndarray:
        defined, totals = (positives > 0) & (positives < examples), np.zeros(len(stops))
        totals[positives > 0] = np.add.reduceat(values, (ends - positives)[positives > 0])
        means = np.where(defined, ratio(totals, count), 0).reshape(-1, questions)
        return ratio(means.sum(1), defined.reshape(-1, questions).sum(1))

    return {
        AUROC.name: 1 - mean(losses, positives * (examples - positives)),
        AUPRC.name: mean(hits / predicted, positives),
    }


def _ties(
    ordered: Int32[np.ndarray, " keys"],
    places: Int[np.ndarray, " positives"],
    starts: Int[np.ndarray, " questions"],
) -> tuple[Int[np.ndarray, " tied"], Int[np.ndarray, " tied"], Int[np.ndarray, " tied"]]:
    """Which positives may tie, and how many positives and negatives before each it ties with.

    `places` are those of the positives in `ordered`, and `starts` those of each first example.
    """
    may_tie = ordered[places] == ordered[places - 1] | 1
    may_tie[:-1] |= may_tie[1:]  # This brings in the first of several equal positives.
    tied = np.flatnonzero(may_tie)
    places = places[tied]
    keys, start = ordered[places], starts[np.searchsorted(starts, places, "right") - 1]
    before = np.where(places > start, ordered[places - 1], _PADDING)
    first = np.maximum.accumulate(np.where(before == keys, 0, np.arange(len(tied))))

    # Negatives sort before the positives that they tie with. A bisection finds the first of them.
    heads, negatives = np.flatnonzero(before == keys - 1), np.zeros(len(tied), int)
    low, high = start[heads], places[heads]
    while (low < high).any():
        middle = (low + high) // 2
        is_below = ordered[middle] < before[heads]
        low, high = np.where(is_below, middle + 1, low), np.where(is_below, high, middle)
    negatives[heads] = places[heads] - high
    return tied, places - places[first], negatives[first]
