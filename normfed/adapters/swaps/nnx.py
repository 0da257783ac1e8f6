"""Swaps an NNX model's norms. Each becomes a module that holds the new norm's variables."""

import functools
from collections.abc import Mapping

import flax.linen as nn
import jax
import jax.numpy as jnp
from flax import nnx, traverse_util
from jaxtyping import Array, PyTree

from normfed import kept, models
from normfed.adapters import kinds, seals
from normfed.adapters import nnx as adapter
from normfed.adapters.calls import Call, Forward
from normfed.adapters.samples import QUICK_COMPILATION
from normfed.adapters.swaps import causality
from normfed.adapters.swaps.plan import Plan
from normfed.adapters.swaps.stand_in import Place, StandIn, Swaps, place_of
from normfed.adapters.swaps.weight_layers import Remade, WeightStandIn, remake
from normfed.adapters.variables import Nested, Path, Variables, layer_name
from normfed.config.rules import Rules
from normfed.errors import InputError

_TYPES = {"params": nnx.Param, "batch_stats": nnx.BatchStat}


def to_trace(
    module: nnx.Module, rules: Rules, example: jax.ShapeDtypeStruct
) -> tuple[Forward, Variables]:
    """The model as a function, and its variables."""
    return functools.partial(adapter.forward, module, rules), adapter.flatten(module, module)


def replace(
    module: nnx.Module,
    rules: Rules,
    plan: Plan,
    flow: causality.Flow | None,
    x: jax.ShapeDtypeStruct,
) -> tuple[nnx.Module, Swaps]:
    places: dict[Path, Place] = {}
    seen: dict[Path, tuple[jax.ShapeDtypeStruct, int]] = {}

    def watch(call: Call) -> PyTree[Array]:
        is_norm = kinds.only_normalizes(call)
        if is_norm and plan.norm_at(call.path):
            places[call.path] = place_of(call, flow, plan.keeps_statistics)
        if call.is_main and call.path in (*places, *plan.layers, plan.head):
            first = jax.tree.leaves((call.args, call.kwargs))[0]
            seen[call.path] = (
                jax.ShapeDtypeStruct(first.shape, first.dtype),
                _least_rank(call.layer),
            )
        return call.x if is_norm else call.unchanged()

    def run(variables: Variables, x: Array) -> Array:
        return adapter.forward(module, rules, variables, x, True, jax.random.key(0), watch)[0]

    jax.eval_shape(run, adapter.flatten(module, module), x)
    swaps: Swaps = {}

    def swap(parts: tuple, old: nnx.Module) -> nnx.Module:
        path = adapter.as_path(parts)
        if path not in seen:
            return old
        remade, key, (like, rank) = remake(plan, path, old), jax.random.key(len(swaps)), seen[path]
        norm = remade.norm if remade else plan.norm_at(path)
        assert norm is not None

        def made(name: str | None) -> None:
            swaps[path] = norm.kind, type(old).__name__, name

        new: nnx.Module
        fresh: Mapping[str, PyTree[Array]]
        if remade and isinstance(old, nnx.Conv | nnx.Linear):
            made(remade.name)
            fresh = _without_old(WeightStandIn(remade), key, like, old)
            new = ReplacedWeights(remade, old, _starting_values(fresh, old, rank))
        else:
            _check_only_normalizes(old, path)
            fresh = StandIn(norm, places[path], made).lazy_init(key, like, True)
            new = Replaced(norm, places[path], _starting_values(fresh, old, rank))
        if rules.swap_follows_model:
            _keep_ties(old, new)
            seals.add(new, norm.kind + "_and_kept_statistics" * hasattr(new, kept.MEAN))
        return new

    # The clone keeps the new model from sharing its variables with the user's.
    return nnx.recursive_map(swap, nnx.clone(module, graph=True), graph=True), swaps


def _check_only_normalizes(old: nnx.Module, path: Path) -> None:
    if not kinds.is_own_norm(old) and not kinds.is_known(type(old).__call__):
        raise InputError(
            f"No other norm can replace the layer {layer_name(path)}, because {type(old).__name__} "
            "adds to the norm that it inherits from. Make that norm an attribute of it."
        )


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

    def _apply(self, stand_in: nn.Module, *args: object) -> jax.Array:
        variables = {name: nnx.to_pure_dict(nnx.state(self, of)) for name, of in _TYPES.items()}
        y, changed = stand_in.apply(variables, *args, mutable=["batch_stats"])
        nnx.update(self, changed["batch_stats"])
        return y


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
        return self._apply(StandIn(self.norm, self.place), x, not inference, mask)


class ReplacedWeights(_Variables):
    """A convolution or a dense layer that a norm has changed, in an NNX model."""

    is_transparent = True

    def __init__(
        self, remade: Remade, old: nnx.Conv | nnx.Linear, variables: Mapping[str, PyTree[Array]]
    ) -> None:
        super().__init__(variables)
        self.remade, self.use_running_average = remade, False
        # The model may read these in its call.
        self.in_features, self.out_features = old.in_features, old.out_features

    def __call__(self, inputs: jax.Array) -> jax.Array:
        return self._apply(WeightStandIn(self.remade), inputs, not self.use_running_average)


def _without_old(
    stand_in: WeightStandIn, key: jax.Array, like: jax.ShapeDtypeStruct, old: nnx.Module
) -> Mapping[str, PyTree[Array]]:
    """The new layer's variables. Those that the old one has are zeros, as drawing is slow."""
    own = adapter.flatten(old, old)

    def init() -> Mapping[str, PyTree[Array]]:
        fresh = stand_in.init(key, jnp.zeros(like.shape, like.dtype), True)
        return traverse_util.path_aware_map(
            lambda k, x: jnp.zeros_like(x) if k in own else x, fresh
        )

    return jax.jit(init, compiler_options=QUICK_COMPILATION)()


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
        before = own.get(kept.origin(key))
        if before is not None and before.shape == values[key].shape:
            values[key] = before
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
