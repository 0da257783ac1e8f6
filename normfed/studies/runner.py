"""Runs a study and writes its files.

A study is a module with three functions. `measure` runs the experiment and returns numbers that can
be saved as JSON. From those numbers alone, `draw` makes the figure and `findings` makes the text.
"""

import json
import math
import os
import textwrap
from types import ModuleType

import jax

from normfed import data
from normfed.errors import InputError, look_up
from normfed.plotting.style import styled
from normfed.studies import (
    batch_size,
    feature_scaling,
    obliteration,
    scale_invariance,
    two_clients,
)
from normfed.workdir import files

STUDIES: dict[str, ModuleType] = {
    "feature_scaling": feature_scaling,
    "batch_size": batch_size,
    "scale_invariance": scale_invariance,
    "obliteration": obliteration,
    "two_clients": two_clients,
}


def run(name: str, workdir: str | os.PathLike, mnist: str | os.PathLike | None = None) -> str:
    """Writes `<name>.png`, `<name>.pdf` and `<name>.json` in `workdir`, and returns the findings.

    Args:
      name: `feature_scaling`, `batch_size`, `scale_invariance`, `obliteration` or `two_clients`.
      workdir: the folder to write in.
      mnist: for `two_clients`, MNIST's path or TFDS name; by default it uses the embedded digits.
    """
    study, folder = look_up("study", name, STUDIES), files.as_path(workdir)
    if mnist is not None and study is not two_clients:
        raise InputError(f"Only the study two_clients takes MNIST. Leave it out for {name}.")
    arguments = () if mnist is None else (data.load(mnist),)
    folder.mkdir(parents=True, exist_ok=True)  # an unwritable folder should fail before training

    # By default, accelerators multiply matrices with too few bits for the exact identities that
    # the studies check.
    with jax.default_matmul_precision("highest"):
        numbers = study.measure(*arguments)
    files.write(folder / f"{name}.json", json.dumps(_without_nan(numbers)) + "\n")
    with styled():
        study.draw(numbers).save(folder, name)
    lines = [textwrap.fill(line, 100, subsequent_indent="  ") for line in study.findings(numbers)]
    return "\n".join([*lines, "", f"Figure and numbers: {folder / name}.png, .pdf, .json"])


def _without_nan(value: object) -> object:
    """Replaces NaN and infinity, which a diverged training gives and JSON cannot hold, by None."""
    if isinstance(value, dict):
        return {key: _without_nan(each) for key, each in value.items()}
    if isinstance(value, list):
        return [_without_nan(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value
