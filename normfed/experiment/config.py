"""Makes, checks and lists configs."""

import difflib
import math
import numbers
import os
import textwrap
from collections.abc import Collection, Mapping
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict, config_dict

from normfed import data, methods, models, tasks  # noqa: F401 (Importing registers methods.)
from normfed.errors import InputError
from normfed.federated.attacks.base import TARGETS
from normfed.federated.optimizers import CLIENT_OPTIMIZERS, SERVER_OPTIMIZERS
from normfed.fields import FIELDS, Field
from normfed.workdir.record import by_dotted_name

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_CHOICES: dict[str, Collection[str]] = {
    "data.scaling": data.SCALINGS,
    "partition.kind": data.PARTITIONS,
    "partition.feature_shift": data.FEATURE_SHIFTS,
    "client.optimizer": CLIENT_OPTIMIZERS,
    "client.schedule": ("constant", "step", "exponential", "cosine"),
    "server.optimizer": SERVER_OPTIMIZERS,
    "attack.target": TARGETS,
    "compute.dtype": ("float32", "bfloat16"),
    "compute.precision": ("default", "high", "highest"),
    **methods.REGISTRY,
}
_PLUGIN_HINT = " If a plug-in brings it, name that with --plugin, or import it first."


def default_config() -> ConfigDict:
    """A small CNN on the embedded digits, with two classes for each client.

    It has the fields of every method that is registered by now. Setting any other is an error.
    """
    return as_config({})


def all_fields() -> dict[str, Field]:
    """Every config field by dotted name, with those of the methods at the end of their sections."""
    fields = FIELDS | methods.method_fields()
    sections = list(dict.fromkeys(name.partition(".")[0] for name in fields))
    return dict(sorted(fields.items(), key=lambda item: sections.index(item[0].partition(".")[0])))


def values_of(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The values by dotted name. Fields that the config lacks have their defaults."""
    defaults = {name: field.default for name, field in all_fields().items()}
    return defaults | by_dotted_name(ConfigDict(config).to_dict())


def as_config(values: Mapping[str, Any]) -> ConfigDict:
    """A locked config with these values by dotted name, unchecked, and defaults for the rest."""
    fields = all_fields()
    typed = {name: field.default for name, field in fields.items()} | dict(values)
    for name, field in fields.items():
        if typed[name] is None:
            typed[name] = config_dict.placeholder(field.kind)
    return ConfigDict(traverse_util.unflatten_dict(typed, sep=".")).lock()


def resolve(config: ConfigDict | Mapping[str, Any], **changes: Any) -> ConfigDict:
    """A checked copy with every field, and with `changes` by dotted name."""
    fields, values = all_fields(), values_of(config) | changes
    return as_config({name: checked(fields, name, value) for name, value in values.items()})


def parse(name: str, text: str) -> Any:
    """The checked value of a field, from its spelling on the command line."""
    fields = all_fields()
    field = _field(fields, name)
    kind = field.kind or type(field.default)
    if field.default is None and text.lower() == "none":
        return None
    try:
        value = _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        value = text
    return checked(fields, name, value)


def list_fields(config: ConfigDict) -> str:
    """Every field with its value and its meaning."""
    fields, lines = all_fields(), []
    for name, value in values_of(config).items():
        choices = f" One of: {', '.join(_CHOICES[name])}." if name in _CHOICES else ""
        meaning = textwrap.indent(textwrap.fill(fields[name].meaning + choices, 94), "    ")
        lines.append(f"{name} = {value!r}\n{meaning}")
    return "\n".join(lines)


def _field(fields: Mapping[str, Field], name: str) -> Field:
    if name in fields:
        return fields[name]
    section = name.partition(".")[0] + "."
    valid = [known for known in fields if known.startswith(section)]
    valid = valid or list(dict.fromkeys(known.partition(".")[0] for known in fields))
    close = [c for c in difflib.get_close_matches(name, fields, 1) if _is_similar(name, c)]
    close = close or [known for known in fields if known.endswith(f".{name}")]
    guess = f" Did you mean {close[0]}?" if close else ""
    hint = _PLUGIN_HINT if any(field.startswith(section) for field in methods.REGISTRY) else ""
    raise InputError(f"There is no config field {name!r}.{guess} Valid: {', '.join(valid)}.{hint}")


def _is_similar(name: str, other: str) -> bool:
    """A long section in common does not make two fields' names alike."""
    return difflib.SequenceMatcher(None, name.split(".")[-1], other.split(".")[-1]).ratio() >= 0.6


def checked(fields: Mapping[str, Field], name: str, value: Any) -> Any:
    """The value in the field's type, or an error that says which values are valid."""
    field = _field(fields, name)
    kind = field.kind or type(field.default)
    if value is None and field.default is None:
        return None
    if kind is bool:
        valid, expected = isinstance(value, bool), "true or false"
    elif kind is str:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        valid, expected = isinstance(value, str), "text"
        if name in _CHOICES and not (name == "model.name" and ":" in str(value)):
            valid = valid and value in _CHOICES[name]
            expected = f"one of: {', '.join(_CHOICES[name])}"
    else:
        number = isinstance(value, numbers.Integral if kind is int else numbers.Real)
        valid = number and not isinstance(value, bool) and field.least <= value < field.below
        valid, expected = valid and value != -math.inf, _valid_numbers(field, kind)
    if not valid:
        hint = _PLUGIN_HINT if name in methods.REGISTRY else ""
        raise InputError(f"{name}={value!r} is not {expected}.{hint}")
    return kind(value)


def _valid_numbers(field: Field, kind: type) -> str:
    bounds = [f"of at least {field.least}"] if math.isfinite(field.least) else []
    if math.isfinite(field.below):
        bounds.append(f"at most {field.below - 1:,}" if kind is int else f"below {field.below}")
    return f"{'an integer' if kind is int else 'a number'} {' and '.join(bounds)}".rstrip()
