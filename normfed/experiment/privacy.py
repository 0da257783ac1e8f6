"""From the `privacy` fields to a mechanism, its noise and its epsilon."""

import math
from collections.abc import Mapping
from typing import Any

from absl import logging

from normfed import federated
from normfed.errors import InputError
from normfed.experiment.data import RunData
from normfed.federated import accounting

NOISE, EPSILON = "privacy.noise_multiplier", "privacy.epsilon"


def is_on(values: Mapping[str, Any]) -> bool:
    return bool(values["privacy.clip_norm"])


def make_aggregator(values: Mapping[str, Any]) -> federated.Aggregator:
    names = "clip_norm", "noise_multiplier", "statistics_clip_norm", "statistics_share"
    return federated.aggregators.private_mean(*(values[f"privacy.{name}"] for name in names))


def check_config(values: Mapping[str, Any], run_data: RunData) -> None:
    """Refuses a config that would seem private and not be so."""
    if not is_on(values):
        if values[NOISE] or values[EPSILON] is not None:
            raise InputError(
                "Privacy needs a bound on each update: set privacy.clip_norm, such as 1."
            )
        return
    if values[NOISE] and values[EPSILON] is not None:
        raise InputError(f"Give {NOISE} or {EPSILON}, not both: each follows from the other.")
    for name in "epsilon", "delta", "statistics_clip_norm", "statistics_share":
        if values[f"privacy.{name}"] == 0:
            raise InputError(f"privacy.{name} must be above 0.")
    if values["server.aggregator"] != "mean":
        raise InputError(
            f"server.aggregator={values['server.aggregator']} cannot be combined with privacy, "
            "whose accounting holds for a sum of clipped updates only. Use mean."
        )
    scaling, is_float = values["data.scaling"], run_data.train.x.dtype.kind == "f"
    if run_data.inputs == "pixels" and (scaling == "standard" or (scaling == "unit" and is_float)):
        raise InputError(
            f"data.scaling={scaling} cannot be combined with privacy: it is fitted to all clients' "
            "data, which is not accounted for. Use symmetric or none."
        )


def warn_of_limits(values: Mapping[str, Any], run_data: RunData, has_global_model: bool) -> None:
    if not is_on(values):
        return
    if not values[NOISE] and values[EPSILON] is None:
        logging.warning("Updates are clipped, but get no noise. Set %s for privacy.", EPSILON)
        return
    if values["privacy.delta"] * len(run_data.clients) >= 1:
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


def noise_multiplier(values: Mapping[str, Any], num_clients: int, planned_rounds: int) -> float:
    """The one that was given, or else the one with which the planned rounds spend the epsilon."""
    if values[EPSILON] is None:
        return values[NOISE]
    rate, rounds = _rate(values, num_clients), max(planned_rounds, 1)
    noise = accounting.noise_multiplier(values[EPSILON], rate, rounds, values["privacy.delta"])
    if values["rounds"] > rounds:
        raise InputError(
            f"This run's noise spends {EPSILON}={values[EPSILON]:g} in {rounds} rounds, so "
            f"rounds={values['rounds']} would exceed it. Use another workdir. A run that sets "
            f"{NOISE}={noise:.4g} instead can be extended."
        )
    return noise


def spent(
    values: Mapping[str, Any], num_clients: int, planned_rounds: int, round: int
) -> dict[str, float | None]:
    """The entries of a round's row of metrics. Without noise, epsilon is infinite, and None."""
    if not is_on(values):
        return {}
    noise = noise_multiplier(values, num_clients, planned_rounds)
    epsilon = accounting.epsilon(noise, _rate(values, num_clients), round, values["privacy.delta"])
    return {
        "privacy/epsilon": epsilon if math.isfinite(epsilon) else None,
        "privacy/noise_multiplier": noise,
    }


def _rate(values: Mapping[str, Any], num_clients: int) -> float:
    return min(values["server.clients_per_round"] or num_clients, num_clients) / num_clients
