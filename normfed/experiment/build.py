"""Assembles and checks everything that a run needs, before anything is trained or written."""

import dataclasses
import functools
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from ml_collections import ConfigDict

from normfed import data, federated, methods
from normfed.errors import InputError
from normfed.experiment import fingerprints, user_code
from normfed.experiment import model as model_building
from normfed.experiment.algorithm import make_algorithm, traced_numbers
from normfed.experiment.config import values_of
from normfed.experiment.data import RunData, divide, source
from normfed.federated.algorithm import Tunable
from normfed.workdir.record import Traits


class Programs(NamedTuple):
    """The functions that get compiled. Runs that differ in `seed` or a traced field share them.

    Attributes:
      initialize: gives the model's initial variables for a seed.
      federation: trains.
      evaluator: scores.
      traits: what a reader of the workdir must know about the methods.
      own_model: the class and fields of a model that ignores `model.norm`, or else None.
      code: gives the fingerprint of the user's code. Only the process that writes needs it.
    """

    initialize: Callable[[int], dict[str, Any]]
    federation: federated.Federation
    evaluator: federated.Evaluator
    traits: Traits
    own_model: str | None
    code: Callable[[], dict[str, Any] | None]


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run that is known to be valid.

    Attributes:
      config: the resolved config.
      planned_rounds: the rounds of the run's first launch, which its schedules follow.
      data: its splits and clients.
      programs: its model and algorithm.
      variables: the pretrained variables, if there are any.
      data_fingerprint: a hash of the data set.
    """

    config: ConfigDict
    planned_rounds: int
    data: RunData
    programs: Programs
    variables: dict[str, Any] | None
    data_fingerprint: str

    def fingerprints(self) -> dict[str, Any]:
        """What a resumed run must match besides its config."""
        return {
            "data": self.data_fingerprint,
            "model": self.programs.own_model,
            "initial_variables": self.variables and fingerprints.of_variables(self.variables),
            "code": self.programs.code(),
        }


class Builder:
    """Makes setups, and keeps the latest data and programs for the next run of a sweep."""

    def __init__(
        self,
        module: nn.Module | None = None,
        dataset: data.Dataset | None = None,
        variables: Mapping[str, Any] | None = None,
    ) -> None:
        if module is not None and not isinstance(module, nn.Module):
            raise InputError(f"model must be an instance of a Linen module, not {module!r}.")
        if dataset is not None and not isinstance(dataset, data.Dataset):
            raise InputError("dataset must be a normfed.data.Dataset: see data.from_arrays.")
        self._module, self._dataset, self._variables = module, dataset, variables
        self._latest: dict[str, tuple[str, Any]] = {}

    def setup(self, config: ConfigDict) -> Setup:
        """The setup for a first launch."""
        dataset, data_fingerprint = self._reuse("data", source(config), lambda: self._load(config))
        run_data = divide(config, dataset)
        programs = self._programs(config, run_data, config.rounds)

        variables = self._variables
        if variables is None and config.initial_variables:
            variables = model_building.read_variables(config.initial_variables)
        if variables is not None:
            variables = model_building.check_variables(variables, programs.federation.model)
        return Setup(config, config.rounds, run_data, programs, variables, data_fingerprint)

    def with_planned_rounds(self, setup: Setup, planned_rounds: int) -> Setup:
        """The setup for a run whose first launch had this many rounds."""
        programs = setup.programs
        if programs.traits.depends_on_planned_rounds:
            programs = self._programs(setup.config, setup.data, planned_rounds)
        return dataclasses.replace(setup, planned_rounds=planned_rounds, programs=programs)

    def _programs(self, config: ConfigDict, run_data: RunData, planned_rounds: int) -> Programs:
        programs = self._reuse(
            "programs",
            compiled_values(config) | {"rounds": planned_rounds},
            lambda: build_programs(config, run_data, planned_rounds, self._module),
        )
        federation = programs.federation.with_numbers(traced_numbers(values_of(config)))
        return programs._replace(federation=federation)

    def _reuse(self, name: str, arguments: dict, make: Callable[[], Any]) -> Any:
        key = json.dumps(arguments, sort_keys=True)
        if name not in self._latest or self._latest[name][0] != key:
            self._latest[name] = key, make()
        return self._latest[name][1]

    def _load(self, config: ConfigDict) -> tuple[data.Dataset, str]:
        dataset = self._dataset or data.load(**source(config))
        return dataset, data.fingerprint(dataset)


def compiled_values(config: ConfigDict) -> dict[str, Any]:
    """The config without what the programs take as arguments. Runs that agree in it share them."""
    values = values_of(config)
    return values | dict.fromkeys(["seed", *traced_numbers(values)], "an argument")


def build_programs(
    config: ConfigDict, run_data: RunData, planned_rounds: int, module: nn.Module | None
) -> Programs:
    values, train, classes = values_of(config), run_data.train, len(run_data.class_names)
    chosen = model_building.chosen_methods(values, given_model=module is not None)
    plugins = {field for field in chosen if not methods.is_built_in(field, values[field])}
    ignores_norm = "model.norm" not in chosen
    model_is_users = ignores_norm or bool(plugins & {"model.name", "model.norm"})

    if module is None:
        module = model_building.make_module(values, classes)
    initialize = jax.jit(functools.partial(model_building.initialize, module, train.x.shape[1:]))
    model = _adapt(config, module, initialize, train.x.shape[1:], check_padding=model_is_users)
    if len(model.output_shape) != 1 or model.output_shape[0] < classes:
        raise InputError(
            f"The model gives logits of shape {model.output_shape} for {classes} classes."
        )

    # The cache's statistics show whether any schedule or method has asked for the rounds.
    get_planned_rounds = functools.cache(lambda: planned_rounds)
    scaling = data.fit_scaling(train.x, config.data.scaling)
    make = functools.partial(make_algorithm, config, scaling, get_planned_rounds)
    federation = federated.Federation(
        model,
        Tunable(make, traced_numbers(values)),
        clients_in_flight=config.compute.clients_in_flight,
    )
    # Augmentation that does not fit the examples raises now, and not when the round is compiled.
    context = federated.Context(True, jnp.uint32(0), jnp.int32(0), jax.random.key(0))
    jax.eval_shape(lambda x: federation.algorithm.transform(x, context), train.x[:2])

    code = functools.partial(
        fingerprints.of_code,
        federation,
        initialize,
        data.Split(train.x[:2], train.y[:2]),
        own_model=model_is_users,
        own_methods=bool(plugins - {"model.name", "model.norm"}),
    )
    traits = Traits(
        has_global_model=not any(key in model.shapes for key in federation.roles.private),
        tests_with_batch_statistics=bool(model.layers.batch_only),
        depends_on_planned_rounds=get_planned_rounds.cache_info().currsize > 0,
    )
    return Programs(
        initialize=initialize,
        federation=federation,
        evaluator=federated.Evaluator(federation, config.evaluation.batch_size),
        traits=traits,
        own_model=fingerprints.of_fields(module) if ignores_norm else None,
        code=functools.cache(code),
    )


def _adapt(
    config: ConfigDict,
    module: nn.Module,
    initialize: Callable[[int], Any],
    shape: tuple[int, ...],
    check_padding: bool,
) -> federated.Model:
    with user_code.explaining_errors(f"model(x, train=True) fails on examples of shape {shape}"):
        variables = jax.eval_shape(initialize, 0)
    dtype = None if config.compute.dtype == "float32" else jnp.dtype(config.compute.dtype)
    precision = None if config.compute.precision == "default" else config.compute.precision
    return federated.adapt(
        module, variables, shape, dtype=dtype, check_padding=check_padding, precision=precision
    )
