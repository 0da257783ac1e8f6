"""From a config to a model: a built-in one, or the user's, with its initial variables."""

import dataclasses
import inspect
import pkgutil
import runpy
from collections.abc import Mapping
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from etils import epath
from flax import serialization
from ml_collections import ConfigDict

from normfed import federated, models
from normfed.errors import InputError
from normfed.federated.variables import flatten, unflatten


def make_module(config: ConfigDict, num_classes: int) -> nn.Module:
    model = config.model
    if ":" in model.name:
        return _import_module(model.name, num_classes)
    options = {"momentum": model.norm_momentum, "epsilon": model.norm_epsilon}
    options = {name: value for name, value in options.items() if value is not None}
    norm = models.Norm(model.norm, num_groups=model.num_groups, **options)
    return models.create(model.name, num_classes, norm)


def is_built_in(module: nn.Module) -> bool:
    return type(module) in models.MODELS.values()


def initialize(module: nn.Module, shape: tuple[int, ...], seed: Any) -> dict[str, Any]:
    """Random variables for inputs of this shape."""
    x = np.zeros((2, *shape), np.float32)
    return unflatten(flatten(module.init(jax.random.key(seed), x, train=True)))


def describe(value: Any) -> str:
    """A module's class and fields as text that is the same in every process."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        names = [f.name for f in dataclasses.fields(value) if f.name not in ("parent", "name")]
        fields = ", ".join(f"{name}={describe(getattr(value, name))}" for name in names)
        return f"{type(value).__name__}({fields})"
    if isinstance(value, list | tuple):
        return f"({', '.join(map(describe, value))})"
    if isinstance(value, str | int | float | None):
        return repr(value)
    return getattr(value, "__name__", type(value).__name__)  # a repr would hold an address


def read_variables(path: str) -> dict[str, Any]:
    try:
        variables = serialization.msgpack_restore(epath.Path(path).expanduser().read_bytes())
        return dict(variables)
    except (OSError, ValueError, TypeError) as error:
        raise InputError(f"initial_variables={path!r} is no readable msgpack: {error}") from error


def check_variables(given: Mapping[str, Any], model: federated.Model) -> dict[str, Any]:
    """Pretrained variables in the model's dtypes, or an error that names one that does not fit."""
    flat = flatten(given)
    for key in sorted(flat.keys() | model.shapes.keys()):
        has, needs = (np.shape(t[key]) if key in t else "nothing" for t in (flat, model.shapes))
        if has != needs:
            name = "/".join(key)
            raise InputError(f"The initial variables have {has} at {name}; the model has {needs}.")
    return unflatten({key: np.asarray(flat[key], s.dtype) for key, s in model.shapes.items()})  # type: ignore[misc]


def check_masking(model: federated.Model, variables: Mapping[str, Any]) -> None:
    """Refuses a model in which padding reaches real examples. That takes values, so it compiles."""
    x = np.random.default_rng(0).normal(size=(4, *model.example.shape)).astype(np.float32)
    mask = jnp.arange(4) < 2
    forward = jax.jit(lambda v, x: model.apply(v, x, mask, train=True).logits[:2])
    other_padding = np.concatenate([x[:2], 10 - x[2:]])
    a, b = (forward(flatten(variables), each) for each in (x, other_padding))
    if not np.allclose(a, b, atol=1e-5, equal_nan=True):
        raise InputError(
            f"{type(model.module).__name__} mixes the examples of a batch outside a BatchNorm, so "
            "padding would change its results. Give that layer `mixes_examples = True` and a "
            "`mask` argument."
        )


def _import_module(name: str, num_classes: int) -> nn.Module:
    place, _, attribute = name.rpartition(":")
    try:
        is_file = place.endswith(".py")
        found = runpy.run_path(place)[attribute] if is_file else pkgutil.resolve_name(name)
    except (ImportError, OSError, AttributeError, KeyError, ValueError) as error:
        raise InputError(f"model.name={name!r} cannot be loaded: {error!r}") from error
    if callable(found) and not isinstance(found, nn.Module):
        wanted = "num_classes" in inspect.signature(found).parameters
        found = found(num_classes=num_classes) if wanted else found()
    if not isinstance(found, nn.Module):
        raise InputError(f"model.name={name!r} gives a {type(found).__name__}, not a Linen module.")
    return found
