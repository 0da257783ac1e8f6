"""Picks some of a model's variables, by the role of their layer or by their path."""

import fnmatch
from collections.abc import Iterable, Sequence

from normfed.adapters.layers import Layers
from normfed.adapters.variables import Path, layer_name
from normfed.errors import InputError

# Comma-separated text, or a sequence of its parts.
Selection = str | Sequence[str]

_MOST_LISTED = 60


def terms_of(selection: Selection) -> list[str]:
    parts = selection.split(",") if isinstance(selection, str) else selection
    return [part.strip() for part in parts if part.strip()]


def choose_keys(name: str, selection: Selection, keys: Sequence[Path], layers: Layers) -> set[Path]:
    """Returns the keys that any term of the selection names.

    A term is `norms`, `head`, or a pattern such as `conv8_*` or `*/bias`. A pattern that matches a
    module's path names all the variables inside that module.

    Raises:
      InputError: if a term names none of the keys. `name` is the setting that the message blames.
    """
    roles = {"norms": layers.norms, "head": layers.head}
    paths = [(key, path) for key in keys for path in layers.paths_of(key[1:])]
    chosen = set()
    for term in terms_of(selection):
        if term in roles:
            found = {key for key, path in paths if is_inside(path, roles[term])}
        else:
            found = {key for key, path in paths if matches(path, term.strip("/"))}
        if not found:
            raise InputError(
                f"{name} has {term!r}, which names no parameter that could be trained. Use norms, "
                f"head, or patterns of these layers' paths: {_listed(keys)}."
            )
        chosen |= found
    return chosen


def is_inside(path: Path, modules: Iterable[Path]) -> bool:
    """Whether the variable at `path` belongs to one of these modules or to a part of one."""
    return any(
        path[:-1] == module or (module and path[: len(module)] == module) for module in modules
    )


def matches(path: Path, pattern: str) -> bool:
    """Whether the pattern names this path, or a module that it lies in."""
    return any(fnmatch.fnmatchcase("/".join(path[: i + 1]), pattern) for i in range(len(path)))


def _listed(keys: Sequence[Path]) -> str:
    names = list(dict.fromkeys(layer_name(key[1:-1]) for key in keys))
    return ", ".join(names[:_MOST_LISTED]) + (", ..." if names[_MOST_LISTED:] else "")
