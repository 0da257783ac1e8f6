"""From the settings to the training algorithm, with the noise and the epsilon of a private one."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import optax
from absl import logging

from normfed import federated, tasks
from normfed.config import methods
from normfed.config.choices import all_fields
from normfed.config.fields import FIELDS, Client
from normfed.config.settings import Settings
from normfed.errors import InputError
from normfed.experiment.data import RunData
from normfed.experiment.preprocessing import learned_from_clients
from normfed.federated import accounting
from normfed.federated.algorithm import ConflictError
from normfed.federated.optimizers import all_but_norms_and_biases

T = TypeVar("T")

_FIELDS_OF_PARTS = {
    "model": "model.norm",
    "policy": "statistics.policy",
    "correction": "client.correction",
    "upload_transform": "compression.kind",
    "aggregator": "server.aggregator",
    "attack": "attack.kind",
}
NOISE, EPSILON = "privacy.noise_multiplier", "privacy.epsilon"


def traced_numbers(settings: Settings) -> dict[str, float]:
    """By dotted name, the values of a config that the compiled round takes as arguments."""
    chosen = [field for field in methods.REGISTRY if settings[field] in methods.REGISTRY[field]]
    constant = {key for field in chosen for key in methods.constant_fields(field, settings[field])}
    taken = {key for field in chosen for key in methods.arguments(field, settings[field])}
    used = {name: field for name, field in all_fields().items() if name in FIELDS or name in taken}
    traced = [name for name, field in used.items() if field.traced]
    return {name: settings[name] for name in traced if settings[name] and name not in constant}


def round_numbers(settings: Settings, num_clients: int) -> dict[str, float]:
    """Like `traced_numbers`, with the noise that a target epsilon stands for in its place."""
    numbers = traced_numbers(settings)
    if numbers.pop(EPSILON, None):
        numbers[NOISE] = noise_multiplier(settings, num_clients)
    return numbers


@contextlib.contextmanager
def naming_conflicts(settings: Settings) -> Iterator[None]:
    """Says by their config fields which two methods the federation has refused to combine."""
    fields = _FIELDS_OF_PARTS | (
        {"aggregator": "privacy.clip_norm"} if is_private(settings) else {}
    )
    try:
        yield
    except ConflictError as error:
        first, second = (f"{fields[part]}={settings[fields[part]]}" for part in error.parts)
        raise InputError(f"{first} cannot be combined with {second}. {error}") from error


def make_algorithm(
    settings: Settings,
    transform: Callable,
    planned_rounds: Callable[[], int],
    numbers: Mapping[str, object] | None = None,
    layers: federated.Layers | None = None,
    task: tasks.Task | None = None,
    num_classes: int = 0,
) -> federated.Algorithm:
    """Makes the algorithm, with `numbers` in place of the config's values of the same names.

    `planned_rounds` gives the rounds of the first launch, so extending a run moves no schedule.
    The model's `layers` are needed only to spare its norms from weight decay and compression.
    Without a `task`, it trains a classifier.
    """
    traced = settings | (numbers or {})

    def section(name: str, *fields: str) -> dict[str, Any]:
        return {field: traced[f"{name}.{field}"] for field in fields}

    def make(field: str, expected: type[T]) -> T:
        supplied = {"model_layers": layers, "num_classes": num_classes, "rules": settings.rules}
        method = methods.make(field, traced, planned_rounds=planned_rounds, **supplied)
        if not isinstance(method, expected):
            raise InputError(
                f"The factory of {field}={settings[field]} must give a {expected.__name__}, not a "
                f"{type(method).__name__}."
            )
        return method

    task = task or tasks.classification()
    spares_norms = not settings.client.decay_norms
    attack = make("attack.kind", federated.Attack)
    if (
        attack.labels
        and methods.is_built_in("attack.kind", settings.attack.kind)
        and task.labels != "classes"
    ):
        raise InputError(
            f"attack.kind={settings.attack.kind} swaps classes, and "
            f"task.kind={settings.task.kind} has no single class for an example. Use an attack on "
            "the uploads, such as sign_flip."
        )
    if settings.privacy.clip_norm:
        aggregator = _private_aggregator(traced)
    else:
        aggregator = make("server.aggregator", federated.Aggregator)
    if not settings.rules.enough_uploads and "server.aggregator" in settings.stored:
        aggregator = aggregator._replace(least_cohort=1)
    return federated.Algorithm(
        learning_rate=_schedule(settings.client, traced.client.learning_rate, planned_rounds),
        client_optimizer=functools.partial(
            federated.client_optimizer,
            name=settings.client.optimizer,
            decay_mask=all_but_norms_and_biases(layers) if layers and spares_norms else None,
            **section("client", "momentum", "weight_decay", "clip_norm"),
        ),
        server_optimizer=federated.server_optimizer(
            settings.server.optimizer,
            **section("server", "learning_rate", "momentum", "beta2", "epsilon"),
            rules=settings.rules,
        ),
        policy=make("statistics.policy", federated.policies.Policy),
        correction=make("client.correction", federated.Correction),
        loss=task.loss,
        valid=task.valid,
        transform=transform,
        upload_transform=make("compression.kind", federated.Transform),
        aggregator=aggregator,
        trainable=settings.model.trainable,
        private=settings.model.private,
        failure_rate=settings.client.failure_rate,
        average_decay=traced.server.average_decay if settings.server.average_decay else None,
        attack=attack,
        faulty_fraction=settings.attack.fraction,
        local=settings.partition.local,
    )


def checks_batches(settings: Settings) -> bool:
    """A stored run goes on with the batches that it has."""
    return "client.batch_size" not in settings.stored


def check_clients(
    settings: Settings, federation: federated.Federation, clients: Sequence[np.ndarray]
) -> None:
    """Raises what `Federation.populate` would, before any data is placed or any file written."""
    sizes = np.array([len(client) for client in clients])
    cohort = min(settings.server.clients_per_round or len(sizes), len(sizes))
    batches = settings.client.batch_size, settings.client.epochs, settings.client.max_steps
    federation.check_clients(sizes, cohort, *batches, checks_batches(settings))


def is_plain_sgd(settings: Settings, algorithm: federated.Algorithm) -> bool:
    """Whether each local update is a multiple of the gradient. Clipping leaves it one."""
    uncorrected = algorithm.correction == federated.Correction()
    client = settings.client
    return (
        uncorrected and client.optimizer == "sgd" and not (client.momentum or client.weight_decay)
    )


def _schedule(client: Client, rate: float, planned_rounds: Callable[[], int]) -> optax.Schedule:
    if client.schedule == "constant":
        return optax.constant_schedule(rate)
    rounds = client.decay_rounds or max(planned_rounds(), 1)
    if client.schedule == "cosine":
        return optax.cosine_decay_schedule(rate, rounds)
    staircase = client.schedule == "step"
    return optax.exponential_decay(rate, rounds, client.decay_rate, staircase=staircase)


def is_private(settings: Settings) -> bool:
    return bool(settings.privacy.clip_norm)


def _private_aggregator(settings: Settings) -> federated.Aggregator:
    names = "clip_norm", "noise_multiplier", "statistics_clip_norm", "statistics_share"
    return federated.aggregators.private_mean(*(settings[f"privacy.{name}"] for name in names))


def check_privacy(settings: Settings, run_data: RunData) -> None:
    """Refuses a config that would seem private and not be so."""
    if not is_private(settings):
        if settings[NOISE] or settings[EPSILON] is not None:
            raise InputError(
                "Privacy needs a bound on each update: set privacy.clip_norm, such as 1."
            )
        return
    if settings[NOISE] and settings[EPSILON] is not None:
        raise InputError(f"Give {NOISE} or {EPSILON}, not both: each follows from the other.")
    for name in "epsilon", "delta", "statistics_clip_norm", "statistics_share":
        if settings[f"privacy.{name}"] == 0:
            raise InputError(f"privacy.{name} must be above 0.")
    if settings.server.aggregator != "mean":
        raise InputError(
            f"server.aggregator={settings.server.aggregator} cannot be combined with privacy, "
            "whose accounting holds for a sum of clipped updates only. Use mean."
        )
    clients, delta = len(run_data.clients), settings.privacy.delta
    if _has_noise(settings) and delta * clients >= 1 and "privacy.delta" not in settings.stored:
        raise InputError(
            f"privacy.delta={delta:g} would allow publishing one of the {clients} clients' data "
            f"outright. Leave it out, or set it well below 1 / {clients}."
        )
    # A stored run that has finished trains no more, which shows only once its workdir is read.
    if "seed" not in settings.stored:
        check_release(settings, run_data)


def check_release(settings: Settings, run_data: RunData) -> None:
    """Refuses to train if a released file would hold what the accounting does not cover."""
    if not _has_noise(settings) or not (found := learned_from_clients(settings, run_data)):
        return
    what = " and ".join(found)
    if {NOISE, EPSILON} <= settings.stored and not settings.privacy.public_data:
        raise InputError(
            f"This stored run took {what} from its clients' data, which epsilon does not cover, so "
            "it is not trained further. Start again in another workdir, with privacy.public_data."
        )
    raise InputError(
        f"Under privacy, {what} cannot come from the clients' data, since epsilon would not cover "
        "that. Set privacy.public_data to a file of examples that belong to no client."
    )


def warn_of_no_noise(settings: Settings) -> None:
    if is_private(settings) and not _has_noise(settings):
        logging.warning("Updates are clipped, but get no noise. Set %s for privacy.", EPSILON)


def noise_multiplier(settings: Settings, num_clients: int) -> float:
    """The one that was given, or else the one with which the planned rounds spend the epsilon."""
    if settings[EPSILON] is None:
        return settings[NOISE]
    rate, rounds = _rate(settings, num_clients), max(settings.planned_rounds, 1)
    delta, tight = settings.privacy.delta, settings.rules.tight_accounting
    noise = accounting.noise_multiplier(settings[EPSILON], rate, rounds, delta, tight)
    if settings.rounds > rounds:
        raise InputError(
            f"This run's noise spends {EPSILON}={settings[EPSILON]:g} in {rounds} rounds, so "
            f"rounds={settings.rounds} would exceed it. Use another workdir. A run that sets "
            f"{NOISE}={noise:.4g} instead can be extended."
        )
    return noise


def privacy_spent(settings: Settings, num_clients: int, round: int) -> dict[str, float | None]:
    """The entries of a round's row of metrics. Without noise, epsilon is infinite, and None."""
    if not is_private(settings):
        return {}
    noise = noise_multiplier(settings, num_clients)
    delta, tight = settings.privacy.delta, settings.rules.tight_accounting
    epsilon = accounting.epsilon(noise, _rate(settings, num_clients), round, delta, tight)
    return {
        "privacy/epsilon": epsilon if math.isfinite(epsilon) else None,
        "privacy/noise_multiplier": noise,
    }


def _has_noise(settings: Settings) -> bool:
    return bool(settings[NOISE] or settings[EPSILON])


def _rate(settings: Settings, num_clients: int) -> float:
    return min(settings.server.clients_per_round or num_clients, num_clients) / num_clients
