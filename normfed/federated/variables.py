"""Flax variables as one flat dict, so that any part of them can be picked or replaced."""

from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
from flax import traverse_util
from flax.core import meta

from normfed.ops import Moments

Path = tuple[str, ...]  # a module's place in the model
Variables = dict[Path, jax.Array]  # keyed by (collection, *path, name)
Statistics = dict[Path, Moments]  # keyed by path

# Learned values that a policy adds to a client. They are trained like the model's "params".
LEARNED = "policy"


def flatten(variables: Mapping[str, Any]) -> Variables:
    return traverse_util.flatten_dict(meta.unbox(variables))


def unflatten(variables: Variables) -> dict[str, Any]:
    return traverse_util.unflatten_dict(variables)


def select(variables: Variables, *collections: str) -> Variables:
    return {key: value for key, value in variables.items() if key[0] in collections}


def of_layer(variables: Variables, collection: str, path: Path) -> dict[str, jax.Array]:
    """One module's own variables, by name."""
    return {key[-1]: value for key, value in variables.items() if key[:-1] == (collection, *path)}


def read_statistics(variables: Variables, paths: Iterable[Path]) -> Statistics:
    """The running statistics of these layers. They have no count of their own; it is one."""
    stored = {path: of_layer(variables, "batch_stats", path) for path in paths}
    return {path: Moments(jnp.ones(()), s["mean"], s["var"]) for path, s in stored.items()}


def write_statistics(variables: Variables, statistics: Statistics) -> Variables:
    variables = dict(variables)
    for path, moments in statistics.items():
        for name in ("mean", "var"):
            key = ("batch_stats", *path, name)
            variables[key] = getattr(moments, name).astype(variables[key].dtype)
    return variables


def layer_name(path: Path) -> str:
    return "/".join(path) or "(top level)"
