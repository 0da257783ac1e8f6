"""Assembles and checks everything that a run needs, before anything is trained or written."""

import dataclasses
import functools
import gc
import json
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, TypeVar

import jax
import numpy as np

from normfed import data, federated, models
from normfed.adapters import swaps
from normfed.adapters.swaps import trained
from normfed.adapters.swaps.places import NormPlace
from normfed.adapters.variables import Nested
from normfed.config import bounds, methods
from normfed.config.settings import Settings
from normfed.data import split_files
from normfed.errors import InputError
from normfed.experiment import algorithm, fingerprints, preprocessing, weights
from normfed.experiment import model as model_building
from normfed.experiment.algorithm import (
    check_clients,
    make_algorithm,
    naming_conflicts,
    round_numbers,
    traced_numbers,
)
from normfed.experiment.data import RunData, divide, given, source
from normfed.experiment.model import Module
from normfed.federated.adaptation import Adapter
from normfed.federated.algorithm import Tunable
from normfed.federated.inputs import InputTransform
from normfed.federated.parallel.devices import on_accelerator
from normfed.models import catalogue
from normfed.tasks.checks import check_headline_is_defined
from normfed.workdir.fingerprints import Code, Fingerprints
from normfed.workdir.record import Traits

MOST_PROGRAMS = 20  # About those of three runs.
_SMALL_MODEL = 10**6  # weights
T = TypeVar("T")


class Materials:
    """Reads each thing once, and keeps the latest of its kind for the next run of a sweep.

    Attributes:
      module: the model that was passed in Python, if any.
      variables: likewise the initial variables.
      given: which of `model`, `dataset` and `variables` were passed.
    """

    def __init__(
        self,
        module: Module | None = None,
        dataset: data.Dataset | None = None,
        variables: Mapping[str, object] | None = None,
    ) -> None:
        if module is not None:
            model_building.check_given(module)
        if dataset is not None and not isinstance(dataset, data.Dataset):
            raise InputError("dataset must be a normfed.data.Dataset: see data.from_arrays.")
        self.module, self._dataset, self.variables = module, dataset, variables
        passed = {"model": module, "dataset": dataset, "variables": variables}
        self.given = tuple(name for name, value in passed.items() if value is not None)
        self._latest: dict[str, dict[str, Any]] = {}
        self._judged: dict[str, str] = {}

    def dataset(self, settings: Settings, judge_labels: bool = False) -> data.Dataset:
        """With `judge_labels`, the targets themselves and not the task decide how they are read."""
        if self._dataset is not None:
            own = functools.partial(given, settings, self._dataset, judge_labels)
            return self.reuse(f"given {judge_labels}", source(settings), own)
        arguments = source(settings)
        key = _key(arguments | {"labels": None})
        if judge_labels and key not in self._judged:
            arguments["labels"] = None
            found = data.load(**arguments)
            self._judged[key] = found.labels
            self._latest["data"] = {_key(arguments | {"labels": found.labels}): found}
        if judge_labels:
            arguments["labels"] = self._judged[key]
        return self.reuse("data", arguments, lambda: data.load(**arguments))

    def fingerprint(self, settings: Settings) -> str:
        return self.reuse(
            "fingerprint", source(settings), lambda: data.fingerprint(self.dataset(settings))
        )

    def network(self, settings: Settings) -> models.Pretrained | None:
        """What `model.pretrained` names, if anything."""
        name = settings.model.pretrained
        return self.reuse("network", {"name": name}, lambda: weights.read_network(name))

    def earlier_run(self, settings: Settings) -> Settings | None:
        """The run that wrote the file in `initial_variables`, if that is in its workdir."""
        if self.variables is not None or not settings.initial_variables:
            return None
        return weights.settings_beside(settings.initial_variables)

    def has_statistics(self, settings: Settings) -> bool:
        """Whether the run starts from weights that come with a trained batch norm's statistics."""
        path, name = settings.initial_variables, settings.model.name
        if self.variables is not None:
            return trained.has_statistics(self.variables)
        if path:
            return trained.has_statistics(weights.read_variables(path))
        if network := self.network(settings):
            return trained.has_statistics(network.variables)
        if self.module is not None:
            return swaps.is_trained(self.module)

        def is_trained() -> bool:
            classes = len(self.dataset(settings).class_names)
            return swaps.is_trained(catalogue.make_module(settings, classes))

        is_own = not model_building.is_built_in(settings)
        return is_own and self.reuse("is trained", {"name": name}, is_trained)

    def reuse(
        self, kind: str, arguments: Mapping[str, object], make: Callable[[], T], kept: int = 1
    ) -> T:
        key, latest = _key(arguments), self._latest.setdefault(kind, {})
        latest[key] = latest.pop(key) if key in latest else make()
        for older in list(latest)[:-kept]:
            del latest[older]
        return latest[key]


def _key(arguments: Mapping[str, object]) -> str:
    return json.dumps(arguments, sort_keys=True, default=repr)


class Programs(NamedTuple):
    """The functions that get compiled. Runs that differ in `seed` or a traced field share them.

    Attributes:
      initialize: gives the model's initial variables for a seed.
      federation: trains.
      evaluator: scores.
      adapter: adapts the model to a client that never trained.
      traits: what a reader of the workdir must know about the methods.
      own_model: the class and fields of a model that does not take `model.norm`, or else None.
      code: gives the fingerprint of the user's code. Only the process that writes needs it.
      preprocessing: what happens to an example before the model sees it.
    """

    initialize: Callable[[int], object]
    federation: federated.Federation
    evaluator: federated.Evaluator
    adapter: Adapter
    traits: Traits
    own_model: str | None
    code: Callable[[], Code | None]
    preprocessing: preprocessing.Preprocessing


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run that is known to be valid.

    Attributes:
      settings: what it trains.
      recorded: those with the values that a floor or a ceiling goes without; see `config.bounds`.
      data: its splits and clients.
      programs: its model and algorithm.
      variables: the pretrained variables, if there are any.
      data_fingerprint: a hash of the data set.
      given: which of `model`, `dataset` and `variables` were passed in Python.
    """

    settings: Settings
    recorded: Settings
    data: RunData
    programs: Programs
    variables: Nested | None
    data_fingerprint: str
    given: tuple[str, ...]

    def first_variables(self) -> Nested:
        """The model before the first round."""
        model, initialize = self.programs.federation.model, self.programs.initialize
        return weights.complete(self.variables, model, initialize, self.settings.seed)

    def fingerprints(self) -> Fingerprints:
        """What a resumed run must match besides its config."""
        found: Fingerprints = {
            "data": self.data_fingerprint,
            "model": self.programs.own_model,
            "initial_variables": fingerprints.of_variables(self.variables)
            if self.variables
            else None,
            "code": self.programs.code(),
        }
        if self.settings.partition.kind == "file":
            found["partition"] = split_files.fingerprint(self.data.listing)
        return found


def set_up(settings: Settings, materials: Materials) -> Setup:
    """Runs that follow each other share whatever `materials` still holds for them."""
    recorded, settings = settings, bounds.in_effect(settings)
    run_data = divide(settings, materials.dataset(settings))
    algorithm.check_privacy(settings, run_data)
    check_headline_is_defined(run_data.task, {k: each.y for k, each in run_data.held_out.items()})
    clients, compiled = len(run_data.clients), compiled_values(settings)
    if isinstance(run_data.seen, np.ndarray):
        # The seed then decides which examples the constants in the programs are fitted to.
        fitted = preprocessing.fit(settings, run_data, materials.network(settings))
        compiled |= {"fitted": preprocessing.to_json(fitted)}
        compiled |= {"seed": settings.seed} if run_data.task.fit else {}
    make = functools.partial(build_programs, settings, run_data, materials)
    programs = materials.reuse("programs", compiled, make, kept=2)  # The next run's may be begun.
    federation = programs.federation.with_numbers(round_numbers(settings, clients))
    check_clients(settings, federation, run_data.clients)
    variables = materials.reuse(
        "variables",
        compiled,
        lambda: weights.load(
            settings,
            materials.variables,
            materials.network(settings),
            federation.model,
            bool(model_building.chosen_norms(settings, materials.module is not None)),
        ),
    )
    programs, fingerprint = (
        programs._replace(federation=federation),
        materials.fingerprint(settings),
    )
    return Setup(settings, recorded, run_data, programs, variables, fingerprint, materials.given)


def compiled_values(settings: Settings) -> dict[str, object]:
    """All but what the programs take as arguments. Runs that agree in this share them."""
    arguments = dict.fromkeys(["seed", *traced_numbers(settings)], "an argument")
    others = {"planned": settings.planned_rounds, "rules": settings.rules}
    return {
        **settings,
        **arguments,
        **others,
        "sets norm": catalogue.overrides_default_norm(settings),
    }


def program_key(settings: Settings) -> str:
    return repr(compiled_values(settings))


def norm_places(settings: Settings, materials: Materials) -> list[NormPlace]:
    """The norms of the model that these settings train, in the order of computation."""
    run_data = divide(settings, materials.dataset(settings))
    fitted = preprocessing.fit(settings, run_data, materials.network(settings))
    settings |= fitted.settings
    example, classes = _model_input(settings, fitted)[1], len(run_data.class_names)
    return model_building.norm_places(settings, materials.module, example, classes)


def _model_input(
    settings: Settings, fitted: preprocessing.Preprocessing
) -> tuple[InputTransform, jax.ShapeDtypeStruct]:
    transform = preprocessing.make_transform(settings, fitted.scaling, fitted.channels)
    return transform, preprocessing.model_input(transform, fitted.form.shape, fitted.form.dtype)


def build_programs(settings: Settings, run_data: RunData, materials: Materials) -> Programs:
    if has_too_many_programs():
        jax.clear_caches()
        gc.collect()
    train, classes, module = run_data.train, len(run_data.class_names), materials.module
    if run_data.inputs == "tokens":
        model_building.check_token_ids(settings, run_data.task, given_model=module is not None)
    network = materials.network(settings)
    weights.check_network(settings, network, given_model=module is not None)
    fitted = preprocessing.fit(settings, run_data, network)
    settings |= fitted.settings
    transform, example = _model_input(settings, fitted)
    built = model_building.build(settings, module, example, classes)
    model, initialize = built.model, built.initialize
    model_building.check_model(settings, run_data.task, model, train.y, classes)

    depends_on_planned_rounds = bool(settings.privacy.epsilon)  # The noise follows from them.

    def get_planned_rounds() -> int:
        """Runs of different lengths train alike, unless a schedule or a method calls this."""
        nonlocal depends_on_planned_rounds
        depends_on_planned_rounds = True
        return settings.planned_rounds

    make = functools.partial(
        make_algorithm,
        settings,
        transform,
        get_planned_rounds,
        layers=model.layers,
        task=run_data.task,
        num_classes=classes,
    )
    tunable = Tunable(make, round_numbers(settings, len(run_data.clients)))
    with naming_conflicts(settings):
        federation = federated.Federation(
            model, tunable, clients_in_flight=settings.compute.clients_in_flight
        )

    code = functools.partial(
        fingerprints.of_code,
        federation,
        initialize,
        data.Split(train.x[:2], train.y[:2]),
        is_nnx=built.is_nnx,
        own_model=built.is_users,
        own_methods=not all(
            methods.is_built_in(field, settings[field])
            for field in methods.REGISTRY
            if not field.startswith("model.")
        ),
    )
    traits = Traits(
        has_global_model=not any(key in model.shapes for key in federation.roles.private),
        tests_with_batch_statistics=bool(model.layers.batch_only),
        depends_on_planned_rounds=depends_on_planned_rounds,
        is_nnx=built.is_nnx,
    )
    return Programs(
        initialize=initialize if built.is_nnx else _quickly_compiled(initialize, model),
        federation=federation,
        evaluator=federated.Evaluator(
            federation, settings.evaluation.batch_size, run_data.task, settings.client.last_batch
        ),
        adapter=Adapter(federation, run_data.task),
        traits=traits,
        own_model=built.description,
        code=functools.cache(code),
        preprocessing=fitted,
    )


def _quickly_compiled(
    initialize: Callable[[int], object], model: federated.Model
) -> Callable[[int], object]:
    """It runs once a seed, so for a small model optimizing it takes longer than it saves."""
    if on_accelerator() or sum(x.size for x in jax.tree.leaves(model.shapes)) > _SMALL_MODEL:
        return initialize
    return jax.jit(initialize, compiler_options={"xla_backend_optimization_level": 0})


def has_too_many_programs() -> bool:
    """JAX keeps whatever pmap has compiled, with hundreds of memory mappings for each program.

    Linux allows a process 65,530 of them, so a long sweep would abort.
    """
    return len(jax.local_devices()[0].client.live_executables()) > MOST_PROGRAMS
