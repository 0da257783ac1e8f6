"""Turns config fields into the words that label methods and settings."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from normfed.config.fields import FIELDS
from normfed.workdir.runs import Run

# The value of each of these is the name of a method, and follows the norm's in a label.
CHOICES = "statistics.policy", "client.correction", "server.aggregator", "compression.kind"

_OF_METHODS = (
    *CHOICES,
    *("model.num_groups", "model.norm_momentum", "model.norm_epsilon"),
    *("model.trainable", "model.private"),
)
_WORDS = {
    "client.epochs": "local epochs",
    "partition.num_clients": "clients",
    "privacy.epsilon": "epsilon",
}
_OBVIOUS = re.compile(r"^(client|statistics|partition|model)\.(?!name$|kind$)|\.(name|kind)$")


def printable(value: Any) -> str:
    """Returns the value as one line of text, with any control characters spelled out."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def words(field: str) -> str:
    """Such as `learning rate` for `client.learning_rate`, and `data` for `data.name`."""
    return _WORDS.get(field) or printable(re.sub(r"[._]", " ", _OBVIOUS.sub("", field)))


def describe(values: Mapping[str, Any]) -> str:
    """Such as `learning rate 0.1, not centralized`."""

    def phrase(field: str, value: Any) -> str:
        if isinstance(value, bool):
            return words(field) if value else f"not {words(field)}"
        return f"{words(field)} {value_text(value)}"

    return ", ".join(phrase(field, value) for field, value in values.items())


def value_text(value: Any) -> str:
    if value is None or value == "":
        return "unset"
    return f"{value:.12g}" if isinstance(value, float) else printable(value)


def defaults(run: Run) -> dict[str, Any]:
    """The default of each field that the run knows."""
    return {name: field.default for name, field in FIELDS.items()} | run.record["defaults"]


def is_of_method(field: str, runs: Iterable[Run]) -> bool:
    """Whether the field tells methods apart, and not the settings that they are compared in."""
    if field.startswith(("task.", "attack.")):
        return False
    return field in _OF_METHODS or any(field in run.record["defaults"] for run in runs)


def listed(names: Iterable[str]) -> str:
    """Such as `a, b and c`. Names that have a comma are parted by semicolons."""
    *others, last = names
    separator = "; " if any("," in name for name in others) else ", "
    return " and ".join(filter(None, [separator.join(others), last]))
