"""Calls a method's functions, and checks what they return while the round is traced.

Without this, a slip in a user's method would surface deep inside JAX, or not at all.
"""

from typing import TypeVar

import jax
import jax.numpy as jnp
from jaxtyping import Array, PyTree, PyTreeDef

from normfed.adapters.variables import Statistics, Tree, layer_name
from normfed.errors import InputError
from normfed.federated.aggregators import Aggregator, Received
from normfed.federated.policies import Cohort, Policy, Step
from normfed.federated.transforms import Sender, Transform
from normfed.federated.uploads.upload import Upload
from normfed.ops import Moments

Given = TypeVar("Given")


def normalize(policy: Policy, step: Step, state: object) -> tuple[Moments, Moments]:
    name = "The policy's normalize"
    used, running = _pair(name, "(moments, running)", policy.normalize(step, state))
    for moments in used, running:
        _check_moments(name, moments, step.received, step.path)
    return used, running


def aggregate_statistics(policy: Policy, cohort: Cohort, state: Tree) -> tuple[Statistics, Tree]:
    name = "The policy's aggregate"
    statistics, new_state = _pair(name, "(statistics, state)", policy.aggregate(cohort, state))
    if not isinstance(statistics, dict) or not statistics.keys() <= cohort.previous.keys():
        raise InputError(f"{name} must give statistics as a dict with the keys of cohort.previous.")
    for path, moments in statistics.items():
        _check_moments(name, moments, cohort.previous[path], path)
    return statistics, _same_state(name, new_state, state)


def transform(
    method: Transform, upload: Upload, state: Tree, sender: Sender
) -> tuple[Upload, Tree]:
    name = "The transform's apply"
    changed, new_state = _pair(name, "(upload, state)", method.apply(upload, state, sender))
    if not isinstance(changed, Upload) or _shapes(changed) != _shapes(upload):
        raise InputError(f"{name} must give an Upload with the keys and shapes of the one it got.")
    return changed, _same_state(name, new_state, state)


def aggregate_uploads(method: Aggregator, received: Received, state: Tree) -> tuple[Upload, Tree]:
    name = "The aggregator's apply"
    upload, new_state = _pair(name, "(upload, state)", method.apply(received, state))
    given = received.uploads.update, received.uploads.control
    expected = _shapes(given, first_axis=int(method.needs_every_upload))
    if not isinstance(upload, Upload) or _shapes((upload.update, upload.control)) != expected:
        raise InputError(
            f"{name} must give an Upload whose update and control have the shapes of one client's."
        )
    if _shapes(upload.statistics, 1) != _shapes(received.uploads.statistics, 1):
        raise InputError(f"{name} must leave the statistics stacked, for the policy.")
    return upload, _same_state(name, new_state, state)


def _pair(name: str, form: str, result: tuple[Given, Tree]) -> tuple[Given, Tree]:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise InputError(f"{name} must return the pair {form}, not a {type(result).__name__}.")
    return result[0], result[1]


def _check_moments(name: str, moments: object, like: Moments, path: tuple[str, ...]) -> None:
    if not isinstance(moments, Moments):
        raise InputError(f"{name} must give ops.Moments, not a {type(moments).__name__}.")
    for shape in {jnp.shape(moments.mean), jnp.shape(moments.var)} - {like.mean.shape}:
        raise InputError(
            f"{name} gives moments of shape {shape} for {layer_name(path)}, whose channels have "
            f"shape {like.mean.shape}. Is an axis= missing? If one value is to stand for all "
            "channels, broadcast it."
        )


def _same_state(name: str, new: Tree, old: Tree) -> Tree:
    if _shapes(new)[0] != _shapes(old)[0]:
        raise InputError(
            f"{name} must return a state with the structure of the one it got. Set `init` to a "
            "function that gives the first state."
        )
    return new


def _shapes(tree: PyTree[Array], first_axis: int = 0) -> tuple[PyTreeDef, list[tuple[int, ...]]]:
    leaves, structure = jax.tree.flatten(tree)
    return structure, [jnp.shape(leaf)[first_axis:] for leaf in leaves]
