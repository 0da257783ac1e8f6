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

from normfed import federated, models, user_code
from normfed.adapters import linen, swaps
from normfed.adapters.samples import batch_like
from normfed.adapters.swaps import causality
from normfed.adapters.swaps.places import NormPlace
from normfed.adapters.variables import Nested, flatten, unflatten
from normfed.config import methods
from normfed.config.settings import Settings
from normfed.errors import InputError
from normfed.experiment import fingerprints, norms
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
    arrangement = _arrange(settings, given, example, num_classes)
    if settings.model.replace_norms and takes_norm:
        logging.info("The model takes `norm`, so it gets model.norm=%s.", settings.model.norm)

    def original(seed: int) -> Any:
        if given is not None:
            return given
        return catalogue.make_module(settings, num_classes, seed, arrangement.norm)

    def with_norm(module: Any) -> Any:
        plan = arrangement.swaps
        return swaps.swap(module, plan, example, rules) if plan.norms else module

    first = original(0)
    is_nnx = isinstance(first, nnx.Module)
    dtype, precision = settings.compute.dtype, settings.compute.precision
    overriding = [norm.kind for _, norm in catalogue.make_overrides(settings)]
    kinds = settings.model.norm, *overriding
    is_users = is_own or not all(methods.is_built_in("model.norm", kind) for kind in kinds)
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
        if takes_norm and (overriding or (is_users and rules.adapter_follows_model)):
            causality.check_norm_keeps_causality(model, _suspect(settings))
    description = None if takes_norm else fingerprints.of_fields(first)
    return BuiltModel(model, initialize, is_users, description, is_nnx)


def norm_places(
    settings: Settings, given: Module | None, example: jax.ShapeDtypeStruct, num_classes: int
) -> list[NormPlace]:
    """The model's norms in the order of computation, as `build` makes them. It only traces.

    A place is listed even if its norm, such as `none`, puts no layer there.
    """
    return _arrange(settings, given, example, num_classes, lists_places=True).places


def _arrange(
    settings: Settings,
    given: Module | None,
    example: jax.ShapeDtypeStruct,
    num_classes: int,
    lists_places: bool = False,
) -> norms.Arrangement:
    if settings.model.replace_norms and given is None and is_built_in(settings):
        raise InputError(
            f"model.replace_norms is for a model of your own. model.name={settings.model.name} "
            "follows model.norm without it."
        )
    with user_code.explaining_errors(f"The model fails on examples of shape {example.shape}"):
        return norms.arrange(settings, given, example, num_classes, lists_places)


def chosen_norms(settings: Settings, given_model: bool) -> list[models.Norm]:
    """The norms that the config puts into the model."""
    is_used = "model.norm" in chosen_methods(settings, given_model)
    overriding = [norm for _, norm in catalogue.make_overrides(settings)]
    return [catalogue.make_norm(settings), *overriding] if is_used else overriding


def may_keep_statistics(settings: Settings, given_model: bool) -> bool:
    """Whether the config puts in a norm that a batch norm's statistics could stay in front of."""

    def may_keep(norm: models.Norm) -> bool:
        is_known = methods.is_built_in("model.norm", norm.kind)
        takes_them_over = is_known and "momentum" in norm.method.settings
        return not takes_them_over and not norm.method.changes_weights

    return any(map(may_keep, chosen_norms(settings, given_model)))


def _suspect(settings: Settings) -> str:
    """The norm to blame if a causal model sees the future."""
    chosen = chosen_norms(settings, given_model=False)
    return next((norm for norm in chosen if norm.method.sequences == "mixed"), chosen[-1]).kind


def check_token_ids(settings: Settings, task: Task, given_model: bool) -> None:
    """Raises if a run on token ids would compute with them as if they were quantities."""
    if settings.partition.feature_shift != "none":
        raise InputError("Token ids cannot be shifted. Set partition.feature_shift=none.")
    swapped = [norm for _, norm in catalogue.make_overrides(settings)]
    for norm in swapped + [catalogue.make_norm(settings)] * settings.model.replace_norms:
        if task.labels == "tokens" and norm.method.sequences == "mixed":
            raise InputError(
                f"model.norm={norm.kind} mixes the time steps even in evaluation, so each would "
                "see the token that it has to predict. Choose another, such as layer or batch."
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
