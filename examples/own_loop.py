"""Federated regression with the public round: your own loop, loss and data.

python examples/own_loop.py
"""

import flax.linen as nn
import jax
import numpy as np
import optax

from normfed import federated


class Regressor(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        x = nn.BatchNorm(use_running_average=not train, momentum=0.9)(nn.Dense(16)(x))
        return nn.Dense(1)(nn.relu(x))[:, 0]


def main() -> float:
    x = np.random.default_rng(0).normal(size=(300, 2)).astype(np.float32)
    y = x[:, 0] - 2 * x[:, 1]
    clients = np.split(np.arange(300), [40, 100, 210])  # each client's examples

    module = Regressor()
    variables = module.init(jax.random.key(0), x[:2], train=True)
    algorithm = federated.Algorithm(
        learning_rate=0.05, policy=federated.policies.pooled(), loss=optax.l2_loss
    )
    federation = federated.Federation(federated.adapt(module, variables, (2,)), algorithm)
    population = federation.populate(x, y, clients, batch_size=32, cohort_size=3)

    state = federation.init(variables)
    for _ in range(30):
        state, report = federation.round(state, population)
        print(f"Round {state.round}: loss {report.loss:.3f}")

    predictions = module.apply(federation.variables(state, population), x, train=False)
    return float(np.mean((predictions - y) ** 2) / y.var())


if __name__ == "__main__":
    main()
