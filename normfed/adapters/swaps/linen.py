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
from normfed.adapters.calls import Call, Forward
from normfed.adapters.samples import batch_like
from normfed.adapters.swaps import causality
from normfed.adapters.swaps.plan import Plan
from normfed.adapters.swaps.stand_in import StandIn, Swaps, mask_of, place_of
from normfed.adapters.swaps.weight_layers import Remade, WeightStandIn, remake
from normfed.adapters.variables import Variables, flatten
from normfed.config.rules import Rules
from normfed.errors import InputError


def to_trace(
    module: nn.Module, rules: Rules, example: jax.ShapeDtypeStruct
) -> tuple[Forward, Variables]:
    """The model as a function, and the shapes of the variables that it needs without its norms."""
    init = functools.partial(linen.Wrapper(module, rules).init, interceptor=causality.skip_norms)
    variables = flatten(jax.eval_shape(init, jax.random.key(0), batch_like(example, 2)))
    return functools.partial(linen.forward, module, rules), variables


def replace(
    module: nn.Module,
    rules: Rules,
    plan: Plan,
    flow: causality.Flow | None,
    x: jax.ShapeDtypeStruct,
) -> tuple["Replaced", Swaps]:
    replaced = Replaced(module, rules, plan=plan, flow=flow)
    jax.eval_shape(replaced.init, jax.random.key(0), x)
    return replaced, replaced.swaps


@dataclasses.dataclass(frozen=True, eq=False, kw_only=True)
class Replaced(linen.Wrapper):
    """A Linen module whose norms are those of `plan`."""

    plan: Plan
    flow: causality.Flow | None
    swaps: Swaps = dataclasses.field(default_factory=dict)

    def diverts(self, call: Call) -> bool:
        return self._change(call) is not None

    @contextlib.contextmanager
    def diverting(self, train: bool) -> Iterator[None]:
        def swap(call: Call) -> PyTree[Array]:
            change = self._change(call)
            if isinstance(change, Remade):
                self._note(call, change.norm, change.name)
                stand_in = WeightStandIn(change, parent=call.layer.scope.rewound())
                return stand_in(jax.tree.leaves((call.args, call.kwargs))[0], train)
            return self._stand_in(call, change, train) if change else call.unchanged()

        with linen.intercepting(swap), nn.intercept_methods(self._skip_old_setup):
            yield

    def _change(self, call: Call) -> models.Norm | Remade | None:
        if not call.is_main or _is_new(call.layer):
            return None
        if kinds.only_normalizes(call):
            return self.plan.norm_at(call.path)
        return remake(self.plan, call.path, call.layer)

    def _note(self, call: Call, norm: models.Norm, name: str | None) -> None:
        self.swaps[call.path] = norm.kind, type(call.layer).__name__, name

    def _stand_in(self, call: Call, norm: models.Norm, train: bool) -> jax.Array:
        if kinds.is_batch_norm(call):  # The model may keep this one in a mode of its own.
            train = not kinds.is_in_inference(call)
        place = place_of(call, self.flow, self.plan.keeps_statistics)
        made = functools.partial(self._note, call, norm)
        stand_in = StandIn(norm, place, made, parent=call.layer.scope.rewound())
        try:
            return stand_in(call.x, train, mask_of(call))
        except flax.errors.ScopeCollectionNotFound as error:
            if not call.layer.is_initializing():
                raise
            raise InputError(
                f"model.norm={norm.kind} cannot go in at {place.name}, because the transform "
                "around it leaves out batch_stats. Add that to its variable_axes."
            ) from error

    def _skip_old_setup(
        self, proceed: Callable, args: tuple, kwargs: dict, call: InterceptorContext
    ) -> object:
        """An old norm that makes its variables in `setup` would leave them in the model."""
        layer = call.module
        is_old = call.method_name == "setup" and kinds.is_own_norm(layer) and not _is_new(layer)
        return None if is_old and self.plan.norm_at(layer.path) else proceed(*args, **kwargs)


def _is_new(layer: object) -> bool:
    """Whether the layer belongs to what was put in."""
    if isinstance(layer, StandIn | WeightStandIn):
        return True
    return isinstance(layer, nn.Module) and _is_new(layer.parent)
