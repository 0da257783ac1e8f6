"""Which clients train in a round, and on which batches.

Everything here is a function of (seed, round, client id), so a run needs no sampler state to
resume, and neither the model nor the number of devices changes what a client sees.
"""

from typing import NamedTuple

import numpy as np

# Streams that keep draws from one seed independent of each other.
_COHORT, _BATCHES, _PROBE, _FAILURES, _FAULTY = range(5)


class Batching(NamedTuple):
    """How a client goes through its examples in a round.

    Attributes:
      batch_size: the most examples in a batch.
      epochs: the passes over its examples.
      max_steps: the most batches that it trains on, if there is a limit.
      even: whether its batches differ by one example at most. If not, its last is short.
    """

    batch_size: int
    epochs: int = 1
    max_steps: int | None = None
    even: bool = True


def sample_cohort(seed: int, round: int, num_clients: int, size: int) -> np.ndarray:
    """Returns `size` different client ids, in ascending order."""
    rng = np.random.default_rng([seed, _COHORT, round])
    return np.sort(rng.choice(num_clients, size, replace=False))


def sample_poisson_cohort(seed: int, round: int, num_clients: int, expected: int) -> np.ndarray:
    """Lets each client join independently, as the privacy accountant assumes."""
    draws = np.random.default_rng([seed, _COHORT, round]).random(num_clients)
    return np.flatnonzero(draws < expected / num_clients)


def sample_faulty(seed: int, num_clients: int, fraction: float) -> np.ndarray:
    """Returns the ids of the clients that are faulty in every round, in ascending order."""
    order = np.random.default_rng([seed, _FAULTY]).permutation(num_clients)
    return np.sort(order[: int(fraction * num_clients + 0.5)])


def sample_failures(seed: int, round: int, cohort: np.ndarray, rate: float) -> np.ndarray:
    """Returns for each client whether it fails. That does not depend on who else was sampled."""
    if not rate:
        return np.zeros(len(cohort), bool)
    draws = [np.random.default_rng([seed, _FAILURES, round, i]).random() for i in cohort]
    return np.array(draws) < rate


def client_batches(
    seed: int, round: int, client: int, examples: np.ndarray, batching: Batching
) -> np.ndarray:
    """Returns one row of example indices for each local step, reshuffled every epoch."""
    batch_size, epochs, max_steps, even = batching
    rng = np.random.default_rng([seed, _BATCHES, round, client])
    rows = [as_rows(rng.permutation(examples), batch_size, even) for _ in range(epochs)]
    return np.concatenate(rows)[:max_steps]


def sample_probe(seed: int, clients: list[np.ndarray], size: int) -> np.ndarray:
    """Returns up to `size` of all the clients' examples: the batch that they are compared on."""
    examples = np.concatenate(clients)
    rng = np.random.default_rng([seed, _PROBE])
    return rng.choice(examples, min(size, len(examples)), replace=False)


def as_rows(indices: np.ndarray, width: int, even: bool) -> np.ndarray:
    """Cuts indices into as few rows as hold them, and fills the rows up with -1.

    If `even`, the rows' lengths differ by one at most. Otherwise all but the last are full.
    """
    rows = np.full((-(-len(indices) // width), width), -1, np.int32)
    place = np.arange(rows.size)
    # Filling column by column gives each row its share, and the first rows one more.
    place = place.reshape(width, -1).T if even and rows.size else place.reshape(rows.shape)
    rows[place < len(indices)] = indices
    return rows
