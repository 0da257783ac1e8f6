"""Three rounds under each policy, through public names only, so that any release can run them.

`released.npz` holds the results of commit 3c50666. To write it, copy this folder into a checkout of
that commit, point the import of `schedule` in `toy.py` at `normfed.data`, and run

    python -m tests.federated.released tests/federated/released.npz
"""

import functools
import sys

import jax
import numpy as np
from flax import traverse_util

from normfed import federated
from normfed.federated import policies
from tests.federated import toy

# Each policy meets another correction, server optimizer or number of clients in flight.
CASES = {
    "average": (policies.average(), federated.scaffold(), "sgd", 1),
    "pooled": (policies.pooled(), federated.fedprox(0.3), "momentum", 1),
    "local": (policies.local(), federated.Correction(), "adagrad", 1),
    "fedbn": (policies.fedbn(), federated.scaffold(), "momentum", 1),
    "recompute": (policies.recompute(), federated.Correction(), "sgd", 1),
    "freeze": (policies.freeze(3), federated.Correction(), "yogi", 1),
    "sync": (policies.sync(), federated.scaffold(), "sgd", 2),
    "shared": (policies.shared(), federated.Correction(), "adam", 1),
    "hybrid": (policies.hybrid(0.25), federated.fedprox(0.3), "momentum", 1),
}


def results(name):
    """The global model, one client's model, and the last round's losses and diagnostics."""
    policy, correction, optimizer, in_flight = CASES[name]
    rate = 1.0 if optimizer in ("sgd", "momentum") else 0.01
    algorithm = federated.Algorithm(
        toy.RATE,
        functools.partial(federated.client_sgd, momentum=0.5, weight_decay=0.01, clip_norm=1.0),
        federated.server_optimizer(optimizer, rate),
        policy,
        correction,
    )
    federation = federated.Federation(
        toy.model(), algorithm, devices=jax.devices()[:2], clients_in_flight=in_flight
    )
    variables, state, population, report = toy.train(
        federation, 3, diagnose=True, cohort_size=5, batch_size=8, epochs=2
    )
    found = {
        "global": variables,
        "client": federation.variables(state, population, int(report.clients[0])),
        "losses": report.losses,
        "diagnostics": report.diagnostics,
    }
    return traverse_util.flatten_dict({name: found}, sep="/")


if __name__ == "__main__":
    jax.config.update("jax_num_cpu_devices", 2)
    everything = {key: value for name in CASES for key, value in results(name).items()}
    # One array is far smaller in an archive than a thousand short ones.
    np.savez_compressed(
        sys.argv[1],
        names=list(everything),
        sizes=[np.size(value) for value in everything.values()],
        values=np.concatenate([np.ravel(value) for value in everything.values()]),
    )
