"""Scores a model on test data, with the batches shared out over the devices."""

import functools
import itertools
import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jax import lax
from jaxtyping import Array, Int32, Integer, PyTree, Shaped

from normfed.adapters.base import Model
from normfed.adapters.variables import Path, Variables
from normfed.federated.algorithm import Algorithm, Context
from normfed.federated.federation import Federation
from normfed.federated.inputs import derive_key, take_batch
from normfed.federated.parallel import feed
from normfed.federated.parallel.feed import Examples
from normfed.federated.parallel.schedule import as_rows
from normfed.federated.policies import where
from normfed.federated.population import as_examples, as_indices, check_whole_number, is_even
from normfed.federated.state import State
from normfed.ops import Moments
from normfed.tasks import Task, probabilities, ratio
from normfed.tasks.base import Scores
from normfed.tasks.probabilities import Evidence

# A device gets a fixed number of batches in one call, so that one compiled shape serves any amount
# of work. Small batches go in larger numbers, since a call then costs more than they do.
_LEAST_ROWS, _MOST_ROWS, _BYTES_IN_A_CALL = 8, 32, 2**22
# Test sets are scored about so many calls at a time, so memory does not grow with their number.
_CALLS_AT_ONCE = 2
# A row is one batch. It starts with its owner, or -1 for the global test set; its position among
# the owner's batches; the run's seed; and whether batch norm uses this batch's own moments. Its
# examples follow, padded with -1. One array reaches a device faster than five.
_HEAD = 4
# Smaller test data is padded to this size, so that all the splits share one compiled program.
_LEAST_BYTES = 2**20


class HeldOut(NamedTuple):
    """Examples that `Evaluator.place` has made available. All but the first `size` are padding."""

    examples: Examples
    size: int


class _Measured(NamedTuple):
    """For each row, the sums of the loss, its weights and the task's tallies, and its evidence."""

    loss: Array
    weight: Array
    tallies: dict[str, Array]
    evidence: Evidence | None


class _TestSet(NamedTuple):
    """Its number of examples, its rows, and the private variables of its owner."""

    size: int
    rows: Int32[np.ndarray, "rows head_and_batch"]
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
        self._flatten, self._output_bytes = model.flatten, 4 * math.prod(model.output_shape)
        listed = [m.name for m in task.metrics if m in probabilities.METRICS] if task else []
        self._untallied = ["loss", *listed]
        self._score_totals = task.score if task else _accuracy
        self._measure = self._devices.pmap(functools.partial(_measure_rows, model, algorithm, task))

    def place(
        self,
        x: PyTree[Shaped[np.ndarray, "examples ..."]],
        y: Shaped[np.ndarray, "examples ..."],
        *,
        stream: bool | None = None,
    ) -> HeldOut:
        """Makes test examples available to the devices. `stream` is as in `Federation.populate`."""
        examples = as_examples(x, y)
        size = len(examples.y)
        room = size * _LEAST_BYTES // max(feed.size(examples), 1)
        if room > size and not stream:
            examples = jax.tree.map(lambda a: np.resize(a, (room, *a.shape[1:])), examples)
        return HeldOut(feed.place(self._devices, examples, stream), size)

    def metrics(
        self,
        variables: Mapping[str, PyTree[Array]],
        examples: HeldOut,
        *,
        batch_statistics: bool = False,
        ranks: bool = True,
    ) -> Scores:
        """`loss` and the task's metrics, in inference mode or with each batch's own statistics.

        Without `ranks` the predictions are not sorted, and AUROC and average precision are NaN.
        """
        everything = {-1: np.arange(examples.size)}
        flat = self._flatten(variables)
        return self._metrics(flat, examples, everything, {}, 0, batch_statistics, ranks)[0]

    def client_metrics(
        self,
        variables: Mapping[str, PyTree[Array]],
        state: State,
        examples: HeldOut,
        test_sets: Mapping[int, Integer[np.ndarray, " _own"]],
        seed: int = 0,
        *,
        ranks: bool = True,
    ) -> list[Scores]:
        """The metrics of each client of `test_sets`, in order, on its own indices into `examples`.

        A client that has trained uses its private variables; any other uses `variables`.
        """
        private = {i: state.clients[i].variables for i in test_sets if i in state.clients}
        return self._metrics(
            self._flatten(variables), examples, test_sets, private, seed, False, ranks
        )

    def _metrics(
        self,
        variables: Variables,
        held_out: HeldOut,
        test_sets: Mapping[int, Integer[np.ndarray, " _own"]],
        private: Mapping[int, Variables],
        seed: int,
        batch_statistics: bool,
        ranks: bool,
    ) -> list[Scores]:
        keys = variables.keys() & next(iter(private.values()), {}).keys()
        examples, size = held_out
        # A batch wider than all the data would hold nothing but more padding.
        width = min(self._batch_size, max([size, *map(np.size, test_sets.values())]))
        row_bytes = width * self._output_bytes + sum(variables[key].nbytes for key in keys)
        if isinstance(examples, feed.HostExamples):
            row_bytes += width * feed.size(examples) // len(examples.y)
        depth = min(max(_BYTES_IN_A_CALL // max(row_bytes, 1), _LEAST_ROWS), _MOST_ROWS)
        replicated, room = self._devices.replicate(variables), len(self._devices) * depth

        scores: list[Scores] = []
        waiting: list[_TestSet] = []
        count = 0
        for number, (client, given) in enumerate(test_sets.items(), 1):
            indices = as_indices(f"test_sets[{client}]", given, size)
            places = _shuffled_batches(len(indices), width, self._even)
            rows = np.empty((len(places), _HEAD + width), np.int32)
            rows[:, :_HEAD] = client, 0, np.uint32(seed).view(np.int32), batch_statistics
            rows[:, 1], rows[:, _HEAD:] = range(len(rows)), np.r_[indices, [-1]][places]
            own = {key: private.get(client, variables)[key] for key in keys}
            waiting.append(_TestSet(len(indices), rows, own))
            count += len(rows)
            if count >= _CALLS_AT_ONCE * room or number == len(test_sets):
                calls = self._run(replicated, examples, waiting, depth)
                scores += self._score(waiting, calls, ranks)
                waiting, count = [], 0
        return scores

    def _run(
        self, variables: Variables, examples: Examples, sets: Sequence[_TestSet], depth: int
    ) -> list[_Measured]:
        """Returns what each call gives, in which a device gets `depth` rows."""
        devices, rows = len(self._devices), np.concatenate([each.rows for each in sets])
        private = [each.private for each in sets for _ in each.rows]

        def dealt(values: np.ndarray, fill: int) -> np.ndarray:
            """Rows are dealt out in turn, so that a short last call still uses every device."""
            full = np.full((depth * devices, *values.shape[1:]), fill, values.dtype)
            full[: len(values)] = values
            return full.reshape(depth, devices, *values.shape[1:]).swapaxes(0, 1)

        calls = []
        for start in range(0, len(rows), devices * depth):
            chunk = slice(start, start + devices * depth)
            table = dealt(rows[chunk], -1)
            own = {key: dealt(np.array([p[key] for p in private[chunk]]), 0) for key in private[0]}
            indices = table[..., _HEAD:]
            placed, indices[...] = feed.for_table(self._devices, examples, indices, indices[0].size)
            calls.append(self._measure(variables, placed, *self._devices.scatter((table, own))))
            # Waiting for the call before this one keeps streamed examples from piling up.
            jax.block_until_ready(calls[-2:-1])
        return calls

    def _score(self, sets: Sequence[_TestSet], calls: list[_Measured], ranks: bool) -> list[Scores]:
        bounds = np.cumsum([0, *(len(each.rows) for each in sets)])

        def by_row(*parts: Array) -> list[np.ndarray]:
            turns = (zip(*self._devices.shards(part), strict=True) for part in parts)
            return [row for call in turns for turn in call for row in turn][: bounds[-1]]

        def by_set(*parts: Array) -> np.ndarray:
            return np.add.reduceat(np.array(by_row(*parts)), bounds[:-1], dtype=np.float64)

        loss, weight, tallies = jax.tree.map(by_set, *(call[:3] for call in calls))
        found = {"loss": ratio(loss, weight)}
        if evidence := [call.evidence for call in calls if call.evidence]:
            rows = by_row(*(each.keys for each in evidence)) if ranks else []
            keys = [rows[start:stop] for start, stop in itertools.pairwise(bounds)]
            gaps, sizes = by_set(*(each.gaps for each in evidence)), [each.size for each in sets]
            found |= probabilities.score(gaps, keys if ranks else None, np.array(sizes))
        return [
            {name: found[name][i] if name in found else np.nan for name in self._untallied}
            | dict(self._score_totals({name: each[i] for name, each in tallies.items()}))
            for i in range(len(sets))
        ]


@functools.lru_cache(256)
def _shuffled_batches(size: int, width: int, even: bool) -> Int32[np.ndarray, "rows width"]:
    """Test files are often sorted by class, which batch statistics would give away."""
    order = np.random.default_rng(0).permutation(size)
    return as_rows(order, width, even) if size else np.full((1, width), -1, np.int32)


def _measure_rows(
    model: Model,
    algorithm: Algorithm,
    task: Task | None,
    variables: Variables,
    examples: Examples,
    rows: Int32[Array, "rows head_and_batch"],
    private: Variables,
) -> _Measured:
    tally = task.tally if task else functools.partial(_tally_hits, algorithm)

    @jax.jit  # The model is then traced once, though the shapes of the sums are asked for first.
    def measure(row: Array, own: Variables) -> _Measured:
        def choose(path: Path, batch: Moments, running: Moments) -> tuple[Moments, Moments]:
            return where(batch_statistics > 0, batch, running), running

        def total(values: Array) -> Array:
            if values.dtype == bool:  # A product counts faster than a sum does, and as exactly.
                return jnp.tensordot(mask.astype(float), values.astype(float), 1)
            real = mask.reshape(-1, *[1] * (values.ndim - 1))
            return jnp.where(real, values, 0).sum(0, dtype=float)

        client, number, seed, batch_statistics = row[:_HEAD]
        seed = seed.view(jnp.uint32)
        context = Context(False, seed, client, derive_key(seed, 0, client, number))
        x, y, mask = take_batch(examples, row[_HEAD:], algorithm.transform, context)
        positions = algorithm.real_positions(mask, y)
        output = model.apply(variables | own, x, positions, choose=choose).logits
        loss, weight = algorithm.total_loss(output, y, mask)
        evidence = probabilities.observe(task, output, y, mask) if task else None
        return _Measured(loss, weight, jax.tree.map(total, tally(output, y)), evidence)

    def measure_unless_empty(
        given: tuple[Array, Variables],
    ) -> _Measured:
        zeros = optax.tree.zeros_like(measure.eval_shape(*given))
        return lax.cond(given[0][_HEAD] >= 0, measure, lambda *_: zeros, *given)

    return lax.map(measure_unless_empty, (rows, private))


def _tally_hits(algorithm: Algorithm, output: Array, y: Array) -> dict[str, Array]:
    """Tallies nothing unless the output has several logits for each label."""
    if jnp.shape(output)[:-1] != y.shape or output.shape[-1] == 1:
        return {}
    real = algorithm.valid(y) if algorithm.valid else jnp.ones(y.shape, bool)
    return {"hits": (output.argmax(-1) == y) & real, "labels": real}


def _accuracy(totals: Mapping[str, np.ndarray]) -> Scores:
    return {"accuracy": ratio(totals["hits"].sum(), totals["labels"].sum())} if totals else {}
