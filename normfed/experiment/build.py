"""Assembles and checks everything that a run needs, before anything is trained or written."""

import dataclasses
import functools
import json
from collections.abc import Callable
from typing import Any, NamedTuple

from ml_collections import ConfigDict

from normfed import data, federated, methods, models
from normfed.errors import InputError
from normfed.experiment import (
    fingerprints,
    initial_variables,
    inputs,
    preprocessing,
    pretrained,
    privacy,
)
from normfed.experiment import model as model_building
from normfed.experiment.algorithm import (
    make_algorithm,
    naming_conflicts,
    round_numbers,
    traced_numbers,
)
from normfed.experiment.config import values_of
from normfed.experiment.data import RunData, divide, source
from normfed.experiment.task import check_model, check_token_ids
from normfed.federated.algorithm import Tunable
from normfed.workdir.record import Traits


class Programs(NamedTuple):
    """The functions that get compiled. Runs that differ in `seed` or a traced field share them.

    Attributes:
      initialize: gives the model's initial variables for a seed.
      federation: trains.
      evaluator: scores.
      traits: what a reader of the workdir must know about the methods.
      own_model: the class and fields of a model that does not take `model.norm`, or else None.
      code: gives the fingerprint of the user's code. Only the process that writes needs it.
      network: what `model.pretrained` names, if anything.
      preprocessing: what happens to an example before the model sees it.
    """

    initialize: Callable[[int], Any]
    federation: federated.Federation
    evaluator: federated.Evaluator
    traits: Traits
    own_model: str | None
    code: Callable[[], dict[str, Any] | None]
    network: models.Pretrained | None
    preprocessing: preprocessing.Preprocessing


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
      given: which of `model`, `dataset` and `variables` were passed in Python.
    """

    config: ConfigDict
    planned_rounds: int
    data: RunData
    programs: Programs
    variables: dict[str, Any] | None
    data_fingerprint: str
    given: tuple[str, ...]

    def first_variables(self) -> dict[str, Any]:
        """The model before the first round."""
        model, initialize = self.programs.federation.model, self.programs.initialize
        return initial_variables.complete(self.variables, model, initialize, self.config.seed)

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
        module: Any = None,
        dataset: data.Dataset | None = None,
        variables: Any = None,
    ) -> None:
        if module is not None:
            model_building.check_given(module)
        if dataset is not None and not isinstance(dataset, data.Dataset):
            raise InputError("dataset must be a normfed.data.Dataset: see data.from_arrays.")
        self._module, self._dataset, self._variables = module, dataset, variables
        passed = {"model": module, "dataset": dataset, "variables": variables}
        self.given = tuple(name for name, value in passed.items() if value is not None)
        self._latest: dict[str, tuple[str, Any]] = {}

    def setup(self, config: ConfigDict) -> Setup:
        """The setup for a first launch."""
        dataset, data_fingerprint = self._reuse("data", source(config), lambda: self._load(config))
        run_data = divide(config, dataset)
        privacy.check_config(values_of(config), run_data)
        programs = self._programs(config, run_data, config.rounds)
        clients = len(run_data.clients)
        programs.federation.check_cohort(
            clients, min(config.server.clients_per_round or clients, clients)
        )
        model = programs.federation.model
        variables = self._reuse(
            "variables",
            compiled_values(config),
            lambda: initial_variables.load(
                values_of(config), self._variables, programs.network, model
            ),
        )
        return Setup(
            config, config.rounds, run_data, programs, variables, data_fingerprint, self.given
        )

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
        numbers = round_numbers(values_of(config), len(run_data.clients), planned_rounds)
        return programs._replace(federation=programs.federation.with_numbers(numbers))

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
    config: ConfigDict, run_data: RunData, planned_rounds: int, module: Any
) -> Programs:
    values, train, classes = values_of(config), run_data.train, len(run_data.class_names)
    if run_data.inputs == "tokens":
        check_token_ids(values, run_data.task, given_model=module is not None)
    network = pretrained.load(values, given_model=module is not None)
    fitted = preprocessing.fit(values, run_data, network)
    values |= fitted.settings
    transform = inputs.make_transform(config, fitted.scaling, fitted.channels)
    example = inputs.example(transform, fitted.form.shape, fitted.form.dtype)
    built = model_building.build(values, module, example, classes)
    model, initialize = built.model, built.initialize
    check_model(values, run_data.task, model, train.y, classes)

    # The cache's statistics show whether any schedule or method has asked for the rounds.
    get_planned_rounds = functools.cache(lambda: planned_rounds)
    make = functools.partial(
        make_algorithm,
        config,
        transform,
        get_planned_rounds,
        layers=model.layers,
        task=run_data.task,
        num_classes=classes,
    )
    tunable = Tunable(make, round_numbers(values, len(run_data.clients), planned_rounds))
    with naming_conflicts(values):
        federation = federated.Federation(
            model, tunable, clients_in_flight=config.compute.clients_in_flight
        )
    if config.privacy.epsilon:
        get_planned_rounds()  # The noise depends on them.

    code = functools.partial(
        fingerprints.of_code,
        federation,
        initialize,
        data.Split(train.x[:2], train.y[:2]),
        is_nnx=built.is_nnx,
        own_model=built.is_users,
        own_methods=not all(
            methods.is_built_in(field, values[field])
            for field in methods.REGISTRY
            if not field.startswith("model.")
        ),
    )
    traits = Traits(
        has_global_model=not any(key in model.shapes for key in federation.roles.private),
        tests_with_batch_statistics=bool(model.layers.batch_only),
        depends_on_planned_rounds=get_planned_rounds.cache_info().currsize > 0,
        is_nnx=built.is_nnx,
    )
    return Programs(
        initialize=initialize,
        federation=federation,
        evaluator=federated.Evaluator(federation, config.evaluation.batch_size, run_data.task),
        traits=traits,
        own_model=built.description,
        code=functools.cache(code),
        network=network,
        preprocessing=fitted,
    )
