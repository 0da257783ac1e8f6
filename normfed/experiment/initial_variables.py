"""The variables that a run starts from, if they are not random."""

import contextlib
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from absl import logging

from normfed import models
from normfed.errors import InputError
from normfed.experiment import pretrained
from normfed.federated.adapters.base import Model
from normfed.federated.selection import is_inside
from normfed.federated.variables import Variables, layer_name
from normfed.settings import Settings
from normfed.workdir import files, record
from normfed.workdir import models as model_files

EARLIER_RUN = "the run that wrote initial_variables"


def load(
    settings: Settings, given: Any, network: models.Pretrained | None, model: Model
) -> dict[str, Any] | None:
    """The variables that were passed as an argument or are named in the config, if any.

    They are in the model's own tree and types, and may be only some of its variables. They take the
    place of the weights of `model.pretrained`, which then still gives the sizes and the scaling.
    """
    if given is None and settings.initial_variables:
        given = read_variables(settings.initial_variables)
    if given is not None:
        flat = check_variables(model.flatten(given), model)
        if network:
            logging.info("The initial variables replace the weights of model.pretrained.")
    elif network:
        flat = pretrained.variables(settings.model.pretrained, network, model)
    else:
        return None
    shapes = {key: model.shapes[key] for key in flat}
    return model.unflatten(jax.tree.map(lambda like, x: np.asarray(x, like.dtype), shapes, flat))


def complete(loaded: Any, model: Model, initialize: Callable[[int], Any], seed: int) -> Any:
    """All the variables that a run starts from."""
    flat = model.flatten(loaded or {})
    if flat.keys() != model.shapes.keys():
        flat = model.flatten(initialize(seed)) | flat
    return model.unflatten(flat)


def read_variables(path: str) -> dict[str, Any]:
    try:
        return model_files.from_bytes(files.as_path(path).read_bytes())
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"initial_variables={path!r} is no readable msgpack: {error}") from error


def settings_beside(path: str) -> Settings | None:
    """Those of the run that wrote this file, if it is still in its workdir."""
    with contextlib.suppress(InputError):  # Another program's config.json may lie beside it.
        found = record.read_record(files.as_path(path).parent)
        return record.settings_of(found) if found else None
    return None


def check_variables(flat: Variables, model: Model) -> Variables:
    """The variables that fit the model, or an error that names one that does not.

    The head is left out if it is missing, or if it has another number of outputs.
    """
    in_head = [key for key in model.shapes if is_inside(key[1:], model.layers.head)]
    lacks_head = not any(key in flat for key in in_head)
    has_other_head = all(
        key in flat and _differs_in_outputs(np.shape(flat[key]), model.shapes[key].shape)
        for key in in_head
    )
    fresh = set(in_head) if lacks_head or has_other_head else set()
    if fresh == model.shapes.keys():  # Nothing at all would be loaded.
        fresh = set()
    # A head that does not fit is mostly the consequence of another layer's size, so it comes last.
    keys = (flat.keys() | model.shapes.keys()) - fresh
    for key in sorted(keys, key=lambda key: (key in in_head, key)):
        has, needs = (
            jax.tree.map(np.shape, each[key]) if key in each else "nothing"
            for each in (flat, model.shapes)
        )
        if has != needs:
            name = "/".join(key)
            raise InputError(f"The initial variables have {has} at {name}; the model has {needs}.")
    if fresh:
        logging.info(
            "Loaded the initial variables. The head (%s) is fresh, since they have %s.",
            layer_name(model.layers.head[0]),
            "none" if lacks_head else "one for another number of outputs",
        )
    return {key: value for key, value in flat.items() if key not in fresh}


def _differs_in_outputs(a: tuple[int, ...], b: tuple[int, ...]) -> bool:
    return a != b and a[:-1] == b[:-1]
