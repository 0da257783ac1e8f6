"""The ConfigDict: makes one, and reads from it what the user has set. It goes no further."""

import difflib
import enum
import math
import numbers
import os
import textwrap
from collections.abc import Collection, Iterator, Mapping, Set
from typing import Any, NamedTuple

from ml_collections import ConfigDict, FieldReference

from normfed.config import methods
from normfed.config.fields import FIELDS, Field, Value, nested
from normfed.config.settings import Settings
from normfed.errors import InputError

_BOOLEANS = {"true": True, "1": True, "false": False, "0": False}
_PLUGIN_HINT = " If a plug-in brings it, name that with --plugin, or import it first."


class Source(enum.Enum):
    """What has set a field. That decides what happens if the setting has no effect.

    Each overrules those before it.
    """

    PROGRAM = enum.auto()
    FILE = enum.auto()  # The launcher's --config, whose settings the flags may leave idle.
    FLAG = enum.auto()
    VARIED = enum.auto()  # A sweep, a variant or tuning.


class Choice(NamedTuple):
    value: Value
    source: Source


Choices = dict[str, Choice]


class _Entry(FieldReference):
    """A field of a config. It reads as its default until it is set, and knows whether it was."""

    def __init__(self, value: Value, kind: type, source: Source | None = None) -> None:
        super().__init__(value, kind)
        self.source = source

    def set(self, value: object, type_safe: bool = True) -> None:
        super().set(value, type_safe)
        self.source = Source.PROGRAM

    def __setstate__(self, state: dict[str, object]) -> None:
        """A copy of a plain reference keeps only the value."""
        self.__dict__.update(state)


class _SpelledEntry(_Entry):
    """A field of text that takes a number or a list too."""

    def set(self, value: object, type_safe: bool = True) -> None:
        super().set(_spelled(value), type_safe)


def _spelled(value: object) -> object:
    """Such as `0.2` for 0.2, `3` for 3.0, and `a,b` for a list. Anything else stays as it is."""
    if isinstance(value, numbers.Real) and not isinstance(value, bool):
        if isinstance(value, numbers.Integral) or (value and float(value).is_integer()):
            return str(math.floor(value))
        return str(value) if value else ""
    if isinstance(value, str | bytes | Mapping) or not isinstance(value, Collection):
        return value
    items = [str(_spelled(item)) for item in value]
    items = sorted(items) if isinstance(value, Set) else items
    return ",".join('"{}"'.format(i.replace('"', '""')) if "," in i else i for i in items)


def default_config() -> ConfigDict:
    """A config in which nothing is set: a small CNN on the embedded digits.

    A field reads as its general default. Unless you set it, a run takes the value of the stored run
    that it continues, or the one that its methods, its model or its data call for.

    It has the fields of every method that is registered by now. Setting any other is an error.
    """
    return _as_config({}, {})


def all_fields() -> dict[str, Field]:
    """Every config field by dotted name, with those of the methods at the end of their sections."""
    fields = FIELDS | methods.method_fields()
    sections = list(dict.fromkeys(name.partition(".")[0] for name in fields))
    return dict(sorted(fields.items(), key=lambda item: sections.index(item[0].partition(".")[0])))


def choices_of(config: ConfigDict | Mapping[str, object]) -> Choices:
    """The checked values that are set in a config. None leaves a field unset."""
    fields = all_fields()
    return {
        name: Choice(checked(fields, name, value), source)
        for name, value, source in _entries(config, "")
        if source and (value is not None or name not in fields)
    }


def with_changes(
    config: ConfigDict | Mapping[str, object],
    changes: Mapping[str, object] | None = None,
    source: Source = Source.PROGRAM,
) -> ConfigDict:
    """A checked copy with every field, in which `changes` by dotted name are set too."""
    fields, before, changed = all_fields(), choices_of(config), as_choices(changes or {}, source)
    for name in before.keys() & changed.keys():
        if changed[name].value == fields[name].default:  # It only takes the config's value back.
            changed[name] = changed[name]._replace(source=before[name].source)
    return _as_config({}, before | changed)


def from_file(chosen: Choices, idle: Collection[str]) -> ConfigDict:
    """The launcher's config file. Its `idle` fields have no effect even before any flag."""
    of_file = {n: each._replace(source=Source.FILE) for n, each in chosen.items() if n not in idle}
    return _as_config({}, chosen | of_file)


def as_choices(values: Mapping[str, object], source: Source) -> Choices:
    fields = all_fields()
    return {name: Choice(checked(fields, name, value), source) for name, value in values.items()}


def without_requests(chosen: Choices) -> Choices:
    """None, and a schedule of no length, only ask for the value that a field has when unset."""
    return {
        name: choice
        for name, choice in chosen.items()
        if choice.value is not None and (name, choice.value) != ("client.decay_rounds", 0)
    }


def config_of(settings: Settings) -> ConfigDict:
    """A config that reads as these settings do. What was derived in them is left unset in it."""
    fixed = *settings.origins.chosen, *settings.origins.kept
    return _as_config(settings, {name: Choice(settings[name], Source.PROGRAM) for name in fixed})


def complete(stored: Settings) -> Settings:
    """A stored run's settings, checked, and with the fields of the methods that it never knew."""
    fields = all_fields()
    return stored | {
        name: checked(fields, name, stored.get(name, field.default))
        for name, field in fields.items()
    }


def _as_config(values: Mapping[str, Value], chosen: Choices) -> ConfigDict:
    fields = all_fields()
    entries = {}
    for name, default in ({n: field.default for n, field in fields.items()} | dict(values)).items():
        value, source = chosen.get(name, (default, None))
        # A stored run may have the fields of a plug-in that is not loaded.
        kind = fields[name].kind if name in fields else object
        entry = _SpelledEntry if name in fields and fields[name].any_spelling else _Entry
        entries[name] = entry(value, kind if value is None else type(value), source)
    return ConfigDict(nested(entries)).lock()


def _entries(config: Any, prefix: str) -> Iterator[tuple[str, object, Source | None]]:
    """Every value of a plain mapping counts as set."""
    is_config = isinstance(config, ConfigDict)
    for name, entry in (
        config.items(preserve_field_references=True) if is_config else config.items()
    ):
        if isinstance(config[name], ConfigDict | Mapping):
            yield from _entries(config[name], f"{prefix}{name}.")
        else:
            source = entry.source if isinstance(entry, _Entry) else Source.PROGRAM
            yield prefix + name, config[name], source


def parse(name: str, text: str) -> Value:
    """The checked value of a field, from its spelling on the command line."""
    fields = all_fields()
    field = _field(fields, name)
    kind = field.kind
    if field.default is None and text.lower() == "none":
        return None
    try:
        value = _BOOLEANS[text.lower()] if kind is bool else kind(text)
    except (KeyError, ValueError):
        value = text
    return checked(fields, name, value)


def list_fields(settings: Settings) -> str:
    """Every field with its value and its meaning."""
    fields, lines = all_fields(), []
    for name, field in fields.items():
        valid = methods.REGISTRY.get(name, field.choices)
        choices = f" One of: {', '.join(valid)}." if valid else ""
        meaning = textwrap.indent(textwrap.fill(field.meaning + choices, 94), "    ")
        lines.append(f"{name} = {settings[name]!r}\n{meaning}")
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


def checked(fields: Mapping[str, Field], name: str, value: Any) -> Value:
    """The value in the field's type, or an error that says which values are valid."""
    field = _field(fields, name)
    kind = field.kind
    if value is None and field.default is None:
        return None
    if kind is bool:
        valid, expected = isinstance(value, bool), "true or false"
    elif kind is str:
        value = os.fspath(value) if isinstance(value, os.PathLike) else value
        value = _spelled(value) if field.any_spelling else value
        valid, expected = isinstance(value, str), "text"
        choices = methods.REGISTRY.get(name, field.choices)
        if choices and not (name == "model.name" and ":" in str(value)):
            valid = valid and value in choices
            expected = f"one of: {', '.join(choices)}"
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
