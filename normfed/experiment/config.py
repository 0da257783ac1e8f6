"""Makes, checks and edits configs."""

import difflib
import numbers
import os
import textwrap
from collections.abc import Mapping
from typing import Any

from flax import traverse_util
from ml_collections import ConfigDict, config_dict

from normfed.errors import InputError
from normfed.experiment.fields import FIELDS, Field

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}


def default_config() -> ConfigDict:
    """A small CNN on the embedded digits, two classes a client. A new field name is an error."""
    return _build({name: field.default for name, field in FIELDS.items()})


def flatten(config: ConfigDict | Mapping[str, Any]) -> dict[str, Any]:
    """The values by dotted name. Fields that the config lacks have their defaults."""
    values = traverse_util.flatten_dict(ConfigDict(config).to_dict(), sep=".")
    return {name: field.default for name, field in FIELDS.items()} | values


def resolve(config: ConfigDict | Mapping[str, Any], **changes: Any) -> ConfigDict:
    """A checked copy with every field, and with `changes` by dotted name."""
    return _build({name: _checked(name, v) for name, v in (flatten(config) | changes).items()})


def parse(name: str, text: str) -> Any:
    """The checked value of a field, from its spelling on the command line."""
    field = _field(name)
    kind = field.kind or type(field.default)
    if field.default is None and text.lower() == "none":
        return None
    try:
        value = _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        value = text
    return _checked(name, value)


def describe(config: ConfigDict) -> str:
    """Every field with its value and its meaning."""
    lines = []
    for name, value in flatten(config).items():
        field = FIELDS[name]
        choices = f" One of: {', '.join(field.choices)}." if field.choices else ""
        meaning = textwrap.indent(textwrap.fill(field.meaning + choices, 94), "    ")
        lines.append(f"{name} = {value!r}\n{meaning}")
    return "\n".join(lines)


def _build(values: Mapping[str, Any]) -> ConfigDict:
    typed = {
        name: config_dict.placeholder(FIELDS[name].kind) if value is None else value
        for name, value in values.items()
    }
    return ConfigDict(traverse_util.unflatten_dict(typed, sep=".")).lock()


def _field(name: str) -> Field:
    if name in FIELDS:
        return FIELDS[name]
    section = name.partition(".")[0] + "."
    valid = [known for known in FIELDS if known.startswith(section)]
    valid = valid or list(dict.fromkeys(known.partition(".")[0] for known in FIELDS))
    close = difflib.get_close_matches(name, FIELDS, 1)
    guess = f" Did you mean {close[0]}?" if close else ""
    raise InputError(f"There is no config field {name!r}.{guess} Valid: {', '.join(valid)}.")


def _checked(name: str, value: Any) -> Any:
    field = _field(name)
    kind = field.kind or type(field.default)
    if value is None and field.default is None:
        return None
    if kind is bool:
        valid, expected = isinstance(value, bool), "true or false"
    elif kind is str:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        valid, expected = isinstance(value, str), "text"
        if field.choices and not (name == "model.name" and ":" in str(value)):
            valid, expected = value in field.choices, f"one of: {', '.join(field.choices)}"
    else:
        number = isinstance(value, numbers.Integral if kind is int else numbers.Real)
        valid = number and not isinstance(value, bool) and field.least <= value < field.below
        bound = f" and below {field.below}" if field.below < float("inf") else ""
        expected = f"{'an integer' if kind is int else 'a number'} of at least {field.least}{bound}"
    if not valid:
        raise InputError(f"{name}={value!r} is not {expected}.")
    return kind(value)
