import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Integer

from normfed.config import methods
from normfed.metric import ACCURACY, Metric
from normfed.tasks import base
from normfed.tasks.base import Scores, Tallies, Task, Totals

_PADDING = 0
_METRICS = ACCURACY, Metric("perplexity", "perplexity", higher_is_better=False, unit="")


def next_token() -> Task:
    """At each position of a row, the token that follows. Token 0 is padding, and never counts."""
    return Task("tokens", _loss, _tally, _score, _METRICS, valid=_is_real)


def _is_real(y: jax.Array) -> jax.Array:
    return y != _PADDING


def _loss(
    logits: Float[Array, "batch time vocabulary"], y: Integer[Array, "batch time"]
) -> tuple[Float[Array, " batch"], Float[Array, " batch"]]:
    losses = optax.softmax_cross_entropy_with_integer_labels(logits, y.astype(jnp.int32))
    return jnp.where(_is_real(y), losses, 0).sum(-1), _is_real(y).sum(-1, dtype=losses.dtype)


def _tally(
    logits: Float[Array, "batch time vocabulary"], y: Integer[Array, "batch time"]
) -> Tallies:
    loss, tokens = _loss(logits, y)
    hits = (logits.argmax(-1) == y) & _is_real(y)
    return {"hits": hits.sum(-1), "loss": loss, "tokens": tokens}


def _score(totals: Totals) -> Scores:
    with np.errstate(over="ignore"):
        perplexity = np.exp(base.ratio(totals["loss"], totals["tokens"]))
    return {"accuracy": base.ratio(totals["hits"], totals["tokens"]), "perplexity": perplexity}


methods.register("task.kind", "next_token", next_token)
