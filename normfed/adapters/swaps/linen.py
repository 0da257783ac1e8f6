"""Swaps a Linen model's norms. Its layers exist only during a call, so each call is intercepted."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator

import flax.errors
import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext
from jaxtyping import Array, PyTree

from normfed import models
from normfed.adapters import kinds, linen
from normfed.adapters.calls import Call
from normfed.adapters.samples import batch_like
from normfed.adapters.swaps import causality
from normfed.adapters.swaps.stand_in import StandIn, Swaps, mask_of, place_of
from normfed.adapters.variables import flatten
from normfed.config.rules import Rules
from normfed.errors import InputError


def find_flow(module: nn.Module, rules: Rules, example: jax.ShapeDtypeStruct) -> causality.Flow:
    init = functools.partial(linen.Wrapper(module, rules).init, interceptor=causality.skip_norms)
    variables = flatten(jax.eval_shape(init, jax.random.key(0), batch_like(example, 2)))
    return causality.find_flow(functools.partial(linen.forward, module, rules), variables, example)


def replace(
    module: nn.Module,
    rules: Rules,
    norm: models.Norm,
    flow: causality.Flow | None,
    x: jax.ShapeDtypeStruct,
) -> tuple["Replaced", Swaps]:
    replaced = Replaced(module, rules, norm=norm, flow=flow)
    jax.eval_shape(replaced.init, jax.random.key(0), x)
    return replaced, replaced.swaps


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Replaced(linen.Wrapper):
    """A Linen module whose norm layers are `norm`."""

    norm: models.Norm
    flow: causality.Flow | None
    swaps: Swaps = dataclasses.field(default_factory=dict)

    def diverts(self, call: Call) -> bool:
        return kinds.only_normalizes(call) and not _is_new(call.layer)

    @contextlib.contextmanager
    def diverting(self, train: bool) -> Iterator[None]:
        def swap(call: Call) -> PyTree[Array]:
            return self._stand_in(call, train) if self.diverts(call) else call.unchanged()

        with linen.intercepting(swap), nn.intercept_methods(_skip_old_setup):
            yield

    def _stand_in(self, call: Call, train: bool) -> jax.Array:
        def made(name: str | None) -> None:
            self.swaps[call.path] = type(call.layer).__name__, name

        if kinds.is_batch_norm(call):  # The model may keep this one in a mode of its own.
            train = not kinds.is_in_inference(call)
        place = place_of(call, self.flow)
        stand_in = StandIn(self.norm, place, made, parent=call.layer.scope.rewound())
        try:
            return stand_in(call.x, train, mask_of(call))
        except flax.errors.ScopeCollectionNotFound as error:
            if not call.layer.is_initializing():
                raise
            raise InputError(
                f"model.norm={self.norm.kind} cannot go in at {place.name}, because the transform "
                "around it leaves out batch_stats. Add that to its variable_axes."
            ) from error


def _is_new(layer: object) -> bool:
    """Whether the layer belongs to the norm that was put in."""
    return isinstance(layer, StandIn) or (isinstance(layer, nn.Module) and _is_new(layer.parent))


def _skip_old_setup(
    proceed: Callable, args: tuple, kwargs: dict, call: InterceptorContext
) -> object:
    """An old norm that makes its variables in `setup` would leave them in the model."""
    is_old = kinds.is_own_norm(call.module) and not _is_new(call.module)
    return None if is_old and call.method_name == "setup" else proceed(*args, **kwargs)
