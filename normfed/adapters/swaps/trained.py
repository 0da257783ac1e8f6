"""Fits the variables of a network that was trained with batch norm to the swapped model."""

from collections.abc import Mapping

from normfed import kept
from normfed.adapters.variables import Path, Shapes, Variables


def has_statistics(tree: object) -> bool:
    """Whether a tree of variables holds a batch norm's statistics, running or kept."""
    if not isinstance(tree, Mapping):
        return False
    return (
        {"mean", "var"} <= set(tree) or kept.MEAN in tree or any(map(has_statistics, tree.values()))
    )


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
