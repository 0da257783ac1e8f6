"""From a config to a model, built in or the user's."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp

from normfed import federated, methods, models
from normfed.errors import InputError
from normfed.experiment import fingerprints, user_code
from normfed.federated.variables import flatten, unflatten
from normfed.models.catalogue import takes_norm


class BuiltModel(NamedTuple):
    """A model that is ready to train.

    Attributes:
      model: the adapted model.
      initialize: gives its initial variables for a seed.
      is_users: whether any of its code is the user's.
      description: the class and fields of a model that ignores `model.norm`, or else None.
    """

    model: federated.Model
    initialize: Callable[[int], dict[str, Any]]
    is_users: bool
    description: str | None


def check_given(module: Any) -> None:
    if not isinstance(module, nn.Module):
        raise InputError(f"model must be an instance of a Linen module, not {module!r}.")


def build(
    values: Mapping[str, Any], module: Any, example: jax.ShapeDtypeStruct, num_classes: int
) -> BuiltModel:
    """Adapts the given module, or else the one that the config names, to inputs like `example`."""
    chosen = chosen_methods(values, given_model=module is not None)
    ignores_norm = "model.norm" not in chosen
    is_users = ignores_norm or not all(
        methods.is_built_in(field, values[field]) for field in ("model.name", "model.norm")
    )
    if module is None:
        module = make_module(values, num_classes)
    init = jax.jit(functools.partial(initialize, module, example))
    failure = f"model(x, train=True) fails on examples of shape {example.shape}"
    with user_code.explaining_errors(failure):
        variables = jax.eval_shape(init, 0)
    dtype, precision = values["compute.dtype"], values["compute.precision"]
    model = federated.adapt(
        module,
        variables,
        example.shape,
        input_dtype=example.dtype,
        dtype=None if dtype == "float32" else jnp.dtype(dtype),
        check_padding=is_users,
        precision=None if precision == "default" else precision,
    )
    description = fingerprints.of_fields(module) if ignores_norm else None
    return BuiltModel(model, init, is_users, description)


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


def initialize(module: nn.Module, example: jax.ShapeDtypeStruct, seed: Any) -> dict[str, Any]:
    """Random variables for inputs like `example`."""
    x = jnp.zeros((2, *example.shape), example.dtype)
    return unflatten(flatten(module.init(jax.random.key(seed), x, train=True)))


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
