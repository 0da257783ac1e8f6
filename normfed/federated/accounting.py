"""The epsilon of `aggregators.private_mean`, from the accountants of `dp-accounting`.

A round is a Gaussian mechanism on a Poisson sample of the clients, and two data sets are neighbours
if one has a client more. Privacy loss distributions (Doroshenko et al. 2022) give a tight epsilon.
Renyi divergences give a looser one at no cost, which stands where the distributions cannot go.
Both are upper bounds.
"""

import contextlib
import functools
import logging
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

import numpy as np

from normfed.errors import InputError

if TYPE_CHECKING:  # It is slow to import.
    from dp_accounting import DpEvent
    from dp_accounting.pld.privacy_loss_distribution import PrivacyLossDistribution

__all__ = ["epsilon", "noise_multiplier"]

_MOST_NOISE = 1e4
# Beyond these, a distribution would underflow or fill the memory.
_MOST_TIGHT_EPSILON, _MOST_TIGHT_ROUNDS = 500, 10**7
# The grid on which one round's privacy loss is taken.
_POINTS_IN_A_DEVIATION, _MOST_POINTS, _FINEST_GRID = 12, 10_000, 1e-6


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


def epsilon(
    noise_multiplier: float, rate: float, rounds: int, delta: float, tight: bool = True
) -> float:
    """What these rounds have spent, if each client joins each with the chance `rate`.

    Unless `tight`, it is the bound of the Renyi divergences alone.
    """
    from dp_accounting import rdp

    if noise_multiplier < 1e-100:  # Its square would underflow.
        return math.inf
    if not rounds:
        return 0.0
    orders, one_round = _divergences(noise_multiplier, rate)
    if tight:  # Under very much noise a divergence is rounded to below zero, and epsilon to zero.
        one_round = np.maximum(one_round, 1e-14)
    loose = float(rdp.compute_epsilon(orders, rounds * one_round, delta)[0])
    if not tight or loose > _MOST_TIGHT_EPSILON or rounds > _MOST_TIGHT_ROUNDS:
        return loose
    return min(loose, float(_losses(noise_multiplier, rate, rounds).get_epsilon_for_delta(delta)))


@functools.cache
@_quietly()
def noise_multiplier(
    target: float, rate: float, rounds: int, delta: float, tight: bool = True
) -> float:
    """The least noise, to about three digits, with which these rounds spend at most `target`."""
    import dp_accounting

    if epsilon(_MOST_NOISE, rate, rounds, delta, tight) >= target:
        raise InputError(f"No noise makes epsilon as small as {target:g} at delta {delta:g}.")
    if not tight:
        return dp_accounting.calibrate_dp_mechanism(
            dp_accounting.rdp.RdpAccountant,
            lambda noise: dp_accounting.SelfComposedDpEvent(_round(noise, rate), rounds),
            target,
            delta,
            tol=1e-4,
        )
    # The library's search would account on a grid of its own, and so could miss the target.
    too_little, enough = 1 / _MOST_NOISE, _MOST_NOISE
    while enough > 1.0003 * too_little:
        noise = math.sqrt(too_little * enough)
        if epsilon(noise, rate, rounds, delta) <= target:
            enough = noise
        else:
            too_little = noise
    return enough


@functools.lru_cache(maxsize=64)
def _losses(noise_multiplier: float, rate: float, rounds: int) -> "PrivacyLossDistribution":
    """Composes along the binary digits of `rounds`, so that a run's next round takes one step."""
    from dp_accounting.pld import privacy_loss_distribution

    if rounds == 1:
        return privacy_loss_distribution.from_gaussian_mechanism(
            noise_multiplier,
            sampling_prob=rate,
            value_discretization_interval=_grid(noise_multiplier, rate),
        )
    last_digit = rounds & -rounds
    part = rounds // 2 if last_digit == rounds else last_digit
    earlier, later = (_losses(noise_multiplier, rate, n) for n in (rounds - part, part))
    return earlier.compose(later)


def _grid(noise_multiplier: float, rate: float) -> float:
    """A spacing that suits one round's privacy loss. A coarse one can only overstate epsilon."""
    # The divergence of order 2 is about the loss's variance, and the library cuts the noise off at
    # ten deviations.
    orders, divergences = _divergences(noise_multiplier, rate)
    deviation = math.sqrt(max(np.interp(2, orders, divergences), 0))
    exponent = 10 / noise_multiplier + 0.5 / noise_multiplier**2
    largest = np.logaddexp(0, math.log(rate) + exponent) - math.log1p(rate)
    return max(deviation / _POINTS_IN_A_DEVIATION, float(largest) / _MOST_POINTS, _FINEST_GRID)


@functools.lru_cache(maxsize=64)
@_quietly()
def _divergences(noise_multiplier: float, rate: float) -> tuple[np.ndarray, np.ndarray]:
    """Renyi divergences add up over the rounds, so those of one round serve the whole run."""
    from dp_accounting import rdp

    accountant = rdp.RdpAccountant().compose(_round(noise_multiplier, rate))
    return accountant.orders, accountant.rdp


def _round(noise_multiplier: float, rate: float) -> "DpEvent":
    import dp_accounting

    gaussian = dp_accounting.GaussianDpEvent(noise_multiplier)
    return dp_accounting.PoissonSampledDpEvent(rate, gaussian)
