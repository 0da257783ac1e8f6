"""From the `privacy` fields to a mechanism, its noise and its epsilon."""

import math

from absl import logging

from normfed import federated
from normfed.errors import InputError
from normfed.experiment.data import RunData
from normfed.experiment.preprocessing import learned_from_clients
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
    if is_on(settings) and not _has_noise(settings):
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


def spent(settings: Settings, num_clients: int, round: int) -> dict[str, float | None]:
    """The entries of a round's row of metrics. Without noise, epsilon is infinite, and None."""
    if not is_on(settings):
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
