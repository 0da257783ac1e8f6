"""normfed's round, compiled as a launch compiles it, diagnostics included."""

import functools
import os
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
from flax import traverse_util

from normfed import convolution, data, federated, models, tasks


def as_one_product(x, kernel, strides, padding, **_):
    """A convolution as patches times the kernel. Over the clients, `vmap` batches that product."""
    rows, columns, _, filters = kernel.shape
    if isinstance(padding, str):
        padding = jax.lax.padtype_to_pads(x.shape[1:3], (rows, columns), strides, padding)
    x = jnp.pad(x, [(0, 0), *padding, (0, 0)])
    height, width = x.shape[1] - rows + 1, x.shape[2] - columns + 1
    patches = [
        x[:, i : i + height : strides[0], j : j + width : strides[1]]
        for i in range(rows)
        for j in range(columns)
    ]
    return jnp.concatenate(patches, -1) @ kernel.reshape(-1, filters)


class Normfed:
    def __init__(self, work: SimpleNamespace) -> None:
        jax.config.update("jax_num_cpu_devices", len(os.sched_getaffinity(0)))
        jax.config.update("jax_default_matmul_precision", work.precision)  # as the peers compute
        text = work.model == "transformer"
        example = work.x[:2] if text else work.x[:2] / np.float32(1)
        module = models.create(work.model, work.classes, models.Norm(work.norm))
        variables = jax.jit(module.init, static_argnums=2)(jax.random.key(0), example, True)
        variables["params"] = traverse_util.unflatten_dict(work.params, sep="/")
        if text:
            task = tasks.next_token()
            choices = {"loss": task.loss, "valid": task.valid}
        else:
            scaling = data.fit_scaling(work.x)
            choices = {"transform": lambda x, context: data.scale(x, scaling)}
        algorithm = federated.Algorithm(
            work.learning_rate,
            functools.partial(federated.client_optimizer, momentum=work.momentum),
            **choices,
        )
        options, in_flight, devices = {"input_dtype": example.dtype}, None, None
        if work.form is not None:  # One of the forms of `first_hour.py`, and not the default.
            convolution.conv_general_dilated = as_one_product
            options["fast_convolutions"] = work.form == "batched products"
            in_flight = 1 if work.form == "clients in turn" else len(work.clients)
            devices = jax.devices()[:1]
        if work.dtype != "float32":
            options["dtype"] = jnp.dtype(work.dtype)
        model = federated.adapt(module, variables, work.x.shape[1:], check_padding=False, **options)
        self.federation = federated.Federation(
            model, algorithm, devices=devices, clients_in_flight=in_flight
        )
        self.state = self.federation.init(variables)
        self.population = self.federation.populate(
            work.x,
            work.y,
            work.clients,
            batch_size=work.batch_size,
            epochs=work.epochs,
            last_batch="short",
        )

    def round(self) -> None:
        self.state, _ = self.federation.round(self.state, self.population)

    def params(self) -> dict[str, np.ndarray]:
        variables = self.federation.variables(self.state, self.population)
        return traverse_util.flatten_dict(variables["params"], sep="/")
