from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Shaped

from normfed.config import methods
from normfed.metric import Metric
from normfed.tasks import base, probabilities
from normfed.tasks.base import Scores, Strata, Tallies, Task, Totals

_METRICS = (
    Metric("macro_f1", "macro-F1"),
    Metric("micro_f1", "micro-F1"),
    Metric("exact_match", "exact matches"),
    *probabilities.METRICS,
    Metric("f1_by_label", "F1 by label", by_class=True),
)


def multilabel() -> Task:
    """Any number of labels for each example. A label is predicted where its logit is positive."""
    return Task("flags", _loss, _tally, _score, _METRICS, strata=_by_rarest_label)


def _loss(
    logits: Float[Array, "batch labels"], y: Shaped[Array, "batch labels"]
) -> Float[Array, " batch"]:
    if jnp.issubdtype(y.dtype, jnp.floating):
        return optax.sigmoid_binary_cross_entropy(logits, y.astype(logits.dtype)).mean(-1)
    # For zeros and ones this gives the same numbers, with half the logarithms.
    return -jax.nn.log_sigmoid(jnp.where(y > 0, logits, -logits)).mean(-1)


def _tally(logits: Float[Array, "batch labels"], y: Shaped[Array, "batch labels"]) -> Tallies:
    predicted, true = logits > 0, y > 0
    exact = (predicted == true).all(-1)
    return base.tally_decisions(predicted, true) | {"exact": exact, "inexact": ~exact}


def _score(totals: Totals) -> Scores:
    by_label = base.f1_by_class(totals)
    return {
        "macro_f1": base.mean_of_defined(by_label),
        "micro_f1": base.f1_by_class({name: each.sum() for name, each in totals.items()}),
        "exact_match": base.ratio(totals["exact"], totals["exact"] + totals["inexact"]),
        "f1_by_label": by_label,
    }


def _by_rarest_label(y: np.ndarray, class_names: Sequence[str]) -> Strata:
    """A common label is on many examples of every group, so the rarest one says the most."""
    rarest_first = np.argsort(np.count_nonzero(y, axis=0), kind="stable")

    def assign(labels: np.ndarray) -> np.ndarray:
        held = (labels > 0)[:, rarest_first]
        return np.where(held.any(1), rarest_first[held.argmax(1)], len(class_names))

    return Strata(assign, (*class_names, "(none)"), "rarest label")


methods.register("task.kind", "multilabel", multilabel)
