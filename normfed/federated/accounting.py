"""The epsilon of `aggregators.private_mean`, from the Renyi accountant of `dp-accounting`.

A round is a Gaussian mechanism on a Poisson sample of the clients, and two data sets are neighbours
if one has a client more.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator

import numpy as np

from normfed.errors import InputError

__all__ = ["epsilon", "noise_multiplier"]

_MOST_NOISE = 1e4


@contextlib.contextmanager
def _quietly() -> Iterator[None]:
    """The accountant warns of each order that it leaves out, which can only overstate epsilon."""

    def is_other(record: logging.LogRecord) -> bool:
        return "Excluding this order" not in str(record.msg)

    logging.getLogger("absl").addFilter(is_other)
    try:
        yield
    finally:
        logging.getLogger("absl").removeFilter(is_other)


def epsilon(noise_multiplier: float, rate: float, rounds: int, delta: float) -> float:
    """What these rounds have spent, if each client joins each with the chance `rate`."""
    from dp_accounting import rdp  # It is slow to import.

    if not noise_multiplier:
        return math.inf
    orders, one_round = _divergences(noise_multiplier, rate)
    return float(rdp.compute_epsilon(orders, rounds * one_round, delta)[0])


@functools.cache
@_quietly()
def noise_multiplier(target: float, rate: float, rounds: int, delta: float) -> float:
    """The least noise, to about three digits, with which these rounds spend at most `target`."""
    import dp_accounting

    if epsilon(_MOST_NOISE, rate, rounds, delta) >= target:
        raise InputError(f"No noise makes epsilon as small as {target:g} at delta {delta:g}.")
    return dp_accounting.calibrate_dp_mechanism(
        dp_accounting.rdp.RdpAccountant,
        lambda noise: dp_accounting.SelfComposedDpEvent(_round(noise, rate), rounds),
        target,
        delta,
        tol=1e-4,
    )


@functools.lru_cache(maxsize=64)
@_quietly()
def _divergences(noise_multiplier: float, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Renyi divergences add up over the rounds, so those of one round serve the whole run."""
    from dp_accounting import rdp

    accountant = rdp.RdpAccountant().compose(_round(noise_multiplier, rate))
    return accountant.orders, accountant.rdp


def _round(noise_multiplier: float, rate: float) -> object:
    import dp_accounting

    gaussian = dp_accounting.GaussianDpEvent(noise_multiplier)
    return dp_accounting.PoissonSampledDpEvent(rate, gaussian)
