"""Swaps an NNX model's norms. Each becomes a module that holds the new norm's variables."""

import functools
from collections.abc import Mapping

import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jaxtyping import Array, PyTree

from normfed import models
from normfed.adapters import kinds, seals
from normfed.adapters import nnx as adapter
from normfed.adapters.calls import Call
from normfed.adapters.swaps import causality
from normfed.adapters.swaps.stand_in import Place, StandIn, Swaps, place_of
from normfed.adapters.variables import Nested, Path, Variables, layer_name
from normfed.config.rules import Rules
from normfed.errors import InputError

_TYPES = {"params": nnx.Param, "batch_stats": nnx.BatchStat}


def find_flow(module: nnx.Module, rules: Rules, example: jax.ShapeDtypeStruct) -> causality.Flow:
    forward = functools.partial(adapter.forward, module, rules)
    return causality.find_flow(forward, adapter.flatten(module, module), example)


def replace(
    module: nnx.Module,
    rules: Rules,
    norm: models.Norm,
    flow: causality.Flow | None,
    x: jax.ShapeDtypeStruct,
) -> tuple[nnx.Module, Swaps]:
    seen: dict[Path, tuple[Place, jax.ShapeDtypeStruct, int]] = {}

    def watch(call: Call) -> PyTree[Array]:
        if kinds.only_normalizes(call):
            like = jax.ShapeDtypeStruct(call.x.shape, call.x.dtype)
            seen[call.path] = place_of(call, flow), like, _least_rank(call.layer)
            return call.x
        return call.unchanged()

    def run(variables: Variables, x: Array) -> Array:
        return adapter.forward(module, rules, variables, x, True, jax.random.key(0), watch)[0]

    jax.eval_shape(run, adapter.flatten(module, module), x)
    swaps: Swaps = {}

    def swap(parts: tuple, old: nnx.Module) -> nnx.Module:
        path = adapter.as_path(parts)
        if path not in seen:
            return old
        if not kinds.is_own_norm(old) and not kinds.is_known(type(old).__call__):
            raise InputError(
                f"model.replace_norms cannot swap the layer {layer_name(path)}, because "
                f"{type(old).__name__} adds to the norm that it inherits from. Make that norm an "
                "attribute of it."
            )
        place, like, rank = seen[path]

        def made(name: str | None) -> None:
            swaps[path] = type(old).__name__, name

        stand_in = StandIn(norm, place, made)
        fresh = stand_in.lazy_init(jax.random.key(len(swaps)), like, True)
        new = Replaced(norm, place, _starting_values(fresh, old, rank))
        if rules.swap_follows_model:
            _keep_ties(old, new)
            seals.add(new, norm.kind)
        return new

    # The clone keeps the new model from sharing its variables with the user's.
    return nnx.recursive_map(swap, nnx.clone(module, graph=True), graph=True), swaps


class _Variables(nnx.Module):
    """Linen's variables as attributes, nested like their modules."""

    def __init__(self, variables: Mapping[str, PyTree[Array]]) -> None:
        for (collection, *path, name), value in traverse_util.flatten_dict(variables).items():
            node: nnx.Module = self
            for part in path:
                if not hasattr(node, part):
                    setattr(node, part, _Variables({}))
                node = getattr(node, part)
            setattr(node, name, _TYPES[collection](value))


class Replaced(_Variables):
    """A norm of `model.norm` in an NNX model. It follows `train()` and `eval()`."""

    is_transparent = True

    def __init__(
        self, norm: models.Norm, place: Place, variables: Mapping[str, PyTree[Array]]
    ) -> None:
        super().__init__(variables)
        self.norm, self.place, self.use_running_average = norm, place, False

    def __call__(
        self,
        x: jax.Array,
        use_running_average: bool | Array | None = None,
        *,
        mask: Array | None = None,
        **modes: bool,
    ) -> jax.Array:
        if not isinstance(use_running_average, bool | None):  # RMS norm has its mask in this place.
            use_running_average, mask = None, use_running_average
        inference = self.use_running_average if use_running_average is None else use_running_average
        variables = {name: nnx.to_pure_dict(nnx.state(self, of)) for name, of in _TYPES.items()}
        stand_in = StandIn(self.norm, self.place)
        y, changed = stand_in.apply(variables, x, not inference, mask, mutable=["batch_stats"])
        nnx.update(self, changed["batch_stats"])
        return y


def _starting_values(fresh: Mapping[str, PyTree[Array]], old: nnx.Module, rank: int) -> Nested:
    """The old layer's values where the name and the shape agree, and else the fresh ones.

    `rank` is that of the old variables in a call. Any further axes stack several layers.
    """
    own = {key: value for key, value in adapter.flatten(old, old).items() if key[0] in _TYPES}
    smallest = min(own.values(), key=jnp.ndim, default=jnp.zeros(()))
    stack = smallest.shape[: smallest.ndim - rank]
    values = {}
    for key, value in traverse_util.flatten_dict(fresh).items():
        values[key] = jnp.broadcast_to(value, (*stack, *value.shape))
        if key in own and own[key].shape == values[key].shape:
            values[key] = own[key]
    return traverse_util.unflatten_dict(values)


def _keep_ties(old: nnx.Module, new: nnx.Module) -> None:
    """Hands on the very variables whose values the new layer has taken. Others may share them."""
    for name, variable in list(vars(new).items()):
        own = getattr(old, name, None)
        if not isinstance(variable, nnx.Variable) or not isinstance(own, type(variable)):
            continue
        if own.shape == variable.shape:
            setattr(new, name, own)


def _least_rank(layer: nnx.Module) -> int:
    variables = adapter.flatten(layer, layer)
    return min((value.ndim for key, value in variables.items() if key[0] in _TYPES), default=0)
