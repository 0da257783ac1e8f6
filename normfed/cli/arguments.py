"""Reads `--plugin`, `--config`, `--config.FIELD`, `--sweep`, `--tune` and `--variant`.

`ml_collections.config_flags` does not serve here: it reads the config while the flags are parsed,
which is before the plug-ins have added their fields, and it takes no preset by name.
"""

import csv
import re
import runpy
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path

from ml_collections import ConfigDict

import normfed
from normfed import user_code
from normfed.config import choices
from normfed.config.fields import Value
from normfed.errors import InputError
from normfed.experiment import resolution, unused
from normfed.experiment.plan import Design

# The wheel has the presets inside the package; a clone has them beside it.
_PACKAGE = Path(normfed.__file__).parent
_PRESETS = _PACKAGE / "configs" if (_PACKAGE / "configs").is_dir() else _PACKAGE.parent / "configs"
_EXAMPLES = {
    "sweep": "model.norm=batch,layer",
    "tune": "client.learning_rate=0.01,0.03,0.1",
    "variant": "frozen:model.norm=batch,statistics.policy=freeze",
}


def import_plugin(place: str) -> None:
    """Runs a `.py` file or imports a module, which registers its methods."""
    try:
        user_code.namespace(place)
    except (ImportError, OSError, SyntaxError, TypeError) as error:
        hint = "" if place.endswith(".py") else " A file's name must end in .py."
        raise InputError(f"--plugin={place} cannot be imported: {error}.{hint}") from error


def read_config(name: str) -> ConfigDict:
    """Calls `get_config` in a file or a preset. `NAME:TEXT` passes it the text."""
    return read_config_file(name)[0]


def read_config_file(name: str) -> tuple[ConfigDict, Design]:
    """Like `read_config`, and also calls `get_comparison` if the file has it."""
    name, *parameter = name.split(":", 1)
    path, presets = Path(name).expanduser(), {p.stem: p for p in sorted(_PRESETS.glob("*.py"))}
    if not path.is_file():
        if path.stem not in presets or path.parent not in (Path(), Path("configs")):
            raise InputError(f"--config={name} is no file, and not one of: {', '.join(presets)}.")
        path = presets[path.stem]
    try:
        names = runpy.run_path(str(path))
        chosen = choices.choices_of(names["get_config"](*parameter))
    except (AttributeError, KeyError, TypeError, SyntaxError) as error:
        # ml_collections raises these for a mistyped field or value, and suggests the right one.
        cause = " ".join(str(error).split())
        raise InputError(
            f"get_config() in {path} fails: {type(error).__name__}: {cause} (--list_fields shows "
            "the valid fields.)"
        ) from error
    given = names.get("get_comparison", dict)()
    if not isinstance(given, Mapping) or given.keys() - set(Design._fields):
        keys = ", ".join(Design._fields)
        raise InputError(f"get_comparison() in {path} must give a dict with keys among: {keys}.")
    idle = unused.unused_fields(resolution.resolve(chosen, materials=None))
    return choices.from_file(chosen, idle), Design(**given)


def merge(of_file: Design, of_flags: Design, fixed: Collection[str], is_ablation: bool) -> Design:
    """The flags replace the file's variants, and its values of each field that they name.

    `fixed` are the fields that `--config.FIELD` sets, which the file then does not vary.
    """
    variants = of_flags.variants or of_file.variants
    for field in fixed:
        is_replaced = bool(variants) and all(field in variant for variant in variants.values())
        # An ablation adds the model as it is, which takes every field from the flags.
        if field in of_flags.tune or (is_replaced and not is_ablation):
            raise InputError(f"--config.{field} has no effect: --tune or every variant sets it.")
    named = {*fixed, *of_flags.tune, *of_flags.sweep}
    tune, sweep = (
        {field: values for field, values in each.items() if field not in named}
        for each in (of_file.tune, of_file.sweep)
    )
    baseline = of_flags.baseline or (None if of_flags.variants else of_file.baseline)
    return Design(variants, {**tune, **of_flags.tune}, {**sweep, **of_flags.sweep}, baseline)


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


def parse_sweep(specifications: Sequence[str], flag: str = "sweep") -> dict[str, list[Value]]:
    """Reads `FIELD=A,B,C`. A value with a comma goes in double quotes."""
    values: dict[str, list[Value]] = {}
    for specification in specifications:
        name, _, text = specification.removeprefix("config.").partition("=")
        if not text:
            raise InputError(f"--{flag}={specification} must look like {_EXAMPLES[flag]}.")
        items = next(csv.reader([text], skipinitialspace=True))
        values.setdefault(name, []).extend(choices.parse(name, item) for item in items)
    return values


def parse_variants(specifications: Sequence[str]) -> dict[str, dict[str, Value]]:
    """Reads `NAME:FIELD=VALUE,FIELD=VALUE`. A name alone stands for the config as it is."""
    variants: dict[str, dict[str, Value]] = {}
    for specification in specifications:
        name, colon, text = (part.strip() for part in specification.partition(":"))
        # Only a comma before another field ends a value, so `model.trainable=norms,head` is whole.
        items = [item.partition("=") for item in re.split(r",\s*(?=[\w.]+\s*=)", text) if item]
        if ("=" in name and not colon) or not all(equals for _, equals, _ in items):
            raise InputError(f"--variant={specification} must look like {_EXAMPLES['variant']}.")
        if name in variants:
            raise InputError(f"Two variants are called {name}. Give each its own name.")
        texts = {key.strip().removeprefix("config."): value.strip() for key, _, value in items}
        if len(texts) < len(items):
            raise InputError(f"The variant {name} sets a field twice.")
        variants[name] = {key: choices.parse(key, text.strip('"')) for key, text in texts.items()}
    return variants
