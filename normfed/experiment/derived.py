"""The values that a run's methods, its model and its data call for, where the user has set none.

Each function yields a field, its value, and what that follows from. The first value for a field
wins, and a later function sees what the earlier ones have decided.
"""

import math
from collections.abc import Iterator

from normfed import data, federated, methods, models
from normfed.experiment.initial_variables import EARLIER_RUN
from normfed.experiment.task import make_task
from normfed.federated.parallel.schedule import sample_faulty
from normfed.fields import Value
from normfed.settings import Settings

Derived = Iterator[tuple[str, Value, str]]

_TASKS = {"numbers": "regression", "flags": "multilabel", "tokens": "next_token"}
_CLIENT_RATES = {"adam": 0.001, "adamw": 0.001}
_SERVER_RATES = {"adam": 0.01, "yogi": 0.01, "adagrad": 0.01}
_STEPS = 3  # The schedule `step` cuts a run into this many stretches.
_RISK = 0.01  # The chance that any cohort of a run has more faulty clients than is provided for.


def from_earlier_run(settings: Settings, earlier: Settings, takes_model: bool) -> Derived:
    """Weights fit only the model, the norm and the inputs that they were trained with."""
    of_training = "model.trainable", "model.private"
    of_model = [name for name in earlier if name.startswith("model.") and name not in of_training]
    for name in [*(of_model if takes_model else ()), "data.scaling", "data.resize"]:
        if name in settings:
            yield name, earlier[name], EARLIER_RUN


def from_network(network: models.Pretrained) -> Derived:
    yield "model.name", network.name, "model.pretrained"
    yield "model.norm", network.norm.kind, "model.pretrained"
    yield "data.scaling", "pretrained", "model.pretrained"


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
    if given_model:
        return
    if dataset.inputs == "tokens":
        yield "model.name", "transformer", "examples that are tokens"
    elif dataset.train.x.ndim < 4:
        yield "model.name", "mlp", "examples that are no images"


def from_methods(settings: Settings, given_model: bool) -> Derived:
    # The model comes first, as it may call for a norm, which has fields of its own.
    for field in sorted(methods.REGISTRY, key=lambda field: field != "model.name"):
        is_chosen = not (given_model and field == "model.name")
        if is_chosen and settings[field] in methods.REGISTRY[field]:
            for name, value in methods.defaults(field, settings[field]).items():
                yield name, value, f"{field}={settings[field]}"


def from_optimizers(settings: Settings) -> Derived:
    client, server = settings.client, settings.server
    if client.optimizer in _CLIENT_RATES:
        rate = _CLIENT_RATES[client.optimizer]
        yield "client.learning_rate", rate, f"client.optimizer={client.optimizer}"
    if server.optimizer in _SERVER_RATES:
        rate = _SERVER_RATES[server.optimizer]
        yield "server.learning_rate", rate, f"server.optimizer={server.optimizer}"
    if server.optimizer == "momentum":  # Its steps are then as long as FedAvg's in the long run.
        rate = round(1 - server.momentum, 12)
        yield "server.learning_rate", rate, f"server.momentum={server.momentum}"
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
