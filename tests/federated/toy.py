"""A tiny task, and federated training on it as a plain loop with no padding and no devices."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from normfed import federated
from normfed.federated.parallel import schedule

SIZES = (3, 13, 8, 6, 11, 4, 7)
RATE = 0.1
_rng = np.random.default_rng(0)
CLIENTS = np.split(np.arange(sum(SIZES)), np.cumsum(SIZES)[:-1])
# Each client's inputs have their own mean, or averaging and pooling would agree.
X = np.concatenate([_rng.normal(i / 2, 1, (n, 5)) for i, n in enumerate(SIZES)]).astype("f4")
Y = _rng.integers(0, 3, len(X)).astype("i4")
NORMS = ("alpha", "beta")


class Net(nn.Module):
    """Stock Flax layers, under names that say nothing of their role."""

    norm: str = "batch"

    @nn.compact
    def __call__(self, x, train):
        for name in NORMS:
            x = nn.Dense(4, name=f"before_{name}")(x)
            if self.norm == "batch":
                x = nn.BatchNorm(not train, momentum=0.9, name=name)(x)
            elif self.norm == "layer":
                x = nn.LayerNorm(name=name)(x)
            x = jnp.tanh(x)
        return nn.Dense(3, name="BatchNorm_0")(x)


@functools.cache
def initial(norm="batch"):
    return jax.device_get(jax.jit(Net(norm).init, static_argnums=2)(jax.random.key(0), X, True))


@functools.cache
def model(norm="batch"):
    return federated.adapt(Net(norm), initial(norm), X.shape[1:])


@functools.cache
def federation(norm="batch", devices=2, in_flight=None, **algorithm):
    return federated.Federation(
        model(norm),
        federated.Algorithm(RATE, **algorithm),
        devices=jax.devices()[:devices],
        clients_in_flight=in_flight,
    )


def train(federation, rounds, variables=None, clients=CLIENTS, diagnose=False, **options):
    """Returns the final variables, the state, the population and the last report."""
    state = federation.init(variables or initial(federation.model.module.norm))
    population = federation.populate(X, Y, clients, probe_size=128 * diagnose, **options)
    for _ in range(rounds):
        state, report = federation.round(state, population, diagnose=diagnose)
    return federation.variables(state, population), state, population, report


def batches(round, client, batch_size, epochs, last_batch="even"):
    size = len(CLIENTS[client])
    orders = schedule.client_batches(
        0, round, client, CLIENTS[client], schedule.Batching(size, epochs)
    )
    cuts = -(-size // batch_size) if last_batch == "even" else range(batch_size, size, batch_size)
    return [batch for order in orders for batch in np.array_split(order, cuts)]


def cohort(round, size):
    ids = schedule.sample_cohort(0, round, len(SIZES), size)
    sizes = np.array(SIZES)[ids]
    return ids, sizes / sizes.sum()


def mean(trees, weights):
    return jax.tree.map(
        lambda *x: sum(w * np.asarray(v) for w, v in zip(weights, x, strict=True)), *trees
    )


def tree(function, *trees):
    return jax.tree.map(lambda *x: function(*map(np.asarray, x)), *trees)


def cross_entropy(logits, y):
    return optax.softmax_cross_entropy_with_integer_labels(logits, y)


@functools.partial(jax.jit, static_argnums=0)
def flax_gradient(module, variables, x, y):
    """Flax's own training step on an unpadded batch: (loss, new statistics), gradient."""

    def loss(params):
        logits, new = module.apply({**variables, "params": params}, x, True, mutable="batch_stats")
        return cross_entropy(logits, y).mean(), new

    return jax.value_and_grad(loss, has_aux=True)(variables["params"])


def fedavg(
    module, variables, rounds, size, batch_size, epochs, momentum=0.0, x=X, last_batch="even"
):
    """Returns the final variables, and the last round's client models and losses."""
    for round in range(1, rounds + 1):
        ids, weights = cohort(round, size)
        models, losses = [], []
        for client in ids:
            local, total = variables, 0.0
            velocity = tree(np.zeros_like, local["params"])
            for rows in batches(round, client, batch_size, epochs, last_batch):
                inputs = tree(lambda array, rows=rows: array[rows], x)
                (loss, new), gradient = flax_gradient(module, local, inputs, Y[rows])
                velocity = tree(lambda v, g: momentum * v + g, velocity, gradient)
                params = tree(lambda p, v: p - RATE * v, local["params"], velocity)
                local, total = {**new, "params": params}, total + float(loss) * len(rows)
            models.append(local)
            losses.append(total / (epochs * SIZES[client]))
        variables = mean(models, weights)
    return variables, models, losses


def assert_close(actual, expected, atol=2e-5):
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, a), b in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        np.testing.assert_allclose(a, b, rtol=1e-4, atol=atol, err_msg=jax.tree_util.keystr(path))
