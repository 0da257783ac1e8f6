"""Reads `model.norm_overrides`."""

from collections.abc import Callable
from typing import NamedTuple

from normfed.config import methods
from normfed.errors import InputError
from normfed.models.norms.base import Norm


class Override(NamedTuple):
    """A norm for the places after `conv` or `dense` layers, or for a pattern of their paths."""

    where: str
    norm: Norm


def parse(text: str, make_norm: Callable[[str], Norm] = Norm) -> list[Override]:
    """The entries of comma-separated `WHERE:NORM`."""
    overrides, known = [], methods.REGISTRY["model.norm"]
    for entry in filter(None, map(str.strip, text.split(","))):
        where, _, kind = map(str.strip, entry.rpartition(":"))
        if not where or not kind:
            raise InputError(
                f"model.norm_overrides has {entry!r}, but each entry must be WHERE:NORM, such as "
                "dense:layer."
            )
        if kind not in known:
            raise InputError(
                f"model.norm_overrides has {entry!r}, but {kind!r} is not one of: "
                f"{', '.join(known)}. If a plug-in brings it, name that with --plugin."
            )
        overrides.append(Override(where, make_norm(kind)))
    return overrides
