"""Client and server optimizers, as optax transformations."""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import optax
from flax.traverse_util import flatten_dict, unflatten_dict
from jax.typing import ArrayLike
from jaxtyping import PyTree

from normfed.adapters.layers import Layers
from normfed.adapters.selection import is_inside
from normfed.adapters.variables import Nested, Path
from normfed.config.rules import CURRENT, Rules
from normfed.errors import look_up

CLIENT_OPTIMIZERS = ("sgd", "adam", "adamw")
SERVER_OPTIMIZERS = ("sgd", "momentum", "adam", "yogi", "adagrad")


def client_optimizer(
    learning_rate: ArrayLike,
    name: str = "sgd",
    momentum: float = 0,
    weight_decay: float = 0,
    clip_norm: float = 0,
    decay_mask: PyTree[bool] | Callable[[Nested], PyTree[bool]] | None = None,
) -> optax.GradientTransformation:
    """`sgd`, `adam` or `adamw` as PyTorch defines them, after clipping the gradient's global norm.

    The first two add the weight decay to the gradient, and `adamw` adds it to the step. Only `sgd`
    takes `momentum`. `decay_mask` is an optax mask of the parameters that decay; by default all do.
    """
    clip = optax.clip_by_global_norm(clip_norm) if _is_on(clip_norm) else optax.identity()
    decay = optax.identity()
    if _is_on(weight_decay):
        decay = optax.add_decayed_weights(weight_decay, decay_mask)
    steps = (
        [decay, optax.sgd(learning_rate, momentum if _is_on(momentum) else None)],
        [decay, optax.adam(learning_rate)],
        [optax.scale_by_adam(), decay, optax.scale_by_learning_rate(learning_rate)],
    )
    by_name = dict(zip(CLIENT_OPTIMIZERS, steps, strict=True))
    return optax.chain(clip, *look_up("client.optimizer", name, by_name))


def all_but_norms_and_biases(layers: Layers) -> Callable[[Nested], PyTree[bool]]:
    """A `decay_mask` that spares the norms' parameters and every bias."""

    def decays(path: Path) -> bool:
        in_norm = any(is_inside(each, layers.norms) for each in layers.paths_of(path))
        return path[-1] != "bias" and not in_norm

    return lambda params: unflatten_dict({path: decays(path) for path in flatten_dict(params)})


def server_optimizer(
    name: str,
    learning_rate: float,
    momentum: float = 0.9,
    beta2: float = 0.99,
    epsilon: float = 1e-3,
    rules: Rules = CURRENT,
) -> optax.GradientTransformation:
    """An optimizer whose gradient is minus the clients' mean update. `sgd` at 1 is FedAvg.

    The adaptive ones are Algorithm 2 of Reddi et al. 2021: the step is `m / (sqrt(v) + epsilon)`,
    `v` starts at epsilon squared, and there is no bias correction.
    """
    start = epsilon if rules.second_moment_from_epsilon else 1e-3
    transforms = (
        optax.identity(),
        optax.trace(momentum),
        _as_published(optax.scale_by_adam(momentum, beta2, epsilon), start),
        _as_published(optax.scale_by_yogi(momentum, beta2, epsilon), start),
        _scale_by_adagrad(epsilon, start),
    )
    scale = look_up("server.optimizer", name, dict(zip(SERVER_OPTIMIZERS, transforms, strict=True)))
    return optax.chain(scale, optax.scale_by_learning_rate(learning_rate))


def _is_on(setting: ArrayLike) -> bool:
    """A traced setting cannot be compared with zero, and is taken to be on."""
    return isinstance(setting, jax.core.Tracer) or bool(setting)


def _second_moment(params: optax.Params, start: float) -> optax.Params:
    """It is never zero, or with an epsilon of zero a weight that has not moved would get NaN."""
    return optax.tree.full_like(params, start**2 + 1e-30)


def _as_published(
    adam_like: optax.GradientTransformation, start: float
) -> optax.GradientTransformation:
    """Starts the second moment at `start` squared, and turns off the bias correction."""

    def init(params: optax.Params) -> optax.ScaleByAdamState:
        return optax.ScaleByAdamState(
            count=jnp.array(2**30),  # At so late a step, optax's bias correction is exactly 1.
            mu=optax.tree.zeros_like(params),
            nu=_second_moment(params, start),
        )

    return optax.GradientTransformation(init, adam_like.update)


def _scale_by_adagrad(epsilon: float, start: float) -> optax.GradientTransformation:
    """optax's Adagrad puts epsilon under the root, where 1e-3 would act as 0.03."""

    def init(params: optax.Params) -> optax.ScaleByRssState:
        return optax.ScaleByRssState(_second_moment(params, start))

    def update(
        gradient: optax.Updates, state: optax.OptState, params: optax.Params | None = None
    ) -> tuple[optax.Updates, optax.OptState]:
        _, state = optax.scale_by_rss().update(gradient, state)
        scaled = jax.tree.map(lambda g, v: g / (v**0.5 + epsilon), gradient, state.sum_of_squares)
        return scaled, state

    return optax.GradientTransformation(init, update)
