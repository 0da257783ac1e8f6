"""What a trained batch norm leaves behind when another norm takes its place.

The layers after it have learned to read channels that it standardized. So its running statistics
stay as constants in front of the new norm. Its scale and bias go to the new norm, or stay as
constants behind one that has none.

The constants lie in `batch_stats`, as a frozen batch norm's do, because every transform around a
batch norm lifts that collection and may lift no other.
"""

import functools
from collections.abc import Callable

import jax
import jax.numpy as jnp
from flax.core import Scope

Key = tuple[str, ...]  # A variable's collection, its layer's path, and its name.

_PREFIX = "kept_"
_DEAD = 1e-3  # The variance of a dead channel is below this share of epsilon.
_COLLECTIONS = {"mean": "batch_stats", "var": "batch_stats", "scale": "params", "bias": "params"}
MEAN = f"{_PREFIX}mean"


def around(
    normalize: Callable[[jax.Array], jax.Array], x: jax.Array, scope: Scope, epsilon: float
) -> jax.Array:
    """Applies the new norm, whose variables are in `scope`. Fresh constants change nothing."""

    def constant(name: str, fresh: float) -> jax.Array:
        initial = functools.partial(jnp.full, x.shape[-1:], fresh, jnp.float32)
        value = scope.variable("batch_stats", _PREFIX + name, initial).value
        return jnp.expand_dims(value, range(x.ndim - 1))

    # A dead channel carries nothing. Divided by the root of epsilon, its first change in training
    # would drown the channels that it now shares its statistics with. So it stays at zero.
    var = constant("var", max(1 - epsilon, epsilon))
    factor = jnp.where(var < _DEAD * epsilon, 0, jax.lax.rsqrt(var + epsilon))
    y = normalize(((x - constant("mean", 0)) * factor).astype(x.dtype))
    if not scope.has_variable("params", "scale"):
        y = (y * constant("scale", 1)).astype(y.dtype)
    if not scope.has_variable("params", "bias"):
        y = (y + constant("bias", 0)).astype(y.dtype)
    return y


def is_kept(key: Key) -> bool:
    return key[0] == "batch_stats" and key[-1] in {_PREFIX + name for name in _COLLECTIONS}


def origin(key: Key) -> Key:
    """The key of the batch norm's variable that a constant holds. Any other key is its own."""
    name = key[-1].removeprefix(_PREFIX)
    return (_COLLECTIONS[name], *key[1:-1], name) if is_kept(key) else key
