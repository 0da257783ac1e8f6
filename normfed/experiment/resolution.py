"""Resolves a config, once: from what the user set to complete, checked `Settings`.

A field that the user did not set takes the value of the stored run; or else the one that its
method, the model or the data calls for; or else its general default. Each `from_` function
below yields such values, and sees what the earlier ones have decided.
"""

import math
from collections.abc import Mapping

from normfed import data, federated, models
from normfed.config import methods, stored
from normfed.config.choices import Choices, checked
from normfed.config.draft import Derived, Draft
from normfed.config.settings import EARLIER_RUN, Settings
from normfed.errors import InputError
from normfed.experiment import headline, unused
from normfed.experiment.build import Materials
from normfed.experiment.data import divide
from normfed.experiment.model import may_keep_statistics
from normfed.federated.parallel.schedule import sample_faulty
from normfed.models import catalogue
from normfed.models.parts import model_for
from normfed.tasks.checks import make_task
from normfed.workdir.models import MODEL

_TASKS = {"numbers": "regression", "flags": "multilabel", "tokens": "next_token"}
_BY_AXES = {3: "signals", 5: "volumes"}
_CLIENT_RATES = {"adam": 0.001, "adamw": 0.001}
_SERVER_RATES = {"adam": 0.01, "yogi": 0.01, "adagrad": 0.01}
_STEPS = 3  # The schedule `step` cuts a run into this many stretches.
_RISK = 0.01  # The chance that any cohort of a run has more faulty clients than is provided for.


def resolve_all(
    planned: Mapping[str, Choices], materials: Materials, found: Mapping[str, Settings]
) -> dict[str, Settings]:
    """The settings of a launch's runs, by their folders' names, beside those `found` there."""
    earlier, runs = stored.match(planned, found), {}
    for name, chosen in planned.items():
        try:
            runs[name] = resolve(chosen, materials, earlier[name])
        except InputError as error:
            if not name:
                raise
            raise InputError(f"In the run {name}: {error}") from error
    runs = headline.shared(runs)
    if "dataset" not in materials.given:
        _check_data_is_meant(runs, found)
    unused.check_settings([(planned[name], runs[name]) for name in runs], materials.given)
    return runs


def resolve(
    chosen: Choices, materials: Materials | None, earlier: stored.Stored | None = None
) -> Settings:
    """Without `materials` it is a preview, in which what would follow from them has its default."""
    draft = Draft(chosen, earlier or stored.Stored())
    given_model = materials is not None and materials.module is not None
    draft.derive(from_split_file(draft.settings))
    if materials:
        if source := materials.earlier_run(draft.settings):
            same_model = not given_model and "model.name" not in draft.decided
            same_model |= given_model or draft.settings.model.name == source.model.name
            draft.derive(from_earlier_run(draft.settings, source, same_model))
        if network := materials.network(draft.settings):
            draft.derive(from_network(network))
        judged = "task.kind" not in draft.decided
        # Data that names its clients keeps them, so its unseen ones must not be judged either.
        natural = {} if "partition.kind" in draft.decided else {"partition.kind": "natural"}
        draft.derive(from_targets(materials.dataset(draft.settings | natural, judged)))
        dataset = materials.dataset(draft.settings | natural)
        draft.derive(from_examples(draft.settings, dataset, given_model))
        draft.derive(headline.from_stored_sweep(draft.settings, earlier or stored.Stored()))
        draft.derive(headline.from_classes(draft.settings, dataset))
        if needs_clients(draft.settings):
            clients = divide(draft.settings, materials.dataset(draft.settings)).roster.ids
            draft.derive(from_clients(draft.settings, len(clients)))
    draft.derive(from_methods(draft.settings, given_model))
    # The methods that were called for, such as a model's usual norm, have their own defaults.
    draft.derive(from_methods(draft.settings, given_model))
    if materials and "model.keep_statistics" not in draft.decided:
        draft.derive(from_trained_weights(draft.settings, materials))
    draft.derive(from_optimizers(draft.settings))
    settings = draft.finished()
    if materials:
        _check_methods(settings)
        _check_schedule(settings)
    return settings


def _check_data_is_meant(runs: Mapping[str, Settings], found: Mapping[str, Settings]) -> None:
    """A launch that forgets to name a sweep's data would add runs on the digits to its report."""
    names = sorted({run.data.name for run in found.values()})
    for name, run in runs.items():
        is_unnamed = name not in found and "data.name" not in run.origins.chosen
        if names and is_unnamed and run.data.name not in names:
            raise InputError(
                f"The workdir holds runs on {', '.join(names)}, but this launch names no data. "
                f"Repeat the earlier command with your change, or set data.name={run.data.name}."
            )


def _check_methods(settings: Settings) -> None:
    """Methods that share a field may each have their own range for it."""
    for field, factories in methods.REGISTRY.items():
        if settings[field] in factories:
            own = methods.own_fields(field, settings[field])
            for name in own.keys() & settings.of_methods.keys():
                checked(own, name, settings[name])


def _check_schedule(settings: Settings) -> None:
    end, rounds = settings.client.decay_rounds or settings.planned_rounds, settings.rounds
    if settings.client.schedule == "cosine" and rounds > end and "rounds" not in settings.stored:
        raise InputError(
            f"The cosine schedule reaches zero after round {end}, so rounds={rounds} would train "
            f"at the rate 0. Set client.decay_rounds={rounds}, in another workdir if the run has "
            "begun."
        )


def with_kind_of_file(chosen: Choices) -> Choices:
    """A flag or a variant that names a split file also overrules the config's `partition.kind`."""
    kind, file = chosen.get("partition.kind"), chosen.get("partition.file")
    if kind and file and file.value and kind.source.value < file.source.value:
        return chosen | {"partition.kind": file._replace(value="file")}
    return chosen


def from_split_file(settings: Settings) -> Derived:
    if settings.partition.file:
        yield "partition.kind", "file", "partition.file"


def from_earlier_run(settings: Settings, earlier: Settings, takes_model: bool) -> Derived:
    """Weights fit only the model, the norm and the inputs that they were trained with."""
    if earlier.partition.local and settings.initial_variables.endswith(MODEL):
        raise InputError(
            "initial_variables is of a run under partition.local, whose global model never "
            "trained. Pass one of its result.client_variables as variables= instead."
        )
    of_this_run = "model.trainable", "model.private", "model.keep_statistics"
    of_model = [name for name in earlier if name.startswith("model.") and name not in of_this_run]
    for name in [*(of_model if takes_model else ()), "data.scaling", "data.resize"]:
        if name in settings:
            yield name, earlier[name], EARLIER_RUN


def from_network(network: models.Pretrained) -> Derived:
    yield "model.name", network.name, "model.pretrained"
    yield "model.norm", network.norm.kind, "model.pretrained"
    yield "data.scaling", "pretrained", "model.pretrained"


def from_trained_weights(settings: Settings, materials: Materials) -> Derived:
    """A swap keeps a trained network's statistics. Without a swap, a run goes on as it was."""
    earlier = materials.earlier_run(settings)
    of_norms = "model.norm", "model.norm_overrides", "model.replace_norms"
    if earlier and all(settings[name] == earlier[name] for name in of_norms):
        yield "model.keep_statistics", earlier.model.keep_statistics, EARLIER_RUN
    elif may_keep_statistics(settings, "model" in materials.given):
        has_them = materials.has_statistics(settings)
        yield "model.keep_statistics", has_them, "weights that were trained with batch norm"


def from_targets(dataset: data.Dataset) -> Derived:
    if dataset.labels in _TASKS:
        yield "task.kind", _TASKS[dataset.labels], f"targets that are {dataset.labels}"


def from_examples(settings: Settings, dataset: data.Dataset, given_model: bool) -> Derived:
    if dataset.train.client is not None:
        yield "partition.kind", "natural", "the clients that the data names"
    elif not make_task(settings).strata:
        yield "partition.kind", "iid", f"task.kind={settings.task.kind}, which has no classes"
    if dataset.inputs == "table":
        yield "data.scaling", "standard", "examples that are rows of a table"
    ndim = dataset.train.x.ndim
    if ndim in (3, 5):
        yield "data.scaling", "standard", f"examples that are {_BY_AXES[ndim]}"
    if given_model:
        return
    if dataset.inputs == "tokens":
        yield "model.name", "transformer", "examples that are tokens"
    elif ndim != 4:
        yield "model.name", model_for(ndim), f"examples that are {_BY_AXES.get(ndim, 'no images')}"


def from_methods(settings: Settings, given_model: bool) -> Derived:
    # The model comes first, as it may call for a norm, which has fields of its own.
    for field in sorted(methods.REGISTRY, key=lambda field: field != "model.name"):
        is_chosen = not (given_model and field == "model.name")
        if is_chosen and settings[field] in methods.REGISTRY[field]:
            for name, value in methods.defaults(field, settings[field]).items():
                yield name, value, f"{field}={settings[field]}"
    for _, norm in catalogue.make_overrides(settings):
        for name, value in methods.defaults("model.norm", norm.kind).items():
            yield name, value, f"the norm {norm.kind}"


def from_optimizers(settings: Settings) -> Derived:
    client, server = settings.client, settings.server
    if client.optimizer in _CLIENT_RATES:
        rate = _CLIENT_RATES[client.optimizer]
        yield "client.learning_rate", rate, f"client.optimizer={client.optimizer}"
    if server.optimizer in _SERVER_RATES:
        rate = _SERVER_RATES[server.optimizer]
        yield "server.learning_rate", rate, f"server.optimizer={server.optimizer}"
    if client.schedule == "step" and settings.planned_rounds:
        stretch = math.ceil(settings.planned_rounds / _STEPS)
        reason = f"client.schedule=step and rounds={settings.planned_rounds}"
        yield "client.decay_rounds", stretch, reason


def needs_clients(settings: Settings) -> bool:
    """Whether `from_clients` has anything to derive. Counting the clients takes a partition."""
    return bool(settings.privacy.clip_norm) or _withstands_attack(settings)


def from_clients(settings: Settings, num_clients: int) -> Derived:
    if settings.privacy.clip_norm:
        # A mechanism that publishes one client in 1 / delta outright would still meet its bound.
        delta = min(1e-5, float(f"1e-{math.ceil(math.log10(100 * num_clients))}"))
        yield "privacy.delta", delta, f"{num_clients} clients"
    if _withstands_attack(settings):
        faulty = len(sample_faulty(0, num_clients, settings.attack.fraction))
        cohort = min(settings.server.clients_per_round or num_clients, num_clients)
        reason = f"{faulty} faulty clients of {num_clients}, and cohorts of {cohort}"
        yield "server.faulty", _most_faulty(settings, num_clients, faulty, cohort), reason


def _withstands_attack(settings: Settings) -> bool:
    taken = methods.arguments("server.aggregator", settings.server.aggregator)
    return "server.faulty" in taken and settings.attack.kind != "none"


def _most_faulty(settings: Settings, num_clients: int, faulty: int, cohort: int) -> int:
    """The most that a cohort is likely ever to hold, or as near to that as the rule allows.

    It is never below a cohort's average, so a rule that cannot withstand even that is refused.
    """
    from scipy import stats  # It is slow to import.

    def least_cohort(withstood: int) -> int:
        values = settings | {"server.faulty": withstood}
        supplied = {"planned_rounds": lambda: settings.planned_rounds, "rules": settings.rules}
        rule: federated.Aggregator = methods.make("server.aggregator", values, **supplied)
        return rule.least_cohort

    risk = _RISK / max(settings.planned_rounds, 1)
    most = int(stats.hypergeom.isf(risk, num_clients, faulty, cohort))
    average = max(math.ceil(faulty * cohort / num_clients), 1)
    while most > average and least_cohort(most) > cohort:
        most -= 1
    return max(most, average)
