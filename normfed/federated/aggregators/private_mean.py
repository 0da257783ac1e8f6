"""User-level differential privacy, for the weights and for batch norm's statistics."""

import jax
import jax.numpy as jnp
import optax
from jax.typing import ArrayLike

from normfed.adapters.variables import Path, Statistics, Tree
from normfed.federated.aggregators.base import Aggregator, Received, squared_units
from normfed.federated.uploads.upload import Upload
from normfed.ops import Moments

# Noise can make a variance negative. It keeps at least this share of its last value, and this size.
_LEAST_SHARE, _LEAST_VARIANCE = 0.1, 1e-12

_Changes = dict[Path, tuple[jax.Array, jax.Array]]


def private_mean(
    clip_norm: ArrayLike,
    noise_multiplier: ArrayLike,
    statistics_clip_norm: ArrayLike = 1.0,
    statistics_share: ArrayLike = 0.1,
) -> Aggregator:
    """DP-FedAvg (McMahan et al. 2018), with a second release for the statistics.

        update = (sum of clip(update_k, C) + Normal(0, (z C)^2)) / expected cohort size

    With it, each client joins a round independently. Together the two releases are one Gaussian
    mechanism with `noise_multiplier`, whose epsilon `accounting.epsilon` gives.

    Args:
      clip_norm: the largest norm C of a client's update.
      noise_multiplier: the noise's deviation over the sensitivity.
      statistics_clip_norm: the largest norm of a client's change to all means and second moments,
        in units of the global deviations and variances.
      statistics_share: the statistics' share of `noise_multiplier**-2`. In a round that releases no
        statistics, the weights have all of it.
    """

    def prepare(upload: Upload) -> Upload:
        return upload._replace(update=_clip(upload.update, clip_norm))

    def apply(received: Received, state: object) -> tuple[Upload, object]:
        uploads, present = received.uploads, received.weights > 0
        weights_key, statistics_key = jax.random.split(received.key)

        def release(total: Tree, sensitivity: ArrayLike, share: ArrayLike, key: jax.Array) -> Tree:
            deviation = sensitivity * noise_multiplier / jnp.sqrt(share)
            noisy = optax.tree.add_scale(total, deviation, optax.tree.random_like(key, total))
            # The true size of the cohort would reveal whether a client took part.
            return optax.tree.scale(1 / received.expected_size, noisy)

        statistics, weights_share = uploads.statistics, jnp.ones(())
        if statistics:

            def clipped(own: Statistics, is_present: jax.Array) -> _Changes:
                changes = _clip(_as_changes(own, received.previous), statistics_clip_norm)
                return jax.tree.map(lambda x: jnp.where(is_present, x, 0), changes)

            total = jax.tree.map(lambda x: x.sum(0), jax.vmap(clipped)(statistics, present))
            mean = release(total, statistics_clip_norm, statistics_share, statistics_key)
            # Statistics that the budget does not pay for must not reach the policy.
            mean = jax.tree.map(lambda x: jnp.where(received.reads_statistics, x, 0), mean)
            statistics = _from_changes(mean, received.previous)
            weights_share = jnp.where(received.reads_statistics, 1 - statistics_share, 1)

        total = optax.tree.scale(present.sum(), uploads.update)  # It arrives as a mean.
        update = release(total, clip_norm, weights_share, weights_key)
        return Upload(update, statistics, uploads.control), state

    return Aggregator(apply, prepare=prepare, weighted=False, outlives_faults=True, is_private=True)


def _clip(tree: Tree, largest: ArrayLike) -> Tree:
    """Shortens the tree to this norm. If its norm is not finite, it becomes zero."""
    norm = optax.tree.norm(tree)
    factor = largest / jnp.maximum(norm, largest)
    return jax.tree.map(lambda x: jnp.where(jnp.isfinite(norm), factor * x, 0), tree)


def _as_changes(own: Statistics, previous: Statistics) -> _Changes:
    """A client's first and second moments about the global mean, as changes to the global ones.

    Unlike variances, second moments can be averaged. And in these units, one bound on the norm
    suits layers of any scale.
    """
    changes, units = {}, squared_units(previous)
    for path, (_, mean, var) in own.items():
        old, unit = previous[path], units[path]
        shift = mean - old.mean
        changes[path] = shift / jnp.sqrt(unit), (var + jnp.square(shift) - old.var) / unit
    return changes


def _from_changes(changes: _Changes, previous: Statistics) -> Statistics:
    """The pooled moments, as the only row of a stack."""
    pooled, units = {}, squared_units(previous)
    for path, (shift, growth) in changes.items():
        old, unit = previous[path], units[path]
        least = jnp.maximum(_LEAST_SHARE * old.var, _LEAST_VARIANCE)
        var = jnp.maximum(old.var + unit * (growth - jnp.square(shift)), least)
        pooled[path] = Moments(jnp.ones(1), (old.mean + jnp.sqrt(unit) * shift)[None], var[None])
    return pooled
