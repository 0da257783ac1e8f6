"""Flax variables as one flat dict, so that any part of them can be picked or replaced."""

from collections.abc import Iterable, Mapping
from typing import TypeVar

import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.core import meta
from jaxtyping import Array, PyTree

from normfed.kept import is_kept
from normfed.ops import Moments

Path = tuple[str, ...]  # A module's place in the model, such as ("block1", "norm").
Variables = dict[Path, Array]  # The keys are (collection, *path, name).
Statistics = dict[Path, Moments]  # The keys are the paths of batch norms.
Shapes = dict[Path, jax.ShapeDtypeStruct]  # What `jax.eval_shape` makes of `Variables`.
Nested = dict[str, PyTree[Array]]  # Variables in Flax's own tree of dicts.
Tree = TypeVar("Tree")
Leaf = TypeVar("Leaf")

# The collection of the values that a policy adds to a client. They train like the model's "params".
LEARNED = "policy"


def flatten(variables: Mapping[str, PyTree[Array]]) -> Variables:
    return traverse_util.flatten_dict(meta.unbox(variables))


def unflatten(variables: Variables | Shapes) -> Nested:
    return traverse_util.unflatten_dict(variables)


def select(variables: Mapping[Path, Leaf], *collections: str) -> dict[Path, Leaf]:
    """The variables of these collections, such as "params" or "batch_stats"."""
    return {key: value for key, value in variables.items() if key[0] in collections}


def has_kept(variables: Variables | Shapes) -> bool:
    """Whether a swapped batch norm has left its statistics behind."""
    return any(map(is_kept, variables))


def without_kept(variables: Mapping[Path, Leaf]) -> dict[Path, Leaf]:
    """All but the constants that swapped batch norms have left behind."""
    return {key: value for key, value in variables.items() if not is_kept(key)}


def pick(variables: Mapping[Path, Leaf], keys: Iterable[Path]) -> dict[Path, Leaf]:
    return {key: variables[key] for key in keys}


def of_layer(variables: Mapping[Path, Leaf], collection: str, path: Path) -> dict[str, Leaf]:
    """One module's own variables, by name."""
    return {key[-1]: value for key, value in variables.items() if key[:-1] == (collection, *path)}


def to_optimizer_tree(parameters: Variables) -> Nested:
    """The tree of Flax's "params", which users write their optax masks and labels for.

    A value that a policy learns stands beside the parameters of its layer.
    """
    return traverse_util.unflatten_dict({key[1:]: value for key, value in parameters.items()})


def from_optimizer_tree(tree: Mapping[str, PyTree[Array]], keys: Iterable[Path]) -> Variables:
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
