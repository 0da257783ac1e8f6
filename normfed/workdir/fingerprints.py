"""Compares the fingerprints of two runs, which tell apart what their configs cannot.

    data               a hash of all examples
    initial_variables  a hash of the pretrained variables, or None
    partition          a hash of the clients in `partition.file`; absent without that
    model              the class and fields of the user's own model as text, or None
    code               None for a run of built-in parts only, or absent if unknown. Otherwise:
        software         a hash of the versions of normfed, JAX and Flax, and of the backend
        model            a hash of the program that the model traces to, or None if it is built in
        methods          likewise for the round, or None if it has no method from a plug-in
        shapes           a hash of the names, shapes and types of the model's variables
        outputs          the model's outputs for fixed inputs and variables

A program's hash notices any edit that changes the computation, and no other. But other software
traces the same source to another program, so across versions the shapes and outputs decide.

A run records a hash of the program that your model and plug-ins trace to. Any edit that changes the
computation is refused, wherever it is. Comments and renamed variables are accepted.

Another backend, or another version of normfed, JAX, Flax or optax, traces the same source to
another program. A model is then compared by its variables' shapes and by its outputs for fixed
inputs, to within 2%, which misses an edit that only affects training, such as a dropout rate. A
plug-in's policy, correction, transform or aggregator is then not compared, and a warning says so.
"""

from collections.abc import Mapping
from typing import NotRequired, TypedDict

import numpy as np

# The largest relative difference between outputs that counts as another machine's rounding.
_ROUNDING = 0.02


class Code(TypedDict):
    software: str
    model: str | None
    methods: str | None
    shapes: str
    outputs: list[float]


class Fingerprints(TypedDict):
    data: str
    initial_variables: str | None
    model: str | None
    partition: NotRequired[str]
    code: NotRequired[Code | None]


def describes(field: str, config: Mapping[str, object]) -> bool:
    """Whether, in a run that has the fingerprint `model`, that takes the place of this field."""
    if config.get("model.replace_norms"):
        return field == "model.name"
    if config.get("model.norm_overrides"):
        return field in ("model.name", "model.norm")
    still_apply = "model.trainable", "model.private", "model.replace_norms", "model.norm_overrides"
    return field.startswith("model.") and field not in still_apply


def changed_code(a: Fingerprints, b: Fingerprints) -> str | None:
    """Returns `model` or `methods` if that part of the user's code differs between two runs."""
    first, second = a.get("code"), b.get("code")
    if not first or not second:
        return None
    if first["software"] == second["software"]:
        if first["model"] != second["model"]:
            return "model"
        return "methods" if first["methods"] != second["methods"] else None
    if first["shapes"] != second["shapes"] or len(first["outputs"]) != len(second["outputs"]):
        return "model"
    difference = np.linalg.norm(np.subtract(first["outputs"], second["outputs"]))
    return "model" if difference > _ROUNDING * np.linalg.norm(first["outputs"]) else None


def same_code(a: Fingerprints, b: Fingerprints) -> bool:
    """Whether two runs of one config trained with the same code, as far as their records show."""
    return changed_code(a, b) is None
