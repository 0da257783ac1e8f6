"""XLA aborts the process when one device waits 40 s for another, as it may for a large client.

A CPU has that limit at every collective operation, and a GPU the first time that it runs each one.
Only `XLA_FLAGS` lifts that limit, and XLA reads them once, when JAX starts its devices. So the
import of this module adds the flags. It starts no device, and the user's own flags still win.
"""

import importlib.util
import os

import jax
import jax.numpy as jnp
from jax._src import xla_bridge  # No public name says whether the devices have started.

from normfed.adapters.base import Model
from normfed.adapters.samples import batch_like
from normfed.errors import InputError
from normfed.federated.parallel.devices import Devices

_LIMIT = "--xla_cpu_collective_call_terminate_timeout_seconds"
_CPU_FLAGS = " ".join(
    f"--xla_cpu_collective_{name}_seconds=86400"
    for name in ("call_warn_stuck_timeout", "call_terminate_timeout", "timeout")
)
# GPUs also wait for each other before a program starts, for 30 s.
_GPU_FLAGS = " ".join(
    f"--xla_gpu_{name}=86400"
    for name in ("first_collective_call_terminate_timeout_seconds", "executable_terminate_timeout")
)
# The operations of forward passes that a slow core can train on within the limit.
_MOST_OPERATIONS = 5e10


def lift(may_use_cpu: bool = True) -> None:
    """Adds the flags of each platform that JAX may choose."""
    asked_for = (jax.config.values["jax_platforms"] or "").split(",")[0]
    # JAX finds its GPU back ends in this package.
    has_plugin = importlib.util.find_spec("jax_plugins") and not importlib.util.find_spec("libtpu")
    if may_use_cpu and asked_for in ("", "cpu"):
        _prepend(_CPU_FLAGS)
    if asked_for in ("gpu", "cuda", "rocm") or (has_plugin and not asked_for):
        _prepend(_GPU_FLAGS)


def _prepend(flags: str) -> None:
    earlier = os.environ.get("XLA_FLAGS", "")
    if flags not in earlier:
        os.environ["XLA_FLAGS"] = f"{flags} {earlier}"


def check(model: Model, devices: Devices, examples: int) -> None:
    """If the limit is in force, refuses devices of which one may train on so many `examples`."""
    several_cpus = len(devices.local) > 1 and devices.all[0].platform == "cpu"
    if not several_cpus or _LIMIT in os.environ.get("XLA_FLAGS", ""):
        return
    forward = jax.jit(lambda variables, x: model.apply(variables, x, jnp.ones(2, bool)).logits)
    cost = forward.lower(model.shapes, batch_like(model.example, 2)).cost_analysis() or {}
    if examples * cost.get("flops", 0) / 2 > _MOST_OPERATIONS:
        raise InputError(
            f"A client trains on {examples:,} examples in a round, and XLA would abort once "
            "another CPU device has waited 40 s for it. Import normfed.federated before JAX's "
            "first array and after any change to XLA_FLAGS, or use one device."
        )


# An unknown flag is fatal to XLA, and the TPU's runtime is built from another version of it.
if not xla_bridge.backends_are_initialized() and not importlib.util.find_spec("libtpu"):
    lift()
