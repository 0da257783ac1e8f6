"""Reads `--plugin`, `--config`, `--config.FIELD` and `--sweep`.

`ml_collections.config_flags` does not serve here: it reads the config while the flags are parsed,
which is before the plug-ins have added their fields, and it takes no preset by name.
"""

import csv
import runpy
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ml_collections import ConfigDict

import normfed
from normfed.errors import InputError
from normfed.experiment import config as configs
from normfed.experiment import user_code

# The wheel has the presets inside the package; a clone has them beside it.
_PACKAGE = Path(normfed.__file__).parent
_PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"


def import_plugin(place: str) -> None:
    """Runs a `.py` file or imports a module, which registers its methods."""
    try:
        user_code.namespace(place)
    except (ImportError, OSError, SyntaxError, TypeError) as error:
        hint = "" if place.endswith(".py") else " A file's name must end in .py."
        raise InputError(f"--plugin={place} cannot be imported: {error}.{hint}") from error


def read_config(name: str) -> ConfigDict:
    """Calls `get_config` in a file or a preset. `NAME:TEXT` passes it the text."""
    name, *parameter = name.split(":", 1)
    path, presets = Path(name).expanduser(), {p.stem: p for p in sorted(_PRESETS.glob("*.py"))}
    if not path.is_file():
        if path.stem not in presets or path.parent not in (Path(), Path("configs")):
            raise InputError(f"--config={name} is no file, and not one of: {', '.join(presets)}.")
        path = presets[path.stem]
    try:
        return configs.resolve(runpy.run_path(str(path))["get_config"](*parameter))
    except (AttributeError, KeyError, TypeError, SyntaxError) as error:
        # ml_collections raises these for a mistyped field or value, and suggests the right one.
        cause = " ".join(str(error).split())
        raise InputError(
            f"get_config() in {path} fails: {type(error).__name__}: {cause} (--list_fields shows "
            "the valid fields.)"
        ) from error


def split_overrides(argv: Sequence[str]) -> tuple[list[str], dict[str, str]]:
    """Takes `--config.FIELD=VALUE`, `--config.FIELD VALUE` and a bare boolean out of `argv`.

    Returns the other words, and each field's value as text.
    """
    rest, overrides, words = [], {}, list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("--config."):
            rest.append(word)
            continue
        name, equals, text = word.removeprefix("--config.").partition("=")
        if not equals:
            text = words.pop(0) if words and not words[0].startswith("--") else "true"
        overrides[name] = text
    return rest, overrides


def parse_sweep(specifications: Sequence[str]) -> dict[str, list[Any]]:
    """Reads `FIELD=A,B,C`. A value with a comma goes in double quotes."""
    values: dict[str, list[Any]] = {}
    for specification in specifications:
        name, _, text = specification.removeprefix("config.").partition("=")
        if not text:
            raise InputError(f"--sweep={specification} must look like model.norm=batch,layer.")
        items = next(csv.reader([text], skipinitialspace=True))
        values.setdefault(name, []).extend(configs.parse(name, item) for item in items)
    return values
