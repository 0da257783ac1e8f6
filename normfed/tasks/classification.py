import functools
from collections.abc import Sequence

import jax
import numpy as np
import optax
from jaxtyping import Array, Float, Integer

from normfed.config import methods
from normfed.metric import ACCURACY, Metric
from normfed.tasks import base, probabilities
from normfed.tasks.base import Scores, Strata, Tallies, Task, Totals

_METRICS = (
    ACCURACY,
    Metric("macro_f1", "macro-F1"),
    *probabilities.METRICS,
    Metric("accuracy_by_class", "accuracy by class", by_class=True),
)


def classification() -> Task:
    """One class for each example, from one logit for each class."""
    loss = optax.softmax_cross_entropy_with_integer_labels
    return Task("classes", loss, _tally, _score, _METRICS, strata=_strata)


def _tally(logits: Float[Array, "batch classes"], y: Integer[Array, " batch"]) -> Tallies:
    one_hot = functools.partial(jax.nn.one_hot, num_classes=logits.shape[-1], dtype=bool)
    return base.tally_decisions(one_hot(base.top_class(logits)), one_hot(y))


def _score(totals: Totals) -> Scores:
    return {
        "accuracy": base.ratio(totals["hits"].sum(), totals["true"].sum()),
        "macro_f1": base.mean_of_defined(base.f1_by_class(totals)),
        "accuracy_by_class": base.ratio(totals["hits"], totals["true"]),
    }


def _strata(y: np.ndarray, class_names: Sequence[str]) -> Strata:
    return Strata(lambda labels: labels, tuple(class_names))


methods.register("task.kind", "classification", classification)
