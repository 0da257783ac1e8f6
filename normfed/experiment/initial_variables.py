"""The variables that a run starts from, if they are not random."""

from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from normfed import federated
from normfed.errors import InputError
from normfed.federated.variables import flatten, unflatten
from normfed.workdir import files
from normfed.workdir import models as model_files


def load(
    values: Mapping[str, Any], given: Mapping[str, Any] | None, model: federated.Model
) -> dict[str, Any] | None:
    """The variables that were passed as an argument or are named in the config, if any."""
    if given is None and values["initial_variables"]:
        given = read_variables(values["initial_variables"])
    return None if given is None else check_variables(given, model)


def complete(loaded: Mapping[str, Any] | None, initialize: Any, seed: int) -> dict[str, Any]:
    """All the variables that a run starts from."""
    return dict(loaded) if loaded else initialize(seed)


def read_variables(path: str) -> dict[str, Any]:
    try:
        return model_files.from_bytes(files.as_path(path).read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"initial_variables={path!r} is no readable msgpack: {error}") from error


def check_variables(given: Mapping[str, Any], model: federated.Model) -> dict[str, Any]:
    """Pretrained variables in the model's dtypes, or an error that names one that does not fit."""
    flat = flatten(given)
    for key in sorted(flat.keys() | model.shapes.keys()):
        has, needs = (
            jax.tree.map(np.shape, each[key]) if key in each else "nothing"
            for each in (flat, model.shapes)
        )
        if has != needs:
            name = "/".join(key)
            raise InputError(f"The initial variables have {has} at {name}; the model has {needs}.")
    cast = jax.tree.map(lambda like, value: np.asarray(value, like.dtype), model.shapes, flat)
    return unflatten(cast)
