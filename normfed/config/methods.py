"""The registry of methods: the named values of the config fields that choose one.

normfed's own methods and those of a plug-in are registered alike, each by its own file. A method is
a factory, and its keyword arguments become config fields. `docs/methods.md` shows how to write one.
"""

import functools
import inspect
import re
import sys
import types
import typing
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

from normfed.config.fields import FIELDS, Field, Value
from normfed.errors import InputError, look_up

Factory = TypeVar("Factory", bound=Callable[..., object])

# For each field that chooses a method, the factories by name.
REGISTRY: dict[str, dict[str, Callable[..., Any]]] = {
    "statistics.policy": {},
    "model.norm": {},
    "model.name": {},
    "client.correction": {},
    "server.aggregator": {},
    "compression.kind": {},
    "task.kind": {},
    "attack.kind": {},
}

# The file that registered each method, which the report needs to write a command that runs it.
_FILES: dict[tuple[str, str], str | None] = {}
_DEFAULTS: dict[tuple[str, str], Mapping[str, Value]] = {}

# The run passes these to a factory that takes them. Flax sets a module's `name` and `parent`.
_SUPPLIED = {"planned_rounds", "num_classes", "norm", "rngs", "model_layers", "rules"}
_SET_BY_FLAX = {"name", "parent"}
_PLAIN_TYPES = (bool, int, float, str)


class Range(NamedTuple):
    """The valid values of a method's numeric field, as in `Annotated[float, Range(0, below=1)]`.

    Attributes:
      least: the smallest valid value.
      below: the bound that values stay under.
      traced: whether the factory also works when it gets the value as a traced JAX scalar. A sweep
        over such a field then compiles only once. It applies to floats that the round uses.
    """

    least: float = -float("inf")
    below: float = float("inf")
    traced: bool = False


def register(
    field: str, name: str, factory: Factory, *, defaults: Mapping[str, Value] | None = None
) -> Factory:
    """Adds a method, so that `field=name` works in configs, flags, sweeps and reports.

    Each argument of the factory whose default is a number, a boolean, a string or None becomes a
    config field in the section of `field`. Its line under `Args:` in the docstring is its help.

        def slow(slow_momentum: float = 0.9) -> Policy: ...

        register("statistics.policy", "slow", slow)  # Adds statistics.slow_momentum too.

    Args:
      field: `statistics.policy`, `model.norm`, `model.name`, `client.correction`,
        `server.aggregator`, `compression.kind`, `task.kind` or `attack.kind`.
      name: the new value of that field, which is also the method's label in reports.
      factory: makes the method: a `Policy`, a norm layer or `NormMethod`, a Flax model, a
        `Correction`, an `Aggregator`, a `Transform`, a `Task` or an `Attack`, in that order.
      defaults: by dotted name, the values that the method calls for in general fields, such as a
        model's usual `model.norm`. They apply where the user sets none.

    Returns:
      The factory.
    """
    if field not in REGISTRY:
        raise InputError(f"{field!r} takes no methods. It is not one of: {', '.join(REGISTRY)}.")
    factories = REGISTRY[field]
    if not isinstance(name, str) or not re.fullmatch(r"\w[\w.+-]*", name):
        raise InputError(f"{name!r} cannot name a method. Use letters, digits and underscores.")
    if not callable(factory) or not hasattr(getattr(factory, "func", factory), "__name__"):
        raise InputError(
            f"The factory of {field}={name} must be a function or a class that makes the method, "
            f"not an instance of {type(factory).__name__}."
        )
    for key in (defaults or {}).keys() - FIELDS.keys():
        raise InputError(f"The defaults of {field}={name} name {key!r}, which is no general field.")
    # Running a file or a notebook cell again may replace its own method, but nobody else's.
    if name in factories and _source(factories[name]) != _source(factory):
        raise InputError(f"{field}={name} is taken by {_source(factories[name])}. Rename yours.")
    _check_arguments(field, name, factory)
    factories[name] = factory
    _DEFAULTS[field, name] = dict(defaults or {})
    _FILES[field, name] = sys._getframe(1).f_globals.get("__file__")
    return factory


def make(field: str, values: Mapping[str, Any], **supplied: object) -> Any:
    """Makes the method that `values`, a config by dotted field name, chooses in `field`."""
    factory = look_up(field, values[field], REGISTRY[field])
    taken = signature(factory).parameters
    return factory(**options(field, values), **{k: v for k, v in supplied.items() if k in taken})


def options(field: str, values: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that a config gives to the factory that it chooses in `field`."""
    taken = arguments(field, values[field])
    return {argument: values[key] for key, argument in taken.items() if key in values}


def arguments(field: str, name: str) -> dict[str, str]:
    """By dotted field name, the arguments of a method's factory that a config may fill."""
    section = field.partition(".")[0]
    return {f"{section}.{p.name}": p.name for p in _parameters(REGISTRY[field][name])}


def method_fields(*, built_in_only: bool = False) -> dict[str, Field]:
    """The config fields that the registered methods bring, by dotted name."""
    fields: dict[str, Field] = {}
    for field, factories in REGISTRY.items():
        for name, factory in factories.items():
            if not built_in_only or is_built_in(field, name):
                own = _fields_of(field, name, factory)
                fields |= {key: value for key, value in own.items() if key not in fields}
    return {key: value for key, value in fields.items() if key not in FIELDS}


def defaults(field: str, name: str) -> dict[str, Value]:
    """The values that a method calls for: its factory's defaults, and its `defaults=`."""
    own = {key: each.default for key, each in own_fields(field, name).items()}
    return own | dict(_DEFAULTS.get((field, name), {}))


def own_fields(field: str, name: str) -> dict[str, Field]:
    """The fields that a method brings, with its own defaults and ranges."""
    return _fields_of(field, name, REGISTRY[field][name])


def constant_fields(field: str, name: str) -> set[str]:
    """The fields that a method's factory takes, and needs as Python values."""
    own = own_fields(field, name)
    return {key for key in arguments(field, name) if key not in own or not own[key].traced}


def inherited_attributes(factory: Callable[..., object]) -> set[str]:
    """The attributes that a layer's class has from a Flax layer, and leaves as they are there.

    They do not become config fields, as a subclass of `nn.BatchNorm` would bring ten.
    """
    cls, inherited = getattr(factory, "func", factory), set()
    for base in reversed(getattr(cls, "__mro__", ())):
        declared = vars(base).get("__annotations__", {}).keys() | vars(base).keys()
        if base.__module__.startswith(("flax.", "normfed.linen")):
            inherited |= declared
        else:
            inherited -= declared
    return inherited - getattr(factory, "keywords", {}).keys()


def is_built_in(field: str, name: str) -> bool:
    """Whether the method is one of normfed's own, and not from a plug-in."""
    return getattr(REGISTRY[field].get(name), "__module__", "").startswith("normfed.")


def source_file(field: str, name: str) -> str | None:
    """The plug-in that registered a method. None for normfed's own, or if it has no file."""
    return None if is_built_in(field, name) else _FILES.get((field, name))


def summary(field: str, name: str) -> str:
    """The first line of the method's docstring."""
    return (inspect.getdoc(REGISTRY[field][name]) or name).partition("\n")[0]


def signature(factory: Callable[..., object], eval_str: bool = False) -> inspect.Signature:
    """Like `inspect.signature`, which for an NNX class gives only that of its metaclass."""
    if isinstance(factory, type) and type(factory).__module__.startswith("flax.nnx"):
        factory = functools.partial(factory.__init__, None)  # type: ignore[misc]
    return inspect.signature(factory, eval_str=eval_str)


def _source(factory: Callable[..., object]) -> str:
    function = getattr(factory, "func", factory)  # A `functools.partial` has no name.
    return f"{function.__module__}.{function.__qualname__}"


def _parameters(factory: Callable[..., object]) -> list[inspect.Parameter]:
    return [
        parameter
        for parameter in signature(factory).parameters.values()
        if parameter.name not in _SUPPLIED | _SET_BY_FLAX | inherited_attributes(factory)
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def _check_arguments(field: str, name: str, factory: Callable[..., object]) -> None:
    """An argument may share a field that exists, but must not be given a value that it did not ask
    for: a correction's `momentum=0.5` would silently become `client.momentum`, which is 0.

    Methods of one kind are never in the same run, so each may have its own default.
    """
    existing, of_rivals = dict(FIELDS), dict[str, Field]()
    for other_field, factories in REGISTRY.items():
        for other, other_factory in factories.items():
            if (other_field, other) != (field, name):
                (of_rivals if other_field == field else existing).update(
                    _fields_of(other_field, other, other_factory)
                )
    for parameter in _parameters(factory):
        key = f"{field.partition('.')[0]}.{parameter.name}"
        required = parameter.default is parameter.empty
        if required and key not in existing | of_rivals:
            raise InputError(
                f"The argument {parameter.name} of {field}={name} needs a default, which becomes "
                f"the default of the config field {key}."
            )
        theirs = existing.get(key) or of_rivals.get(key)
        if required or not theirs or theirs.default == parameter.default:
            continue
        own = _fields_of(field, name, factory).get(key)
        if key in existing or not own or own.kind is not theirs.kind:
            raise InputError(
                f"The argument {parameter.name} of {field}={name} would be the config field {key}, "
                f"which exists with the default {theirs.default!r}. Rename it, for example "
                f"to {name}_{parameter.name}, or drop its default to share that field."
            )


@functools.cache
def _fields_of(field: str, name: str, factory: Callable[..., object]) -> dict[str, Field]:
    fields = {}
    for parameter in _parameters(factory):
        kind, valid = _annotated_type(factory, parameter)
        default = parameter.default
        if isinstance(default, _PLAIN_TYPES):
            # `rate: float = 1` takes fractions too.
            default = float(default) if kind is float and type(default) is int else default
            kind = type(default)
        elif default is not None or kind is None:
            continue  # A function or a dtype has no spelling as a flag, and keeps its default.
        meaning = _documented(factory, parameter.name) or f"An argument of {field}={name}."
        key = f"{field.partition('.')[0]}.{parameter.name}"
        traced = valid.traced and kind is float and not field.startswith(("model.", "task."))
        fields[key] = Field(
            default, meaning, kind, valid.least, valid.below, traced=traced, follows=(field,)
        )
    return fields


def _annotated_type(
    factory: Callable[..., object], parameter: inspect.Parameter
) -> tuple[type | None, Range]:
    """The plain type in an annotation such as `Annotated[float | None, Range(0)]`, if any."""
    annotation, valid = parameter.annotation, Range()
    if isinstance(annotation, str):  # The file has `from __future__ import annotations`.
        annotation = signature(factory, eval_str=True).parameters[parameter.name].annotation
    if typing.get_origin(annotation) is typing.Annotated:
        annotation, *extras = typing.get_args(annotation)
        valid = next((extra for extra in extras if isinstance(extra, Range)), valid)
    is_union = typing.get_origin(annotation) in (typing.Union, types.UnionType)
    options = typing.get_args(annotation) if is_union else (annotation,)
    return next((option for option in options if option in _PLAIN_TYPES), None), valid


def _documented(factory: Callable[..., object], argument: str) -> str:
    """An argument's entry in a Google-style docstring, as a sentence."""
    docstring = inspect.getdoc(getattr(factory, "func", factory)) or ""
    entry = re.search(rf"(?m)^( +){argument}: (.*(?:\n\1 +.*)*)", docstring)
    text = " ".join(entry[2].split()) if entry else ""
    return text[:1].upper() + text[1:]
