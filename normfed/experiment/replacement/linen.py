"""Swaps a Linen model's norms. Its layers exist only during a call, so each call is intercepted."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import flax.errors
import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext

from normfed import models
from normfed.errors import InputError
from normfed.experiment.replacement.stand_in import StandIn, Swaps, mask_of, place_of
from normfed.federated.adapters import kinds, linen
from normfed.federated.adapters.calls import Call


def replace(module: nn.Module, norm: models.Norm, x: Any) -> tuple["Replaced", Swaps]:
    replaced = Replaced(module, norm)
    jax.eval_shape(lambda x: replaced.init(jax.random.key(0), x, True), x)
    return replaced, replaced.swaps


@dataclasses.dataclass(frozen=True, eq=False)
class Replaced(linen.Wrapper):
    """A Linen module whose norm layers are `norm`."""

    module: nn.Module
    norm: models.Norm
    swaps: Swaps = dataclasses.field(default_factory=dict)

    def init(self, rngs: Any, x: Any, train: bool) -> Any:
        with self._swapping(train):
            return self.module.init(_streams(rngs), x, **linen.mode(self.module, train))

    def apply(self, variables: Any, x: Any, train: bool, **options: Any) -> Any:
        options |= {"rngs": _streams(options.get("rngs", {})), **linen.mode(self.module, train)}
        with self._swapping(train):
            return self.module.apply(variables, x, **options)

    def diverts(self, call: Call) -> bool:
        return kinds.only_normalizes(call) and not _is_new(call.layer)

    @contextlib.contextmanager
    def _swapping(self, train: bool) -> Iterator[None]:
        def swap(call: Call) -> Any:
            return self._stand_in(call, train) if self.diverts(call) else call.unchanged()

        with linen.intercepting(swap), nn.intercept_methods(_skip_old_setup):
            yield

    def _stand_in(self, call: Call, train: bool) -> jax.Array:
        def made(name: str | None) -> None:
            self.swaps[call.path] = type(call.layer).__name__, name

        if kinds.is_batch_norm(call):  # The model may keep this one in a mode of its own.
            train = not kinds.is_in_inference(call)
        place = place_of(call)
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


def _is_new(layer: Any) -> bool:
    """Whether the layer belongs to the norm that was put in."""
    return isinstance(layer, StandIn) or (isinstance(layer, nn.Module) and _is_new(layer.parent))


def _skip_old_setup(proceed: Callable, args: tuple, kwargs: dict, call: InterceptorContext) -> Any:
    """An old norm that makes its variables in `setup` would leave them in the model."""
    is_old = kinds.is_own_norm(call.module) and not _is_new(call.module)
    return None if is_old and call.method_name == "setup" else proceed(*args, **kwargs)


def _streams(rngs: Any) -> dict[str, jax.Array]:
    """The caller's random streams, and one that keeps `nn.jit` from replaying another norm."""
    streams = dict(rngs) if isinstance(rngs, Mapping) else {"params": rngs}
    return streams | linen.unseen_stream(jax.random.key(0))
