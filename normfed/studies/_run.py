"""Runs a study and writes its files.

A study is a module of three functions: `measure` gives numbers that fit in JSON, and `draw` and
`describe` make the figure and the findings from those numbers alone.
"""

import json
import math
import os
import textwrap
from typing import Any

import jax

from normfed import data
from normfed.errors import InputError, choose
from normfed.report import _files, _style
from normfed.studies import (
    _batch_size,
    _feature_scaling,
    _obliteration,
    _scale_invariance,
    _two_clients,
)

STUDIES: dict[str, Any] = {
    "feature_scaling": _feature_scaling,
    "batch_size": _batch_size,
    "scale_invariance": _scale_invariance,
    "obliteration": _obliteration,
    "two_clients": _two_clients,
}


def run(name: str, workdir: str | os.PathLike, mnist: str | os.PathLike | None = None) -> str:
    """Writes `<name>.png`, `<name>.pdf` and `<name>.json` in `workdir`, and returns the findings.

    Args:
      name: `feature_scaling`, `batch_size`, `scale_invariance`, `obliteration` or `two_clients`.
      workdir: the folder to write in.
      mnist: for `two_clients`, MNIST's path or TFDS name; by default it uses the embedded digits.
    """
    study, folder = choose("study", name, STUDIES), _files.as_path(workdir)
    if mnist is not None and study is not _two_clients:
        raise InputError(f"Only the study two_clients takes MNIST. Leave it out for {name}.")
    arguments = () if mnist is None else (data.load(mnist),)
    folder.mkdir(parents=True, exist_ok=True)  # fails now rather than after a minute

    # An accelerator's default precision would blur the identities that the studies check.
    with jax.default_matmul_precision("highest"):
        numbers = study.measure(*arguments)
    _files.write(folder / f"{name}.json", json.dumps(_without_nan(numbers)) + "\n")
    with _style.styled():
        study.draw(numbers).save(folder, name)
    findings = [
        textwrap.fill(line, 100, subsequent_indent="  ") for line in study.describe(numbers)
    ]
    return "\n".join([*findings, "", f"Figure and numbers: {folder / name}.png, .pdf, .json"])


def _without_nan(value: Any) -> Any:
    """JSON has no NaN, so what diverged is null."""
    if isinstance(value, dict):
        return {key: _without_nan(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_nan(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
