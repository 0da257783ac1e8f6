"""The interface of a task, and the arithmetic that scores share."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Bool, Float, Int, Shaped
from numpy.typing import ArrayLike

from normfed.metric import Metric

Outputs = Float[Array, "batch *outputs"]
Labels = Shaped[Array, "batch *labels"]
PerExample = Float[Array, " batch"]
Tallies = dict[str, Shaped[Array, "batch ..."]]
Totals = Mapping[str, np.ndarray]  # The tallies, summed over the examples.
Scores = Mapping[str, float | Float[np.ndarray, "*classes"]]


class Strata(NamedTuple):
    """The groups of examples that take the place of classes when the data is divided.

    Attributes:
      assign: gives the group of each example, from 0, from the labels.
      names: the name of each group.
      title: what a group is, for the report's figure.
    """

    assign: Callable[[Shaped[np.ndarray, "examples ..."]], Int[np.ndarray, " examples"]]
    names: tuple[str, ...]
    title: str = "class"


class Task(NamedTuple):
    """What a model is trained for, and how it is scored.

    A score such as F1 or RMSE is no mean over batches. So `tally` gives values that can be summed,
    and `score` gets their totals over a whole test set, which makes it exact at any batch size.

    Attributes:
      labels: how the data's labels are read: `classes`, `flags`, `numbers`, `tokens` or `arrays`.
      loss: from a batch's outputs and labels, each example's loss. If examples count unequally, it
        gives two such arrays: each example's summed loss, and its weight.
      tally: from a batch's outputs and labels, arrays by name, with the examples on the first axis.
      score: from the totals of those arrays over that axis, in NumPy, the value of each metric.
      metrics: what `score` gives. The first is the headline, by which runs are compared. With
        `classes` or `flags` as labels, they may also hold `tasks.AUROC`, `tasks.AUPRC` and
        `tasks.CALIBRATION_ERROR`, which normfed takes from the logits itself. With other labels
        those are NaN.
      valid: for padded sequences, gives from the labels a mask of shape (batch, time) that is true
        for the real positions. The others stay out of the norms' statistics and the diagnostics.
      strata: from the training labels and the class names, the groups that partitions skew.
        Without it, the partitions that skew labels are refused.
      fit: from the training labels, the task to use in place of this one.
      predict: from the model's outputs, in NumPy, what a user should see. By default that is the
        outputs themselves; a task that trains on another scale than its labels' converts them.
      summary: of a fitted task, a few labels from which `fit` gives it again. The run saves them,
        and can then predict without its training data.
      positive: of two classes, the one that average precision is about.
    """

    labels: str
    loss: Callable[[Outputs, Labels], PerExample | tuple[PerExample, PerExample]]
    tally: Callable[[Outputs, Labels], Tallies]
    score: Callable[[Totals], Scores]
    metrics: tuple[Metric, ...]
    valid: Callable[[Labels], Bool[Array, "batch time"]] | None = None
    strata: Callable[[np.ndarray, Sequence[str]], Strata] | None = None
    fit: Callable[[np.ndarray], "Task"] | None = None
    predict: Callable[[np.ndarray], np.ndarray] = lambda output: output
    summary: np.ndarray | None = None
    positive: int = 1

    @property
    def headline(self) -> Metric:
        return self.metrics[0]


def ratio(numerator: ArrayLike, denominator: ArrayLike) -> np.ndarray:
    """The quotient, or NaN where the denominator is not positive, as for a class that is absent."""
    denominator = np.asarray(denominator)
    return np.asarray(numerator) / np.where(denominator > 0, denominator, np.nan)


def mean_of_defined(values: np.ndarray) -> float:
    """The mean of the values that are not NaN, or NaN if there are none."""
    defined = np.asarray(values)[~np.isnan(values)]
    return float(defined.sum() / defined.size) if defined.size else np.nan


def top_class(logits: Float[Array, "batch classes"]) -> Int[Array, " batch"]:
    """`argmax`, in two reductions that a CPU takes several times as fast as that one."""
    is_below = logits < logits.max(-1, keepdims=True)
    classes = jnp.broadcast_to(jnp.arange(logits.shape[-1], dtype=jnp.float32), logits.shape)
    return jnp.where(is_below, jnp.inf, classes).min(-1).astype(jnp.int32)


def tally_decisions(
    predicted: Bool[Array, "batch classes"], true: Bool[Array, "batch classes"]
) -> Tallies:
    """What F1 is computed from."""
    return {"hits": predicted & true, "predicted": predicted, "true": true}


def f1_by_class(totals: Totals) -> Float[np.ndarray, "*classes"]:
    """It is NaN for a class that neither occurs nor is predicted."""
    return ratio(2 * totals["hits"], totals["predicted"] + totals["true"])


def named_scores(
    task: Task, scores: Mapping[str, Any], class_names: Sequence[str], by_class: bool
) -> dict[str, Any]:
    """One number for each name. A metric by class has the names `METRIC/CLASS`."""
    named = {"loss": scores["loss"]}
    for metric in task.metrics:
        if not metric.by_class:
            named[metric.name] = scores[metric.name]
        elif by_class:
            # A model may have more outputs than the data has classes.
            for name, value in zip(class_names, scores[metric.name], strict=False):
                named[f"{metric.name}/{name}"] = value
    return named
