"""Flax variables as one flat dict, so that any part of them can be picked or replaced."""

from collections.abc import Iterable, Mapping
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.core import meta

from normfed.ops import Moments

Path = tuple[str, ...]  # A module's place in the model, such as ("block1", "norm").
Variables = dict[Path, jax.Array]  # The keys are (collection, *path, name).
Statistics = dict[Path, Moments]  # The keys are the paths of batch norms.
Tree = TypeVar("Tree")

# The collection of the values that a policy adds to a client. They train like the model's "params".
LEARNED = "policy"


def flatten(variables: Mapping[str, Any]) -> Variables:
    return traverse_util.flatten_dict(meta.unbox(variables))


def unflatten(variables: Variables) -> dict[str, Any]:
    return traverse_util.unflatten_dict(variables)


def select(variables: Variables, *collections: str) -> Variables:
    """The variables of these collections, such as "params" or "batch_stats"."""
    return {key: value for key, value in variables.items() if key[0] in collections}


def pick(variables: Variables, keys: Iterable[Path]) -> Variables:
    return {key: variables[key] for key in keys}


def of_layer(variables: Variables, collection: str, path: Path) -> dict[str, jax.Array]:
    """One module's own variables, by name."""
    return {key[-1]: value for key, value in variables.items() if key[:-1] == (collection, *path)}


def to_optimizer_tree(parameters: Variables) -> dict[str, Any]:
    """The tree of Flax's "params", which users write their optax masks and labels for.

    A value that a policy learns stands beside the parameters of its layer.
    """
    return traverse_util.unflatten_dict({key[1:]: value for key, value in parameters.items()})


def from_optimizer_tree(tree: Mapping[str, Any], keys: Iterable[Path]) -> Variables:
    flat = traverse_util.flatten_dict(tree)
    return {key: flat[key[1:]] for key in keys}


def widen(tree: Tree) -> Tree:
    """Casts to at least float32, in which small steps and long sums are not rounded away."""
    return jax.tree.map(lambda x: x.astype(jnp.promote_types(x.dtype, jnp.float32)), tree)


def cast_like(variables: Variables, stored: Variables) -> Variables:
    """Casts each variable to the type that it has in `stored`."""
    return jax.tree.map(lambda x, like: x.astype(like.dtype), variables, pick(stored, variables))


def read_statistics(variables: Variables, paths: Iterable[Path]) -> Statistics:
    """The running statistics of these layers, each with a count of one."""
    stored = {path: of_layer(variables, "batch_stats", path) for path in paths}
    return widen({path: Moments(jnp.ones(()), s["mean"], s["var"]) for path, s in stored.items()})


def write_statistics(variables: Variables, statistics: Statistics) -> Variables:
    written = {
        ("batch_stats", *path, name): getattr(moments, name)
        for path, moments in statistics.items()
        for name in ("mean", "var")
    }
    return variables | cast_like(written, variables)


def layer_name(path: Path) -> str:
    return "/".join(path) or "(top level)"
