"""The adapter for Linen models, whose layers it reaches through `nn.intercept_methods`."""

import abc
import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import flax.errors
import flax.linen as nn
import jax
from flax.linen.module import InterceptorContext

from normfed.errors import InputError
from normfed.federated import variables as flat
from normfed.federated.adapters.calls import Call, Interceptor, is_transparent, mode_arguments
from normfed.federated.variables import Path, Variables

_passes = itertools.count()


class Wrapper(abc.ABC):
    """Stands in for a Linen module, and runs other layers in place of some of its own."""

    @abc.abstractmethod
    def init(self, rngs: Any, x: Any, train: bool) -> Any:
        """As `nn.Module.init`."""

    @abc.abstractmethod
    def apply(self, variables: Any, x: Any, train: bool, **options: Any) -> Any:
        """As `nn.Module.apply`."""

    @abc.abstractmethod
    def diverts(self, call: Call) -> bool:
        """Whether the call never reaches the layer that it was meant for."""


def forward(
    module: nn.Module | Wrapper,
    variables: Variables,
    x: Any,
    train: bool,
    key: jax.Array,
    interceptor: Interceptor,
) -> tuple[Any, Variables]:
    diverts = module.diverts if isinstance(module, Wrapper) else lambda call: False
    try:
        with intercepting(lambda call: call.unchanged() if diverts(call) else interceptor(call)):
            output, changed = module.apply(
                flat.unflatten(variables), x, rngs=rngs(key), mutable=["batch_stats"],
                **mode(module, train),
            )  # fmt: skip
    except flax.errors.ModifyScopeVariableError as error:
        raise InputError(f"The model changes state outside batch_stats: {error}") from error
    return output, flat.flatten(changed)


def flatten(module: nn.Module, variables: Mapping[str, Any]) -> Variables:
    return flat.flatten(variables)


def unflatten(variables: Variables) -> dict[str, Any]:
    return flat.unflatten(variables)


def rngs(key: jax.Array) -> dict[str, jax.Array]:
    """Flax derives every stream that a model asks for from that of "params"."""
    return {"params": key} | unseen_stream(key)


def unseen_stream(key: jax.Array) -> dict[str, jax.Array]:
    """`nn.jit` would replay an earlier trace of its module, out of an interceptor's reach.

    A random stream with a name that it has never seen makes it trace again.
    """
    return {f"unused {next(_passes)}": key}


def mode(module: nn.Module | Wrapper, train: bool) -> dict[str, Any]:
    """The arguments that put a model in its mode.

    A model that takes only its input has no mode. One whose further arguments are all unknown gets
    `train` and fails, which is better than training in whatever mode it defaults to.
    """
    if isinstance(module, Wrapper):
        return {"train": train}
    if len(inspect.signature(module.__call__).parameters) == 1 and not _takes_any(module):
        return {}
    arguments = mode_arguments(module, train)
    return arguments if arguments and "train" not in arguments else {"train": train}


def _takes_any(module: nn.Module) -> bool:
    parameters = inspect.signature(module.__call__).parameters.values()
    return any(each.kind in (each.VAR_POSITIONAL, each.VAR_KEYWORD) for each in parameters)


def intercepting(
    interceptor: Interceptor, place: Callable[[], Path] = tuple
) -> contextlib.AbstractContextManager:
    """Sends the calls of all Linen layers through `interceptor`. Paths start with `place()`."""

    def intercept(proceed: Callable, args: tuple, kwargs: dict, context: InterceptorContext) -> Any:
        layer = context.module
        if layer.scope is None or context.method_name == "setup" or is_transparent(layer):
            return proceed(*args, **kwargs)
        method = inspect.unwrap(context.orig_method.func)  # type: ignore[attr-defined]
        get = functools.partial(layer.scope.get_variable, "batch_stats")
        put = functools.partial(layer.scope.put_variable, "batch_stats")
        path = (*place(), *layer.path)
        return interceptor(Call(layer, path, method, proceed, args, kwargs, get, put))

    return nn.intercept_methods(intercept)
