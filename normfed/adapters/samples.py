"""Made-up variables and inputs, for checks that need values and must not depend on training."""

import math
import zlib
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import PyTree

from normfed.adapters.base import Example
from normfed.adapters.variables import Shapes, Variables
from normfed.errors import InputError

# A check's program runs only a few times, so optimizing it would cost more than it saves.
QUICK_COMPILATION = {"xla_backend_optimization_level": 0}


def sample_variables(variables: Variables | Shapes) -> Variables:
    """Values for these shapes at which every layer passes on a signal.

    Real initial values may hide a fault: behind a last kernel of zeros, every output is zero.
    Constants keep their values, if they are given as arrays. The result is the same in every
    version of NumPy and JAX.
    """

    def sample(
        key: tuple[str, ...], leaf: jax.Array | np.ndarray | jax.ShapeDtypeStruct
    ) -> jax.Array | np.ndarray:
        made_up = key[0] in ("params", "batch_stats") and jnp.issubdtype(leaf.dtype, jnp.floating)
        if not made_up:
            return (
                leaf
                if isinstance(leaf, np.ndarray | jax.Array)
                else np.ones(leaf.shape, leaf.dtype)
            )
        noise = _generator("/".join(map(str, key))).uniform(-1, 1, leaf.shape)
        if leaf.ndim > 1 and key[0] == "params":  # He's scale keeps a deep network's signal alive.
            values = noise * (6 / max(math.prod(leaf.shape[:-1]), 1)) ** 0.5
        elif key[-1] in ("bias", "mean"):
            values = 0.2 * noise + 0.1
        else:  # Scales and variances must be positive.
            values = 0.3 * noise + 1
        return np.asarray(values, leaf.dtype)

    return {
        key: jax.tree.map(lambda leaf, key=key: sample(key, leaf), value)
        for key, value in variables.items()
    }


def sample_inputs(example: Example, count: int, name: str = "x") -> PyTree[np.ndarray]:
    """A batch of inputs. Integers are 0 or 1, which are valid as token ids too."""
    generator = _generator(name)

    def sample(like: jax.ShapeDtypeStruct) -> np.ndarray:
        values = generator.normal(size=like.shape)
        is_floating = jnp.issubdtype(like.dtype, jnp.floating)
        return np.asarray(values if is_floating else values > 0, like.dtype)

    return jax.tree.map(sample, batch_like(example, count))


def batch_like(example: Example, count: int) -> PyTree[jax.ShapeDtypeStruct]:
    """The shape and type of a batch of `count` such inputs."""
    return jax.tree.map(lambda x: jax.ShapeDtypeStruct((count, *x.shape), x.dtype), example)


def _generator(name: str) -> np.random.RandomState:
    """NumPy promises never to change this generator's stream, unlike that of `default_rng`."""
    return np.random.RandomState(zlib.crc32(name.encode()))


def call_on_host(function: Callable[[jax.Array], None], x: jax.Array) -> None:
    """Lets a check see a traced value. JAX puts it on a CPU device, so there has to be one."""
    platforms = jax.config.values["jax_platforms"]
    if platforms and "cpu" not in platforms.split(","):
        raise InputError(
            f"Checking this model needs the CPU too: set JAX_PLATFORMS={platforms},cpu."
        )
    jax.debug.callback(function, x)
