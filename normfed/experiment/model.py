"""From a config to a model, built in or the user's, and to its initial variables."""

import functools
import inspect
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np

from normfed import federated, methods, models
from normfed.errors import InputError
from normfed.experiment import user_code
from normfed.federated.variables import flatten, unflatten
from normfed.models.catalogue import takes_norm
from normfed.workdir import files
from normfed.workdir import models as model_files


def chosen_methods(values: Mapping[str, Any], given_model: bool) -> list[str]:
    """The fields of the registry whose choice matters. `model.norm` does not in an own model."""
    fields = list(methods.REGISTRY)
    if given_model or values["model.name"] not in models.MODELS:
        return [field for field in fields if not field.startswith("model.")]
    return [field for field in fields if field != "model.norm" or takes_norm(values["model.name"])]


def make_norm(values: Mapping[str, Any]) -> models.Norm:
    settings = {"momentum": values["model.norm_momentum"], "epsilon": values["model.norm_epsilon"]}
    return models.Norm(
        values["model.norm"],
        num_groups=values["model.num_groups"],
        options=tuple(methods.options("model.norm", values).items()),
        **{name: value for name, value in settings.items() if value is not None},
    )


def make_module(values: Mapping[str, Any], num_classes: int) -> nn.Module:
    name = values["model.name"]
    if name in models.MODELS:
        options = methods.options("model.name", values)
        module = models.create(name, num_classes, make_norm(values), **options)
    else:
        module = _import_module(name, num_classes)
    if not isinstance(module, nn.Module):
        raise InputError(
            f"model.name={name!r} gives a {type(module).__name__}, not a Linen module."
        )
    return module


def initialize(module: nn.Module, shape: tuple[int, ...], seed: Any) -> dict[str, Any]:
    """Random variables for inputs of this shape."""
    x = jnp.zeros((2, *shape), jnp.float32)
    return unflatten(flatten(module.init(jax.random.key(seed), x, train=True)))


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


def _import_module(name: str, num_classes: int) -> Any:
    place, _, attributes = name.rpartition(":")
    first, *rest = attributes.split(".")
    try:
        found = functools.reduce(getattr, rest, user_code.namespace(place)[first])
    except (ImportError, OSError, AttributeError, KeyError, ValueError, SyntaxError) as error:
        raise InputError(f"model.name={name!r} cannot be loaded: {error!r}") from error
    if callable(found) and not isinstance(found, nn.Module):
        wanted = "num_classes" in inspect.signature(found).parameters
        return found(num_classes=num_classes) if wanted else found()
    return found
