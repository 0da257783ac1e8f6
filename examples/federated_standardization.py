"""Standardizes features that are spread over clients, who share only their moments.

Run: python examples/federated_standardization.py
"""

import jax
import jax.numpy as jnp
import numpy as np

from normfed import ops


def main() -> np.ndarray:
    rng = np.random.default_rng(0)
    # Two clients of unequal size. Each has its own mean, and the features their own units.
    clients = [rng.normal(mean, 1, (n, 2)) * [5, 0.01] for mean, n in [(0, 10), (3, 50)]]

    # Each client takes the moments of its own data, and the server pools them.
    local = [ops.moments(x, axes=0) for x in clients]
    fitted = ops.pool_moments(jax.tree.map(lambda *parts: jnp.stack(parts), *local))

    union = np.asarray(ops.standardize(np.concatenate(clients), fitted))
    print(f"over all clients: mean {union.mean(0).round(3)}, deviation {union.std(0).round(3)}")
    return union


if __name__ == "__main__":
    main()
