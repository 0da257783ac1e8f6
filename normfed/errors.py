"""The error that the launcher prints without a traceback."""

from collections.abc import Mapping
from typing import TypeVar

T = TypeVar("T")


class InputError(ValueError):
    """A config, data set, model or workdir that cannot be used. The message says what to change."""


def look_up(field: str, name: str, choices: Mapping[str, T]) -> T:
    """Returns `choices[name]`, or raises an error that lists the valid names."""
    if name not in choices:
        raise InputError(f"{field}={name!r} is not one of: {', '.join(choices)}.")
    return choices[name]
