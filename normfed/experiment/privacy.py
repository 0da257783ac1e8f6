"""From the `privacy` fields to a mechanism, its noise and its epsilon."""

import math

from absl import logging

from normfed import federated
from normfed.errors import InputError
from normfed.experiment.data import RunData
from normfed.federated import accounting
from normfed.settings import Settings

NOISE, EPSILON = "privacy.noise_multiplier", "privacy.epsilon"


def is_on(settings: Settings) -> bool:
    return bool(settings.privacy.clip_norm)


def make_aggregator(settings: Settings) -> federated.Aggregator:
    names = "clip_norm", "noise_multiplier", "statistics_clip_norm", "statistics_share"
    return federated.aggregators.private_mean(*(settings[f"privacy.{name}"] for name in names))


def check_config(settings: Settings, run_data: RunData) -> None:
    """Refuses a config that would seem private and not be so."""
    if not is_on(settings):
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
    scaling, is_float = settings.data.scaling, run_data.train.x.dtype.kind == "f"
    if run_data.inputs == "pixels" and (scaling == "standard" or (scaling == "unit" and is_float)):
        raise InputError(
            f"data.scaling={scaling} cannot be combined with privacy: it is fitted to all clients' "
            "data, which is not accounted for. Use symmetric or none."
        )


def warn_of_limits(settings: Settings, run_data: RunData, has_global_model: bool) -> None:
    if not is_on(settings):
        return
    if not settings[NOISE] and settings[EPSILON] is None:
        logging.warning("Updates are clipped, but get no noise. Set %s for privacy.", EPSILON)
        return
    if settings.privacy.delta * len(run_data.clients) >= 1:
        logging.warning("privacy.delta protects nobody unless it is below one over the clients.")
    if run_data.encoding or run_data.inputs == "table" or run_data.task.fit:
        logging.warning(
            "Epsilon takes for public what is fitted before training: a table's columns and "
            "scaling, a text's vocabulary, and the scale of a regression's targets."
        )
    if not has_global_model:
        logging.warning(
            "Epsilon does not cover what the clients keep to themselves, nor its mean, which is in "
            "model.msgpack and in the test scores."
        )


def noise_multiplier(settings: Settings, num_clients: int) -> float:
    """The one that was given, or else the one with which the planned rounds spend the epsilon."""
    if settings[EPSILON] is None:
        return settings[NOISE]
    rate, rounds = _rate(settings, num_clients), max(settings.planned_rounds, 1)
    noise = accounting.noise_multiplier(settings[EPSILON], rate, rounds, settings.privacy.delta)
    if settings.rounds > rounds:
        raise InputError(
            f"This run's noise spends {EPSILON}={settings[EPSILON]:g} in {rounds} rounds, so "
            f"rounds={settings.rounds} would exceed it. Use another workdir. A run that sets "
            f"{NOISE}={noise:.4g} instead can be extended."
        )
    return noise


def spent(settings: Settings, num_clients: int, round: int) -> dict[str, float | None]:
    """The entries of a round's row of metrics. Without noise, epsilon is infinite, and None."""
    if not is_on(settings):
        return {}
    noise = noise_multiplier(settings, num_clients)
    epsilon = accounting.epsilon(noise, _rate(settings, num_clients), round, settings.privacy.delta)
    return {
        "privacy/epsilon": epsilon if math.isfinite(epsilon) else None,
        "privacy/noise_multiplier": noise,
    }


def _rate(settings: Settings, num_clients: int) -> float:
    return min(settings.server.clients_per_round or num_clients, num_clients) / num_clients
