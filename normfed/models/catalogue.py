"""From `model.name` to a module: one that is registered, or one from the user's file."""

import functools
import inspect
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any, TypeGuard

import flax.linen as nn
from flax import nnx

from normfed import user_code
from normfed.config import methods
from normfed.config.settings import Settings
from normfed.errors import InputError, look_up
from normfed.models.norms import overrides
from normfed.models.norms.base import Norm

_REGISTERED = methods.REGISTRY["model.name"]


def create(name: str, num_classes: int, norm: Norm, **options: object) -> nn.Module:
    """Returns the model of that name. `options` are further arguments of its factory."""
    factory = look_up("model.name", name, methods.REGISTRY["model.name"])
    supplied = {"num_classes": num_classes, "norm": norm}
    taken = methods.signature(factory).parameters
    return factory(**{key: value for key, value in supplied.items() if key in taken}, **options)


def make_norm(settings: Settings, kind: str | None = None) -> Norm:
    """`model.norm`, or another kind with the same settings."""
    settings |= {"model.norm": kind or settings.model.norm}
    model = settings.model
    given: dict[str, Any] = {"momentum": model.norm_momentum, "epsilon": model.norm_epsilon}
    return Norm(
        model.norm,
        num_groups=model.num_groups,
        options=tuple(methods.options("model.norm", settings).items()),
        **{name: value for name, value in given.items() if value is not None},
    )


def make_overrides(settings: Settings) -> list[overrides.Override]:
    return overrides.parse(settings.model.norm_overrides, functools.partial(make_norm, settings))


def make_module(
    settings: Settings, num_classes: int, seed: int = 0, norm: Norm | None = None
) -> nn.Module | nnx.Module:
    """The module that the config names. An NNX module draws its weights here, from the seed."""
    name, norm = settings.model.name, norm or make_norm(settings)
    found = _REGISTERED[name] if name in _REGISTERED else _find(name)
    taken = _parameters(found)
    supplied: dict[str, object] = {"rngs": nnx.Rngs(seed)} if "rngs" in taken else {}
    with user_code.explaining_errors(f"Making model.name={name} fails"):
        if name in _REGISTERED:
            options = methods.options("model.name", settings)
            found = create(name, num_classes, norm, **options | supplied)
        elif callable(found) and not is_module(found):
            if "num_classes" in taken:
                supplied["num_classes"] = num_classes
            if _gets_norm(taken, settings):
                supplied["norm"] = norm.kind if _wants_name(taken["norm"]) else norm
            found = found(**supplied)
    if not is_module(found):
        raise InputError(
            f"model.name={name!r} gives a {type(found).__name__}, not a Linen module or an NNX "
            "module."
        )
    return found


def is_module(value: object) -> TypeGuard[nn.Module | nnx.Module]:
    return isinstance(value, nn.Module | nnx.Module)


def takes_norm(settings: Settings) -> bool:
    """Whether the factory that the config names gets `model.norm`, and places it itself."""
    name = settings.model.name
    if name in _REGISTERED:
        return "norm" in _parameters(_REGISTERED[name])
    path = Path(name.rpartition(":")[0]).expanduser()
    version = (path.resolve(), path.read_bytes()) if path.is_file() else None
    return _gets_norm(_parameters_by_name(name, version), settings)


def overrides_default_norm(settings: Settings) -> bool:
    """Whether `model.norm` takes the place of the default that a user's factory has for `norm`."""
    origins, model = settings.origins, settings.model
    is_set = "model.norm" in (*origins.chosen, *origins.derived)
    gives_way = model.replace_norms or (is_set and settings.rules.adapter_follows_model)
    return gives_way and model.name not in _REGISTERED


def _gets_norm(taken: Mapping[str, inspect.Parameter], settings: Settings) -> bool:
    """An argument whose default is a layer's class can take no norm of ours."""
    if "norm" not in taken:
        return False
    default = taken["norm"].default
    if default is inspect.Parameter.empty:
        return True
    return overrides_default_norm(settings) and isinstance(default, Norm | str | None)


def _wants_name(parameter: inspect.Parameter) -> bool:
    return isinstance(parameter.default, str) or parameter.annotation in (str, "str")


def _parameters(found: object) -> Mapping[str, inspect.Parameter]:
    return methods.signature(found).parameters if callable(found) and not is_module(found) else {}


@functools.lru_cache(maxsize=16)
def _parameters_by_name(name: str, version: Hashable) -> Mapping[str, inspect.Parameter]:
    """Checking a config asks several times, and the user's file may be slow to run."""
    return _parameters(_find(name))


def _find(name: str) -> object:
    place, _, attributes = name.rpartition(":")
    first, *rest = attributes.split(".")
    try:
        return functools.reduce(getattr, rest, user_code.namespace(place)[first])
    except (ImportError, OSError, AttributeError, KeyError, ValueError, SyntaxError) as error:
        raise InputError(f"model.name={name!r} cannot be loaded: {error!r}") from error
