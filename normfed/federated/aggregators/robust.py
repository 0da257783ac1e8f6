"""What the robust aggregators share: they screen the uploads, and apply one rule to each part."""

from collections.abc import Callable
from typing import Annotated

import jax
import jax.numpy as jnp
from jax.flatten_util import ravel_pytree
from jaxtyping import Array, Bool, Float, Int, PyTree

from normfed.adapters.variables import Statistics, Tree
from normfed.config import methods
from normfed.federated.aggregators.base import Aggregator, Received, squared_units
from normfed.federated.uploads.upload import Upload
from normfed.ops import Moments

# From a matrix with a row for each slot, and the number of rows that hold an upload, one row. The
# uploads come first, in the order of the clients' ids, and the other rows are zero.
Rows = Float[Array, "slots values"]
Row = Float[Array, " values"]
Rule = Callable[[Rows, Int[Array, ""]], Row]

Faulty = Annotated[int, methods.Range(0)]

_LARGEST = 1e15  # Values are clipped to this, so that squared distances stay finite in float32.


def robust(rule: Rule, least_cohort: int) -> Aggregator:
    """Applies `rule` to the updates, to the controls and to the statistics, each by themselves.

    A client that lies about only one of them then cannot hide behind the others. An upload with a
    value that is not finite, or with a negative variance, is dropped whole. Every client counts
    once, since it could lie about its size too.
    """

    def apply(received: Received, state: object) -> tuple[Upload, object]:
        uploads = received.uploads
        valid = (received.weights > 0) & jax.vmap(_is_valid)(uploads)
        order, count = jnp.lexsort((received.clients, ~valid)), valid.sum()

        def combine(stacked: Tree) -> Tree:
            if not jax.tree.leaves(stacked):
                return stacked
            rows = jax.vmap(lambda tree: ravel_pytree(tree)[0])(stacked)
            rows = jnp.where(valid[:, None], rows.clip(-_LARGEST, _LARGEST), 0)[order]
            unravel = ravel_pytree(jax.tree.map(lambda x: x[0], stacked))[1]
            return unravel(rule(rows, jnp.maximum(count, 1)))

        statistics = _combine_statistics(combine, uploads.statistics, received.previous)
        return Upload(combine(uploads.update), statistics, combine(uploads.control)), state

    return Aggregator(
        apply,
        needs_every_upload=True,
        weighted=False,
        outlives_faults=True,
        least_cohort=least_cohort,
    )


def sorted_by_column(rows: Rows, count: Int[Array, ""]) -> Rows:
    """Sorts each column's first `count` values. The rows after them become infinite."""
    return jnp.sort(jnp.where(is_upload(rows, count)[:, None], rows, jnp.inf), axis=0, stable=False)


def is_upload(rows: Rows, count: Int[Array, ""]) -> Bool[Array, " slots"]:
    return jnp.arange(len(rows)) < count


def _is_valid(upload: Upload) -> Array:
    checks = [jnp.isfinite(leaf).all() for leaf in jax.tree.leaves(upload)]
    return jnp.array(checks + [(each.var >= 0).all() for each in upload.statistics.values()]).all()


def _combine_statistics(
    combine: Callable[[PyTree[Array]], PyTree[Array]], clients: Statistics, previous: Statistics
) -> Statistics:
    """Returns two rows that stand for the cohort, under a policy that averages and one that pools.

    Their mean and variance are the rule's. They lie apart by the rule's value for the squared
    distances of the clients' means from that mean, which is the variance that pooling adds.
    """
    # The rule sees changes in units of each channel's deviation, so that all channels count alike.
    units, changes = squared_units(previous), {}
    for path, (_, mean, var) in clients.items():
        old, unit = previous[path], units[path][None]
        changes[path] = (mean - old.mean[None]) / jnp.sqrt(unit), (var - old.var[None]) / unit
    central = combine(changes)
    between = combine({p: jnp.square(changes[p][0] - central[p][0][None]) for p in changes})

    combined = {}
    for path, (shift, growth) in central.items():
        old, unit = previous[path], units[path]
        mean, var = old.mean + jnp.sqrt(unit) * shift, jnp.maximum(old.var + unit * growth, 0)
        spread = jnp.sqrt(unit * between[path])
        means = jnp.stack([mean - spread, mean + spread])
        combined[path] = Moments(jnp.full(2, 0.5), means, jnp.stack([var, var]))
    return combined
