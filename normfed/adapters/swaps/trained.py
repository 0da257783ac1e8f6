"""Fits the variables of a network that was trained with batch norm to the swapped model."""

from collections.abc import Mapping

import jax
import numpy as np
from flax import nnx

from normfed import kept
from normfed.adapters import nnx as adapter
from normfed.adapters.variables import Path, Shapes, Variables, unflatten

_FRESH = {"mean": 0, "var": 1}


def has_statistics(tree: object) -> bool:
    """Whether variables or an NNX module hold statistics that training has moved, or kept ones."""
    if isinstance(tree, nnx.Module):
        tree = unflatten(adapter.flatten(tree, tree))
    if not isinstance(tree, Mapping):
        return False
    have_moved = set(_FRESH) <= set(tree) and any(
        np.any(np.asarray(value) != fresh)
        for name, fresh in _FRESH.items()
        for value in jax.tree.leaves(tree[name])
        if not isinstance(value, jax.core.Tracer | jax.ShapeDtypeStruct)
    )
    return have_moved or kept.MEAN in tree or any(map(has_statistics, tree.values()))


def with_kept(given: Variables, shapes: Shapes) -> Variables:
    """The variables, with each that a constant of the model keeps under that constant's key."""
    # For NNX, only the model can tell a variable's collection, and it no longer has these.
    constants = {kept.origin(key)[1:]: key for key in shapes if kept.is_kept(key)}
    batch_norms = _batch_norms(given)
    return {
        constants.get(key[1:], key) if key[1:-1] in batch_norms else key: value
        for key, value in given.items()
    }


def may_differ(given: Variables, shapes: Shapes) -> set[Path]:
    """The keys that only one side has because a batch norm was swapped.

    They are those of the norm, and those that it adds to a weight layer or takes from it.
    """
    differing = given.keys() ^ shapes.keys()
    swapped = _batch_norms(given) & {key[1:-1] for key in differing}
    weights = {key[1:-1] for key in given.keys() & shapes.keys() if key[-1] == "kernel"}
    layers = swapped | weights if swapped else set()
    return {
        key for key in differing if key[1:-1] in layers or (key in shapes and kept.is_kept(key))
    }


def _batch_norms(variables: Variables) -> set[Path]:
    paths = {key[1:] for key in variables}
    return {path[:-1] for path in paths if path[-1] == "mean" and (*path[:-1], "var") in paths}
