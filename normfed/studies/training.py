"""The small network that the studies share, and plain SGD to train it on one device."""

import functools
from collections.abc import Callable, Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, PyTree

from normfed import convolution, data, models

Variables = dict[str, PyTree[Array]]

# The gradients of JAX's own convolution are very slow inside `scan` on CPU.
Conv = functools.partial(nn.Conv, conv_general_dilated=convolution.conv_general_dilated)


class Net(nn.Module):
    """A convolution and a dense layer, each followed by the norm, and a classifier."""

    norm: str

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        norm = models.Norm(self.norm)
        x = norm(Conv(8, (3, 3), name="conv")(x), train, groups=4, name="norm1")
        x = convolution.max_pool_2x2(nn.relu(x)).reshape(len(x), -1)
        x = norm(nn.Dense(64, name="dense")(x), train, groups=4, name="norm2")
        return nn.Dense(10, name="classifier")(nn.relu(x))


def scaled(dataset: data.Dataset) -> tuple[data.Split, data.Split]:
    """Returns the training and test splits, with their pixels scaled to [-1, 1]."""
    offset, factor = data.fit_scaling(dataset.train.x)
    train, test = (s._replace(x=(s.x - offset) * factor) for s in (dataset.train, dataset.test))
    return train, test


def batches(seed: int, examples: int, batch_size: int, steps: int) -> np.ndarray:
    """Returns the examples of each step as a row of indices. Each epoch is shuffled anew."""
    rng, needed = np.random.default_rng(seed), steps * batch_size
    epochs = [rng.permutation(examples) for _ in range(-(-needed // examples))]
    return np.concatenate(epochs)[:needed].reshape(steps, batch_size)


@functools.partial(jax.jit, static_argnums=0)
def initialize(model: nn.Module, seed: int, x: jax.Array) -> Variables:
    return dict(model.init(jax.random.key(seed), x, train=False))


def loss(
    params: Variables, model: nn.Module, variables: Variables, x: jax.Array, y: jax.Array
) -> tuple[jax.Array, tuple[jax.Array, Mapping[str, PyTree[Array]]]]:
    """Returns the cross-entropy in training mode, with the logits and the updated statistics."""
    logits, statistics = model.apply(
        variables | {"params": params}, x, train=True, mutable="batch_stats"
    )
    return optax.softmax_cross_entropy_with_integer_labels(logits, y).mean(), (logits, statistics)


@functools.partial(jax.jit, static_argnames=("model", "watch"))
def sgd(
    model: nn.Module,
    variables: Variables,
    examples: data.Split,
    batches: jax.Array,
    learning_rate: jax.Array,
    watch: Callable[[Variables, Variables, Variables], PyTree[Array]] = lambda *_: None,
) -> tuple[Variables, PyTree[Array]]:
    """Returns the trained variables, and `watch(params, gradient, update)` of every step.

    `learning_rate` is one number, or one for each batch.
    """

    def step(
        variables: Variables, inputs: tuple[jax.Array, jax.Array]
    ) -> tuple[Variables, PyTree[Array]]:
        rows, rate = inputs
        params, x, y = variables["params"], examples.x[rows], examples.y[rows]
        gradient, (_, statistics) = jax.grad(loss, has_aux=True)(params, model, variables, x, y)
        update = optax.tree.scale(-rate, gradient)
        trained = {"params": optax.apply_updates(params, update), **statistics}
        return trained, watch(params, gradient, update)

    return jax.lax.scan(step, variables, (batches, jnp.broadcast_to(learning_rate, len(batches))))


@functools.partial(jax.jit, static_argnames=("model", "batch_statistics"))
def correct(
    model: nn.Module, variables: Variables, examples: data.Split, batch_statistics: bool = False
) -> jax.Array:
    """Returns for each example whether the model classifies it correctly.

    With `batch_statistics`, batch norm uses the statistics of all these examples together in place
    of its running statistics.
    """
    logits, _ = model.apply(variables, examples.x, train=batch_statistics, mutable="batch_stats")
    return (logits.argmax(-1) == examples.y) & jnp.isfinite(logits).all(-1)


def rescale(variables: Variables, layers: tuple[str, ...], factor: float | jax.Array) -> Variables:
    """Multiplies the kernel and the bias of these layers, together called W, by `factor`."""
    params = variables["params"]
    changed = {name: jax.tree.map(lambda w: factor * w, params[name]) for name in layers}
    return variables | {"params": params | changed}


def average(first: Variables, second: Variables) -> Variables:
    return jax.tree.map(lambda a, b: (a + b) / 2, first, second)
