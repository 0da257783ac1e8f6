"""Scores a model on test data, with the batches shared out over the devices."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Integer, PyTree, Shaped

from normfed.adapters.base import Model
from normfed.adapters.variables import Path, Variables
from normfed.federated.algorithm import Algorithm, Context
from normfed.federated.federation import Federation
from normfed.federated.inputs import derive_key, take_batch
from normfed.federated.parallel import feed
from normfed.federated.parallel.devices import Placed
from normfed.federated.parallel.feed import Examples
from normfed.federated.parallel.schedule import as_rows
from normfed.federated.policies import where
from normfed.federated.population import as_examples, as_indices, check_whole_number, is_even
from normfed.federated.state import State
from normfed.ops import Moments
from normfed.tasks import Task, ratio
from normfed.tasks.base import Scores

# A device gets this many batches in one call, so that one compiled shape serves any amount of work.
_ROWS = 8


class _Sums(NamedTuple, Generic[Placed]):
    """Over some examples, the sums of the loss, of its weights and of what the task tallies."""

    loss: Placed
    weight: Placed
    tallies: dict[str, Placed]


class _Row(NamedTuple, Generic[Placed]):
    """One batch to score.

    Attributes:
      indices: its examples, padded with -1.
      client: its owner, or -1 for the global test set.
      number: its position among the owner's batches.
      seed: the run's seed.
      batch_statistics: whether batch norm uses this batch's own moments.
      private: the owner's private variables.
    """

    indices: Placed
    client: Placed
    number: Placed
    seed: Placed
    batch_statistics: Placed
    private: Variables


class Evaluator:
    """Scores a federation's model. Batches do not depend on the number of devices.

    Args:
      federation: has the model, and the algorithm with its loss.
      batch_size: the examples in a test batch.
      task: decides the metrics besides the loss. Without it there is only the accuracy.
      last_batch: as in `Federation.populate`. It matters where a norm uses a test batch's moments.
    """

    def __init__(
        self,
        federation: Federation,
        batch_size: int = 128,
        task: Task | None = None,
        last_batch: str = "even",
    ) -> None:
        check_whole_number("batch_size", batch_size, 1, 2**63)
        self._devices, self._batch_size = federation.devices, batch_size
        self._even = is_even(last_batch)
        model, algorithm = federation.model, federation.algorithm
        self._flatten = model.flatten
        tally = task.tally if task else functools.partial(_tally_hits, algorithm)
        self._score_totals = task.score if task else _accuracy
        self._sum_rows = self._devices.pmap(functools.partial(_sum_rows, model, algorithm, tally))

    def place(
        self,
        x: PyTree[Shaped[np.ndarray, "examples ..."]],
        y: Shaped[np.ndarray, "examples ..."],
        *,
        stream: bool | None = None,
    ) -> Examples:
        """Makes test examples available to the devices. `stream` is as in `Federation.populate`."""
        return feed.place(self._devices, as_examples(x, y), stream)

    def metrics(
        self,
        variables: Mapping[str, PyTree[Array]],
        examples: Examples,
        *,
        batch_statistics: bool = False,
    ) -> Scores:
        """`loss` and the task's metrics, in inference mode or with each batch's own statistics."""
        everything = {-1: np.arange(feed.count(examples))}
        flat = self._flatten(variables)
        return self._metrics(flat, examples, everything, {}, 0, batch_statistics)[0]

    def client_metrics(
        self,
        variables: Mapping[str, PyTree[Array]],
        state: State,
        examples: Examples,
        test_sets: Mapping[int, Integer[np.ndarray, " _own"]],
        seed: int = 0,
    ) -> list[Scores]:
        """The metrics of each client of `test_sets`, in order, on its own indices into `examples`.

        A client that has trained uses its private variables; any other uses `variables`.
        """
        count = feed.count(examples)
        test_sets = {i: as_indices(f"test_sets[{i}]", own, count) for i, own in test_sets.items()}
        private = {i: state.clients[i].variables for i in test_sets if i in state.clients}
        return self._metrics(self._flatten(variables), examples, test_sets, private, seed, False)

    def _metrics(
        self,
        variables: Variables,
        examples: Examples,
        test_sets: Mapping[int, Integer[np.ndarray, " _own"]],
        private: Mapping[int, Variables],
        seed: int,
        batch_statistics: bool,
    ) -> list[Scores]:
        if not test_sets:
            return []
        keys = variables.keys() & next(iter(private.values()), {}).keys()
        # A batch wider than all the data would hold nothing but more padding.
        width = min(self._batch_size, max([feed.count(examples), *map(len, test_sets.values())]))
        of_all = np.asarray(np.uint32(seed)), np.asarray(batch_statistics)
        rows, owners = [], []
        for owner, (client, indices) in enumerate(test_sets.items()):
            own = {key: private.get(client, variables)[key] for key in keys}
            # Test files are often sorted by class, which batch statistics would give away.
            shuffled = np.random.default_rng(0).permutation(indices)
            batches = as_rows(shuffled, width, self._even)
            for number, batch in enumerate(batches if len(indices) else [np.full(width, -1, "i4")]):
                rows.append(_Row(batch, np.asarray(client), np.asarray(number), *of_all, own))
                owners.append(owner)
        by_row = self._run(self._devices.replicate(variables), examples, rows)
        firsts = np.searchsorted(owners, np.arange(len(test_sets)))
        by_owner = jax.tree.map(lambda x: np.add.reduceat(x, firsts, dtype=np.float64), by_row)
        return [
            {
                "loss": ratio(by_owner.loss[i], by_owner.weight[i]),
                **self._score_totals({name: each[i] for name, each in by_owner.tallies.items()}),
            }
            for i in range(len(test_sets))
        ]

    def _run(
        self, variables: Variables, examples: Examples, rows: Sequence[_Row[np.ndarray]]
    ) -> _Sums[np.ndarray]:
        """Returns the sums of each row."""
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
            pending.append(self._sum_rows(variables, on_devices, stacked))
            # Waiting for the call before this one keeps streamed examples from piling up.
            jax.block_until_ready(pending[-2:-1])

        def in_order(*parts: np.ndarray) -> np.ndarray:
            joined = np.concatenate([part.swapaxes(0, 1) for part in parts])
            return joined.reshape(len(joined) * devices, *joined.shape[2:])[: len(rows)]

        return jax.tree.map(in_order, *self._devices.gather(pending))


def _sum_rows(
    model: Model,
    algorithm: Algorithm,
    tally: Callable[[Array, Array], dict[str, Array]],
    variables: Variables,
    examples: Examples,
    rows: _Row[Array],
) -> _Sums[Array]:
    @jax.jit  # The model is then traced once, though the shapes of the sums are asked for first.
    def sum_row(row: _Row[Array]) -> _Sums[Array]:
        def choose(path: Path, batch: Moments, running: Moments) -> tuple[Moments, Moments]:
            return where(row.batch_statistics, batch, running), running

        def total(values: Array) -> Array:
            real = mask.reshape(-1, *[1] * (values.ndim - 1))
            return jnp.where(real, values, 0).sum(0, dtype=float)

        key = derive_key(row.seed, 0, row.client, row.number)
        context = Context(False, row.seed, row.client, key)
        x, y, mask = take_batch(examples, row.indices, algorithm.transform, context)
        positions = algorithm.real_positions(mask, y)
        output = model.apply(variables | row.private, x, positions, choose=choose).logits
        loss, weight = algorithm.total_loss(output, y, mask)
        return _Sums(loss, weight, jax.tree.map(total, tally(output, y)))

    def sum_unless_empty(row: _Row[Array]) -> _Sums[Array]:
        zeros = optax.tree.zeros_like(sum_row.eval_shape(row))
        return lax.cond(row.indices[0] >= 0, sum_row, lambda row: zeros, row)

    return lax.map(sum_unless_empty, rows)


def _tally_hits(algorithm: Algorithm, output: Array, y: Array) -> dict[str, Array]:
    """Tallies nothing unless the output has several logits for each label."""
    if jnp.shape(output)[:-1] != y.shape or output.shape[-1] == 1:
        return {}
    real = algorithm.valid(y) if algorithm.valid else jnp.ones(y.shape, bool)
    return {"hits": (output.argmax(-1) == y) & real, "labels": real}


def _accuracy(totals: Mapping[str, np.ndarray]) -> Scores:
    return {"accuracy": ratio(totals["hits"].sum(), totals["labels"].sum())} if totals else {}
