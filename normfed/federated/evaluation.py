"""Scores a model on test data, with the batches shared out over the devices."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from normfed.federated.adapters.base import Model
from normfed.federated.algorithm import Algorithm, Context
from normfed.federated.batches import derive_key, take_batch
from normfed.federated.federation import Federation
from normfed.federated.parallel import feed
from normfed.federated.parallel.feed import Examples
from normfed.federated.parallel.schedule import as_rows
from normfed.federated.policies import where
from normfed.federated.population import as_examples, as_indices, check_whole_number
from normfed.federated.state import State
from normfed.federated.variables import Path, Variables, flatten
from normfed.ops import Moments

# A device gets this many batches in one call, so that one compiled shape serves any amount of work.
_ROWS = 8


class Score(NamedTuple):
    """Mean loss and accuracy: numbers for the global model, arrays for clients."""

    loss: Any
    accuracy: Any


class _Row(NamedTuple):
    """One batch to score.

    Attributes:
      indices: its examples, padded with -1.
      client: its owner, or -1 for the global test set.
      number: its position among the owner's batches.
      seed: the run's seed.
      batch_statistics: whether batch norm uses this batch's own moments.
      private: the owner's private variables.
    """

    indices: Any
    client: Any
    number: Any
    seed: Any
    batch_statistics: Any
    private: Variables


class Evaluator:
    """Scores a federation's classifier. Batches do not depend on the number of devices."""

    def __init__(self, federation: Federation, batch_size: int = 128) -> None:
        check_whole_number("batch_size", batch_size, 1, 2**63)
        self._devices, self._batch_size = federation.devices, batch_size
        score = functools.partial(_score_rows, federation.model, federation.algorithm)
        self._score_rows = self._devices.pmap(score)

    def place(self, x: np.ndarray, y: np.ndarray, *, stream: bool | None = None) -> Examples:
        """Makes test examples available to the devices. `stream` is as in `Federation.populate`."""
        return feed.place(self._devices, as_examples(x, y), stream)

    def score(
        self, variables: Mapping[str, Any], examples: Examples, *, batch_statistics: bool = False
    ) -> Score:
        """Scores every example once, in inference mode or with each batch's own statistics."""
        everything = {-1: np.arange(feed.count(examples))}
        score = self._score(flatten(variables), examples, everything, {}, 0, batch_statistics)
        return Score(*(float(value[0]) for value in score))

    def score_clients(
        self,
        variables: Mapping[str, Any],
        state: State,
        examples: Examples,
        test_sets: Mapping[int, np.ndarray],
        seed: int = 0,
    ) -> Score:
        """Scores each client of `test_sets`, in that order, on its own indices into `examples`.

        A client that has trained uses its private variables; any other uses `variables`.
        """
        count = feed.count(examples)
        test_sets = {i: as_indices(f"test_sets[{i}]", own, count) for i, own in test_sets.items()}
        private = {i: state.clients[i].variables for i in test_sets if i in state.clients}
        return self._score(flatten(variables), examples, test_sets, private, seed, False)

    def _score(
        self,
        variables: Variables,
        examples: Examples,
        test_sets: Mapping[int, np.ndarray],
        private: Mapping[int, Variables],
        seed: int,
        batch_statistics: bool,
    ) -> Score:
        keys = variables.keys() & next(iter(private.values()), {}).keys()
        # A batch wider than all the data would hold nothing but more padding.
        width = min(self._batch_size, max([feed.count(examples), *map(len, test_sets.values())]))
        rows, owners = [], []
        for owner, (client, indices) in enumerate(test_sets.items()):
            own = {key: private.get(client, variables)[key] for key in keys}
            # Test files are often sorted by class, which batch statistics would give away.
            shuffled = np.random.default_rng(0).permutation(indices)
            for number, batch in enumerate(as_rows(shuffled, width)):
                rows.append(_Row(batch, client, number, np.uint32(seed), batch_statistics, own))
                owners.append(owner)
        sums = self._run(self._devices.replicate(variables), examples, rows)
        loss, correct, count = (np.bincount(owners, each, len(test_sets)) for each in sums.T)
        count = np.where(count > 0, count, np.nan)
        return Score(loss / count, correct / count)

    def _run(self, variables: Variables, examples: Examples, rows: Sequence[_Row]) -> np.ndarray:
        """Returns each row's sum of losses, correct answers and examples."""
        devices = len(self._devices)
        pending = []
        for start in range(0, len(rows), devices * _ROWS):
            chunk = list(rows[start : start + devices * _ROWS])
            empty = chunk[0]._replace(indices=np.full_like(chunk[0].indices, -1))
            chunk += [empty] * (devices * _ROWS - len(chunk))
            # Rows are dealt out in turn, so that a short last chunk still uses every device.
            stacked = jax.tree.map(
                lambda *x: np.reshape(x, (_ROWS, devices, *np.shape(x[0]))).swapaxes(0, 1), *chunk
            )
            table = stacked.indices
            on_devices, table = feed.for_table(self._devices, examples, table, table[0].size)
            stacked = self._devices.scatter(stacked._replace(indices=table))
            pending.append(self._score_rows(variables, on_devices, stacked))
            # Waiting for the call before this one keeps streamed examples from piling up.
            jax.block_until_ready(pending[-2:-1])
        sums = [part.swapaxes(0, 1).reshape(-1, 3) for part in self._devices.gather(pending)]
        return np.concatenate([*sums, np.zeros((0, 3))])[: len(rows)]


def _score_rows(
    model: Model, algorithm: Algorithm, variables: Variables, examples: Examples, rows: _Row
) -> jax.Array:
    def score(row: _Row) -> jax.Array:
        def choose(path: Path, batch: Moments, running: Moments) -> tuple[Moments, Moments]:
            return where(row.batch_statistics, batch, running), running

        key = derive_key(row.seed, 0, row.client, row.number)
        context = Context(False, row.seed, row.client, key)
        x, y, mask = take_batch(examples, row.indices, algorithm.transform, context)
        logits = model.apply(variables | row.private, x, mask, choose=choose).logits
        values = jnp.stack([algorithm.loss(logits, y), logits.argmax(-1) == y, mask])
        return jnp.where(mask[None], values, 0).sum(1).astype(float)

    return lax.map(lambda row: lax.cond(row.indices[0] >= 0, score, _nothing, row), rows)


def _nothing(row: _Row) -> jax.Array:
    return jnp.zeros(3)
