"""FedJAX's federated_averaging. It has no place for running statistics, so none are kept."""

from collections.abc import Iterator
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np

jax.tree_map = jax.tree.map  # FedJAX 0.0.17 still calls it

import fedjax  # noqa: E402

Params = dict[str, jax.Array]


class FedJax:
    def __init__(self, work: SimpleNamespace) -> None:
        x = work.x / np.float32(127.5) - 1

        class Scheduled(fedjax.ClientDataset):
            """Yields a client's batches in the order that everyone uses."""

            def shuffle_repeat_batch(self, hparams: object) -> Iterator:
                return ({"x": x[rows], "y": work.y[rows]} for rows in self.rows)

        def loss(params: Params, batch: dict, key: jax.Array) -> jax.Array:
            scores = jax.nn.log_softmax(_forward(work, params, batch["x"]))
            return -jnp.take_along_axis(scores, batch["y"][:, None], 1).mean()

        self.clients = []
        for i, (own, rows) in enumerate(zip(work.clients, work.batches, strict=True)):
            dataset = Scheduled({"y": work.y[own]})
            dataset.rows = rows
            self.clients.append((str(i).encode(), dataset, jax.random.PRNGKey(i)))
        self.algorithm = fedjax.algorithms.fed_avg.federated_averaging(
            jax.jit(jax.grad(loss)),
            fedjax.optimizers.sgd(work.learning_rate, work.momentum or None),
            fedjax.optimizers.sgd(1.0),
            fedjax.ShuffleRepeatBatchHParams(work.batch_size, work.epochs),
        )
        self.state = self.algorithm.init(jax.device_put(work.params))

    def round(self) -> None:
        self.state, _ = self.algorithm.apply(self.state, self.clients)
        jax.block_until_ready(self.state.params)

    def params(self) -> dict[str, np.ndarray]:
        return jax.device_get(self.state.params)


def _forward(work: SimpleNamespace, params: Params, x: jax.Array) -> jax.Array:
    def dense(x: jax.Array, name: str) -> jax.Array:
        return x @ params[f"{name}/kernel"] + params[f"{name}/bias"]

    def norm(x: jax.Array, name: str) -> jax.Array:
        if f"{name}/scale" in params:
            axes = tuple(range(x.ndim - 1) if work.norm == "batch" else range(1, x.ndim))
            x = jax.nn.standardize(x, axes) * params[f"{name}/scale"] + params[f"{name}/bias"]
        return x

    for i in "12" if work.model == "cnn" else "":
        layout = "NHWC", "HWIO", "NHWC"
        x = jax.lax.conv_general_dilated(
            x, params[f"conv{i}/kernel"], (1, 1), "VALID", None, None, layout
        )
        x = norm(x + params[f"conv{i}/bias"], f"norm{i}")
        x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        x = jax.nn.relu(x)
    x = jax.nn.relu(norm(dense(x.reshape(len(x), -1), "dense1"), "norm3"))
    return dense(jax.nn.relu(dense(x, "dense2")), "classifier")
