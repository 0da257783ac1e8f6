"""Assembles and checks everything that a run needs, before anything is trained or written."""

import dataclasses
import functools
import gc
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from normfed import data, federated, methods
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
    check_clients,
    make_algorithm,
    naming_conflicts,
    round_numbers,
    traced_numbers,
)
from normfed.experiment.data import RunData, divide
from normfed.experiment.materials import Materials
from normfed.experiment.modules import overrides_default_norm
from normfed.experiment.task import check_model, check_token_ids
from normfed.federated.algorithm import Tunable
from normfed.settings import Settings
from normfed.workdir.record import Traits

MOST_PROGRAMS = 12  # About those of two runs.


class Programs(NamedTuple):
    """The functions that get compiled. Runs that differ in `seed` or a traced field share them.

    Attributes:
      initialize: gives the model's initial variables for a seed.
      federation: trains.
      evaluator: scores.
      traits: what a reader of the workdir must know about the methods.
      own_model: the class and fields of a model that does not take `model.norm`, or else None.
      code: gives the fingerprint of the user's code. Only the process that writes needs it.
      preprocessing: what happens to an example before the model sees it.
    """

    initialize: Callable[[int], Any]
    federation: federated.Federation
    evaluator: federated.Evaluator
    traits: Traits
    own_model: str | None
    code: Callable[[], dict[str, Any] | None]
    preprocessing: preprocessing.Preprocessing


@dataclasses.dataclass(frozen=True)
class Setup:
    """A run that is known to be valid.

    Attributes:
      settings: what it trains.
      data: its splits and clients.
      programs: its model and algorithm.
      variables: the pretrained variables, if there are any.
      data_fingerprint: a hash of the data set.
      given: which of `model`, `dataset` and `variables` were passed in Python.
    """

    settings: Settings
    data: RunData
    programs: Programs
    variables: dict[str, Any] | None
    data_fingerprint: str
    given: tuple[str, ...]

    def first_variables(self) -> dict[str, Any]:
        """The model before the first round."""
        model, initialize = self.programs.federation.model, self.programs.initialize
        return initial_variables.complete(self.variables, model, initialize, self.settings.seed)

    def fingerprints(self) -> dict[str, Any]:
        """What a resumed run must match besides its config."""
        return {
            "data": self.data_fingerprint,
            "model": self.programs.own_model,
            "initial_variables": self.variables and fingerprints.of_variables(self.variables),
            "code": self.programs.code(),
        }


def set_up(settings: Settings, materials: Materials) -> Setup:
    """Runs that follow each other share whatever `materials` still holds for them."""
    run_data = divide(settings, materials.dataset(settings))
    privacy.check_config(settings, run_data)
    clients, compiled = len(run_data.clients), compiled_values(settings)
    programs = materials.reuse(
        "programs", compiled, lambda: build_programs(settings, run_data, materials)
    )
    federation = programs.federation.with_numbers(round_numbers(settings, clients))
    check_clients(settings, federation, run_data.clients)
    variables = materials.reuse(
        "variables",
        compiled,
        lambda: initial_variables.load(
            settings, materials.variables, materials.network(settings), federation.model
        ),
    )
    programs, fingerprint = (
        programs._replace(federation=federation),
        materials.fingerprint(settings),
    )
    return Setup(settings, run_data, programs, variables, fingerprint, materials.given)


def compiled_values(settings: Settings) -> dict[str, Any]:
    """All but what the programs take as arguments. Runs that agree in this share them."""
    arguments = dict.fromkeys(["seed", *traced_numbers(settings)], "an argument")
    others = {"planned": settings.planned_rounds, "rules": settings.rules}
    return {**settings, **arguments, **others, "sets norm": overrides_default_norm(settings)}


def build_programs(settings: Settings, run_data: RunData, materials: Materials) -> Programs:
    _release_earlier_programs()
    train, classes, module = run_data.train, len(run_data.class_names), materials.module
    if run_data.inputs == "tokens":
        check_token_ids(settings, run_data.task, given_model=module is not None)
    network = materials.network(settings)
    pretrained.check(settings, network, given_model=module is not None)
    fitted = preprocessing.fit(settings, run_data, network)
    settings |= fitted.settings
    transform = inputs.make_transform(settings, fitted.scaling, fitted.channels)
    example = inputs.example(transform, fitted.form.shape, fitted.form.dtype)
    built = model_building.build(settings, module, example, classes)
    model, initialize = built.model, built.initialize
    check_model(settings, run_data.task, model, train.y, classes)

    # The cache's statistics show whether any schedule or method has asked for the rounds.
    get_planned_rounds = functools.cache(lambda: settings.planned_rounds)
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
    if settings.privacy.epsilon:
        get_planned_rounds()  # The noise depends on them.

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
        depends_on_planned_rounds=get_planned_rounds.cache_info().currsize > 0,
        is_nnx=built.is_nnx,
    )
    return Programs(
        initialize=initialize,
        federation=federation,
        evaluator=federated.Evaluator(
            federation, settings.evaluation.batch_size, run_data.task, settings.client.last_batch
        ),
        traits=traits,
        own_model=built.description,
        code=functools.cache(code),
        preprocessing=fitted,
    )


def _release_earlier_programs() -> None:
    """JAX keeps whatever pmap has compiled, with hundreds of memory mappings for each program.

    Linux allows a process 65,530 of them, so a long sweep would abort.
    """
    if len(jax.local_devices()[0].client.live_executables()) > MOST_PROGRAMS:
        jax.clear_caches()
        gc.collect()
