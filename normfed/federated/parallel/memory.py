"""How much fits on a device."""

import functools
from typing import NamedTuple

import jax
import numpy as np
import psutil
from absl import logging
from jax.experimental import multihost_utils

from normfed.adapters.base import Model
from normfed.adapters.samples import batch_like
from normfed.adapters.variables import Variables, select
from normfed.errors import InputError

# These factors are fitted to what XLA allocates for the presets; see `benchmarks/accelerator.py`.
_COPIES_ON_THE_SERVER = 5  # The model and its initial weights, before and after, and the updates.
_COPIES_ON_A_CLIENT = 2  # Its weights and its momentum. A gradient is used up layer by layer.
_SHARE_OF_ACTIVATIONS = 0.85  # By fusing, XLA keeps fewer than JAX saves for the backward pass.
_COPIES_IN_A_STACK = 3  # The uploads as they arrive, as one matrix, and sorted.
# The rest is left for the evaluation, the diagnostics and any error of the estimate.
_SHARE_OF_MEMORY = 0.6
# A forward pass holds a few layers at a time, and the first are several times the mean size.
_LAYERS_AT_ONCE, _MOST_IN_A_PASS = 6, 2**30


class Estimate(NamedTuple):
    """The bytes that a round needs on a device, apart from the examples."""

    server: int
    client: int

    def total(self, clients_in_flight: int) -> int:
        return self.server + clients_in_flight * self.client


def device_memory() -> int | None:
    """The bytes that JAX may use on an accelerator: 0 if it does not say, and None on a CPU.

    Free memory varies, so this is the limit: a resumed run must choose the same shapes.
    """
    device = jax.local_devices()[0]
    if device.platform == "cpu":
        return None
    limit = (device.memory_stats() or {}).get("bytes_limit", 0)
    if limit <= 0:
        _warn_of_unknown_memory(device.device_kind)
    return max(limit, 0)


@functools.cache  # Once is enough.
def _warn_of_unknown_memory(kind: str) -> None:
    logging.warning(
        "%s does not report its memory, as happens under XLA_PYTHON_CLIENT_ALLOCATOR=platform. So "
        "it trains one client at a time, and is taken to hold as much data as the host. Set "
        "compute.clients_in_flight and compute.stream to choose for yourself.",
        kind,
    )


def clients_that_fit(model: Model, batch_size: int, data_bytes: int = 0) -> int:
    """How many clients a device trains at once, beside `data_bytes` of examples.

    On a CPU it is one, because clients train faster in turn there.
    """
    limit = device_memory()
    if limit is None:
        return 1
    needs = estimate(model, batch_size)
    fit = max(int(_SHARE_OF_MEMORY * (limit - data_bytes) - needs.server) // needs.client, 1)
    return int(multihost_utils.broadcast_one_to_all(np.int32(min(fit, 2**30))))


def check_stack(upload_bytes: int, slots: int, local_devices: int) -> None:
    """Refuses a cohort whose uploads do not fit on a device. CPU devices share one memory."""
    limit = device_memory() or psutil.virtual_memory().total // local_devices
    each = _COPIES_IN_A_STACK * upload_bytes
    if slots * each > _SHARE_OF_MEMORY * limit:
        raise InputError(
            f"This aggregator or attack holds every upload at once, which for {slots:,} clients "
            f"takes {slots * each / 1e9:.1f} GB on each device. About "
            f"{int(_SHARE_OF_MEMORY * limit / each):,} clients fit: lower "
            "server.clients_per_round, or use the mean, which holds only their sum."
        )


def estimate(model: Model, batch_size: int) -> Estimate:
    """An estimate from the model's size and the activations that its gradient needs."""
    weights = _size(model.shapes)
    activations = int(_SHARE_OF_ACTIVATIONS * _activations(model, batch_size))
    return Estimate(_COPIES_ON_THE_SERVER * weights, _COPIES_ON_A_CLIENT * weights + activations)


def fits_in_one_pass(model: Model, examples: int) -> bool:
    """Whether a device can take so many examples through the model's batch norms at once.

    The limit is the same everywhere, so that every machine rounds alike.
    """
    of_layer = _activations(model, 2) / 2 / len(model.layers.momentum)
    return _LAYERS_AT_ONCE * of_layer * examples <= _MOST_IN_A_PASS


def _size(tree: object) -> int:
    return sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(tree))


def _activations(model: Model, batch_size: int) -> int:
    def residuals(variables: Variables, x: object, mask: jax.Array) -> object:
        def forward(params: Variables) -> jax.Array:
            return model.apply(variables | params, x, mask, train=True).logits

        return jax.vjp(forward, select(variables, "params"))[1]

    def saved(examples: int) -> int:
        x, mask = batch_like(model.example, examples), jax.ShapeDtypeStruct((examples,), bool)
        return _size(jax.eval_shape(residuals, model.shapes, x, mask))

    # The weights are among the residuals too, but only the activations grow with the batch.
    return saved(2 * batch_size) - saved(batch_size)
