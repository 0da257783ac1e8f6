"""normfed's round, compiled as a launch compiles it, diagnostics included."""

import functools
import os
from types import SimpleNamespace

import jax
import numpy as np
from flax import traverse_util

from normfed import data, federated, models


class Normfed:
    def __init__(self, work: SimpleNamespace) -> None:
        jax.config.update("jax_num_cpu_devices", len(os.sched_getaffinity(0)))
        jax.config.update("jax_default_matmul_precision", "highest")  # as the peers compute
        module = models.create(work.model, 10, models.Norm(work.norm))
        variables = jax.jit(module.init, static_argnums=2)(jax.random.key(0), work.x[:2] / 1, True)
        variables["params"] = traverse_util.unflatten_dict(work.params, sep="/")
        scaling = data.fit_scaling(work.x)
        algorithm = federated.Algorithm(
            work.learning_rate,
            functools.partial(federated.client_sgd, momentum=work.momentum),
            transform=lambda x, context: data.scale(x, scaling),
        )
        model = federated.adapt(module, variables, work.x.shape[1:])
        self.federation = federated.Federation(model, algorithm)
        self.state = self.federation.init(variables)
        self.population = self.federation.populate(
            work.x, work.y, work.clients, batch_size=work.batch_size, epochs=work.epochs
        )

    def round(self) -> None:
        self.state, _ = self.federation.round(self.state, self.population)

    def params(self) -> dict[str, np.ndarray]:
        variables = self.federation.variables(self.state, self.population)
        return traverse_util.flatten_dict(variables["params"], sep="/")
