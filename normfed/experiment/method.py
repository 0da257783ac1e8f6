"""From a config to the training algorithm."""

import functools
import inspect
from collections.abc import Callable

import jax
import optax
from ml_collections import ConfigDict

from normfed import data, federated
from normfed.federated.policies import POLICIES, Policy


def make_algorithm(
    config: ConfigDict, scaling: data.Scaling, planned_rounds: int
) -> federated.Algorithm:
    """`planned_rounds` are those of the first launch: extending a run moves no schedule."""
    client, server = config.client, config.server
    corrections = {
        "none": federated.Correction(),
        "fedprox": federated.fedprox(client.proximal_mu),
        "scaffold": federated.scaffold(),
    }
    return federated.Algorithm(
        learning_rate=_schedule(client, planned_rounds),
        client_optimizer=functools.partial(
            federated.client_sgd,
            momentum=client.momentum,
            weight_decay=client.weight_decay,
            clip_norm=client.clip_norm,
        ),
        server_optimizer=federated.server_optimizer(
            server.optimizer, server.learning_rate, server.momentum, server.beta2, server.epsilon
        ),
        policy=_policy(config.statistics, planned_rounds),
        correction=corrections[client.correction],
        transform=_transform(config, scaling),
    )


def is_plain_sgd(config: ConfigDict) -> bool:
    """Whether each local update is a multiple of the gradient, as clipping leaves it."""
    client = config.client
    return not client.momentum and not client.weight_decay and client.correction == "none"


def _schedule(client: ConfigDict, planned_rounds: int) -> optax.Schedule:
    rate, rounds = client.learning_rate, client.decay_rounds or max(planned_rounds, 1)
    if client.schedule == "constant":
        return optax.constant_schedule(rate)
    if client.schedule == "cosine":
        return optax.cosine_decay_schedule(rate, rounds)
    staircase = client.schedule == "step"
    return optax.exponential_decay(rate, rounds, client.decay_rate, staircase=staircase)


def _policy(statistics: ConfigDict, planned_rounds: int) -> Policy:
    options = statistics.to_dict()
    options["freeze_round"] = statistics.freeze_round or (planned_rounds + 1) // 2 + 1
    make = POLICIES[statistics.policy]
    return make(**{n: options[n] for n in inspect.signature(make).parameters if n in options})


def _transform(config: ConfigDict, scaling: data.Scaling) -> Callable:
    shift = functools.partial(
        data.feature_shift,
        kind=config.partition.feature_shift,
        strength=config.partition.shift_strength,
    )
    augment = functools.partial(
        data.crop_and_flip, padding=config.data.crop_padding, flip=config.data.flip
    )
    shifted = config.partition.feature_shift != "none"

    def transform(x: jax.Array, context: federated.Context) -> jax.Array:
        crop_key, shift_key = jax.random.split(context.key)
        x = data.scale(augment(x, crop_key) if context.train else x, scaling)
        if shifted:  # data that is nobody's, such as the global test set, stays as it is
            own = shift(x, context.client, shift_key, seed=context.seed)
            x = jax.lax.select(context.client >= 0, own, x)
        return x

    return transform
