"""From a config to a model that is ready to train, built in or the user's."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from absl import logging
from flax import nnx

from normfed import federated, user_code
from normfed.adapters import linen
from normfed.adapters.samples import batch_like
from normfed.adapters.swaps import causality, replace_norms
from normfed.adapters.variables import Nested, flatten, unflatten
from normfed.config import methods
from normfed.config.settings import Settings
from normfed.errors import InputError
from normfed.experiment import fingerprints
from normfed.models import catalogue
from normfed.tasks import Task
from normfed.tasks.checks import check_outputs

Module = nn.Module | nnx.Module


class BuiltModel(NamedTuple):
    """A model that is ready to train.

    Attributes:
      model: the adapted model.
      initialize: gives its initial variables for a seed.
      is_users: whether any of its code is the user's.
      description: the class and fields of a model that does not take `model.norm`, or else None.
      is_nnx: whether it is an NNX module.
    """

    model: federated.Model
    initialize: Callable[[int], object]
    is_users: bool
    description: str | None
    is_nnx: bool

    def trained(self, variables: Nested) -> Module | linen.Wrapper:
        """The model with its swapped norms, for variables in the tree of `result.variables`.

        For NNX it is a new module that holds them, in evaluation mode. For Linen it is the module
        to `apply` to them.
        """
        return self.model.for_evaluation(variables)


def check_given(module: object) -> None:
    if not catalogue.is_module(module):
        raise InputError(
            f"model must be an instance of a Linen module or an NNX module, not {module!r}."
        )


def build(
    settings: Settings, given: Module | None, example: jax.ShapeDtypeStruct, num_classes: int
) -> BuiltModel:
    """Adapts the given module, or else the one that the config names, to inputs like `example`."""
    rules, takes_norm = settings.rules, given is None and catalogue.takes_norm(settings)
    is_own = given is not None or not is_built_in(settings)
    if settings.model.replace_norms and not is_own:
        raise InputError(
            f"model.replace_norms is for a model of your own. model.name={settings.model.name} "
            "follows model.norm without it."
        )
    if settings.model.replace_norms and takes_norm:
        logging.info("The model takes `norm`, so it gets model.norm=%s.", settings.model.norm)

    def original(seed: int) -> Any:
        return catalogue.make_module(settings, num_classes, seed) if given is None else given

    def with_norm(module: Any) -> Any:
        if takes_norm or not settings.model.replace_norms:
            return module
        norm = catalogue.make_norm(settings)
        return replace_norms(module, norm, example.shape, input_dtype=example.dtype, rules=rules)

    first = original(0)
    is_nnx = isinstance(first, nnx.Module)
    dtype, precision = settings.compute.dtype, settings.compute.precision
    is_users = is_own or not methods.is_built_in("model.norm", settings.model.norm)
    call = "model(x)" if is_nnx else "model(x, train=True)"
    with user_code.explaining_errors(f"{call} fails on examples of shape {example.shape}"):
        module = with_norm(first)
        initialize: Callable[[int], object]
        if is_nnx:
            variables = module = nnx.clone(module)  # The user may go on to change theirs.

            def initialize(seed: int) -> object:
                return with_norm(original(seed)) if seed and given is None else module

        else:
            wrapper = linen.wrapped(module, rules)
            initialize = jax.jit(functools.partial(_initialize_linen, wrapper, example))
            variables = jax.eval_shape(initialize, 0)
        model = federated.adapt(
            module,
            variables,
            example.shape,
            input_dtype=example.dtype,
            dtype=None if dtype == "float32" else jnp.dtype(dtype),
            check_padding=is_users,
            precision=None if precision == "default" else precision,
            rules=rules,
        )
        if takes_norm and is_users and rules.adapter_follows_model:
            causality.check_norm_keeps_causality(model, settings.model.norm)
    description = None if takes_norm else fingerprints.of_fields(first)
    return BuiltModel(model, initialize, is_users, description, is_nnx)


def check_token_ids(settings: Settings, task: Task, given_model: bool) -> None:
    """Raises if a run on token ids would compute with them as if they were quantities."""
    if settings.partition.feature_shift != "none":
        raise InputError("Token ids cannot be shifted. Set partition.feature_shift=none.")
    sees_future = (
        settings.model.replace_norms and catalogue.make_norm(settings).method.sequences == "mixed"
    )
    if task.labels == "tokens" and sees_future:
        raise InputError(
            f"model.norm={settings.model.norm} mixes the time steps even in evaluation, so each "
            "would see the token that it has to predict. Choose another, such as layer or batch."
        )
    built_in = not given_model and methods.is_built_in("model.name", settings.model.name)
    if built_in and task.labels not in ("tokens", "arrays"):
        raise InputError(
            f"The examples are token ids, from which no built-in model predicts {task.labels}. "
            "Set task.kind=next_token, or use a model of your own that embeds them."
        )


def check_model(
    settings: Settings, task: Task, model: federated.Model, y: np.ndarray, classes: int
) -> None:
    """Raises unless the task can train and score the model's output, with labels like `y`."""
    check_outputs(settings, task, model.output_shape, y, classes)
    if task.valid and (model.layers.momentum or model.layers.batch_only):
        # This raises for a norm over the batch whose input the mask of padding cannot be fitted to.
        mask = jax.eval_shape(task.valid, y[:1].repeat(3, 0))
        apply = functools.partial(model.apply, train=True)
        jax.eval_shape(apply, model.shapes, batch_like(model.example, 3), mask)


def is_built_in(settings: Settings) -> bool:
    return methods.is_built_in("model.name", settings.model.name)


def chosen_methods(settings: Settings, given_model: bool) -> list[str]:
    """The fields of the registry whose choice matters. `model.norm` may not in an own model."""
    uses_norm = settings.model.replace_norms or (not given_model and catalogue.takes_norm(settings))
    is_registered = not given_model and settings.model.name in methods.REGISTRY["model.name"]
    matters = {"model.norm": uses_norm, "model.name": is_registered}
    return [field for field in methods.REGISTRY if matters.get(field, True)]


def _initialize_linen(module: linen.Wrapper, example: jax.ShapeDtypeStruct, seed: int) -> Nested:
    """Random variables for inputs like `example`."""
    x = jnp.zeros((2, *example.shape), example.dtype)
    return unflatten(flatten(module.init(jax.random.key(seed), x)))
