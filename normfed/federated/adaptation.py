"""Adapts a trained model to one new client: by its statistics, and by a few local steps.

Measuring batch norm's statistics anew (AdaBN; Li et al. 2016) undoes a shift of the features. But a
client with few classes also has other statistics, and there it removes the very means that tell the
classes apart. So the new statistics are taken only on evidence that label skew does not give:

- The model grows surer. Centring a few classes puts them on the boundaries between all classes, so
  under label skew the entropy of the predictions rises.
- Or the first batch norm's input lies too far out. In units of the stored statistics its mean
  square is 1 over all classes together, and so stays near 1 for some of them. The bound is higher
  the less sure the model grows and the fewer the examples are, and the predictions must still
  tell the examples apart. This says nothing where training normalized with the stored statistics,
  as under `freeze`, since the inputs then drift away from them.

Label skew shows most after dense layers, so of their norms only a model's first ever changes.
"""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import logging
from jaxtyping import Array, Bool, Float, Shaped
from scipy import special

from normfed.adapters.base import Mask
from normfed.adapters.variables import (
    Path,
    Statistics,
    Variables,
    cast_like,
    pick,
    read_statistics,
    widen,
    write_statistics,
)
from normfed.federated.algorithm import Context
from normfed.federated.federation import Federation
from normfed.federated.inputs import derive_key
from normfed.federated.optimizers import client_optimizer
from normfed.federated.parallel.schedule import as_rows
from normfed.federated.policies import Descent, where
from normfed.federated.policies.freeze import shorten_if_unstable
from normfed.ops import Moments
from normfed.tasks import Task

_WIDTH, _MOST_EXAMPLES, _FEWEST_EXAMPLES = 64, 512, 4
# The entropy must fall by this share, at this level of Student's test.
_LEAST_FALL, _LEVEL = 0.01, 0.99
_FAR = 1.4  # The bound on the mean square, for many examples and a model that stays as sure.
# It grows as the entropy does, up to the first factor. The second is for a task that has none.
_MOST_DOUBT, _BLIND_DOUBT = 4.0, 2.0
_KEPT_INFORMATION = 0.7
_LEAST_VARIANCE = 0.01  # As a share of the stored one: a few examples may agree in a channel.


class NewClient(NamedTuple):
    """A client's stored examples, with its id and the seed as `Context` has them."""

    x: Shaped[np.ndarray, "examples ..."]
    y: Shaped[np.ndarray, "examples ..."] | None = None
    id: int = -1
    seed: int = 0


class Tuning(NamedTuple):
    """The local steps on a new client's labelled examples."""

    steps: int
    batch_size: int
    optimizer: str
    learning_rate: float
    momentum: float


class _Batch(NamedTuple):
    """Padded examples, with the counters that their random key is derived from."""

    x: np.ndarray
    y: np.ndarray | None
    real: Bool[np.ndarray, " batch"]
    seed: np.uint32
    client: np.int32
    number: np.int32


class _Seen(NamedTuple):
    """What a pass over a client's examples shows.

    Attributes:
      inputs: the moments of each batch norm's input.
      entropies: of each example's prediction; None if the task predicts no probabilities.
      information: the entropy of the mean prediction, less the mean of those entropies.
    """

    inputs: Statistics
    entropies: Float[np.ndarray, " examples"] | None
    information: float


class Adapter:
    """Adapts a federation's model. Each of its two programs serves clients of any size.

    Attributes:
      layers: the batch norms whose statistics may follow a client, from the input on.
    """

    def __init__(self, federation: Federation, task: Task) -> None:
        self._model, self._algorithm, self._task = federation.model, federation.algorithm, task
        self._trainable = [key for key in federation.roles.trainable if key[0] == "params"]
        layers = self._model.layers
        self._norms = tuple(path for path in layers.momentum if path not in layers.batch_only)
        later = [path for path in self._norms[1:] if path not in layers.one_value_per_example]
        self.layers = (*self._norms[:1], *later)
        self._measure = jax.jit(self._measure_batch)
        self._step = jax.jit(self._take_step, static_argnums=0)

    def with_statistics(
        self, variables: Variables, client: NewClient, *, frozen: bool = False, always: bool = False
    ) -> Variables:
        """The variables with the client's statistics, or the same dict if those are not safe.

        Labels serve only to find a sequence's padding. `frozen` says that training normalized with
        the stored statistics. With `always` this is plain AdaBN: every batch norm takes the new
        statistics, whatever the evidence.
        """
        layers = self._norms if always else self.layers
        if not layers or len(client.x) < (1 if always else _FEWEST_EXAMPLES):
            return variables
        sample = np.random.default_rng(0).permutation(len(client.x))[:_MOST_EXAMPLES]
        batches, stored = _batches(client, sample, _WIDTH), read_statistics(variables, layers)
        measured = self._see(variables, batches, layers).inputs
        own = {
            path: measured[path]._replace(var=measured[path].var.clip(_LEAST_VARIANCE * var))
            for path, (_, _, var) in stored.items()
        }
        adapted = jax.device_get(write_statistics(variables, own))
        if always:
            return adapted
        before, after = self._see(variables, batches), self._see(adapted, batches)
        mean_square = _mean_square(measured[layers[0]], stored[layers[0]])
        is_far = not frozen and _is_far(mean_square, len(sample), before, after)
        return adapted if is_far or _grows_surer(before, after) else variables

    def tuned(self, variables: Variables, client: NewClient, tuning: Tuning) -> Variables:
        """The variables after some steps on the client's examples.

        The model is in inference mode, so its statistics stay as they are, and steps are bounded as
        under the policy `freeze`. Steps that raise the loss over their batches are taken again at a
        tenth of the rate.
        """
        if not len(client.x) or not tuning.steps:
            return variables
        rng, width = np.random.default_rng(0), tuning.batch_size or _WIDTH
        batches: list[_Batch] = []
        while len(batches) < tuning.steps:
            order = rng.permutation(len(client.x))[: tuning.steps * width]
            batches += _batches(client, order, width)
        judged = min(tuning.steps, math.ceil(len(client.x) / width))  # At most one epoch.
        placed, start = jax.device_put(variables), widen(pick(variables, self._trainable))
        for rate in tuning.learning_rate, tuning.learning_rate / 10, tuning.learning_rate / 100:
            step = functools.partial(self._step, tuning.optimizer, rate, tuning.momentum, placed)
            params = first = jax.device_put(start)
            state = _optimizer(tuning.optimizer, rate, tuning.momentum).init(params)
            for batch in batches[: tuning.steps]:
                params, state, _ = step(params, state, batch)
            # One batch would not tell: where a class is rare, most batches have none of it.
            before, after = (
                sum(float(step(each, state, batch)[2]) for batch in batches[:judged])
                for each in (first, params)
            )
            if after <= before:
                return variables | jax.device_get(cast_like(params, variables))
        logging.info("The steps raise the client's loss even at a small rate, and are not kept.")
        return variables

    def _see(
        self, variables: Variables, batches: list[_Batch], following: tuple[Path, ...] = ()
    ) -> _Seen:
        """The norms in `following` normalize each batch with its own moments."""
        follows = {path: np.bool_(path in following) for path in self._norms}
        placed = jax.device_put(variables)
        found = jax.device_get([self._measure(placed, follows, batch) for batch in batches])
        inputs, entropies, totals = jax.tree.map(lambda *x: np.stack(x), *found)
        pooled = {path: _pooled(each) for path, each in inputs.items()}
        if entropies is None:
            return _Seen(pooled, None, math.nan)
        entropies = entropies[np.stack([batch.real for batch in batches])]
        of_mean = special.entr(totals.sum(0) / len(entropies)).sum(-1).mean()
        return _Seen(pooled, entropies, float(of_mean - entropies.mean()))

    def _measure_batch(
        self, variables: Variables, follows: dict[Path, Array], batch: _Batch
    ) -> tuple[Statistics, Array | None, Array | None]:
        """The norms' inputs, each example's entropy, and the sum of the examples' predictions."""

        def choose(path: Path, own: Moments, running: Moments) -> tuple[Moments, Moments]:
            return where(follows.get(path, False), own, running), running

        x, mask = self._inputs(batch)
        output = self._model.apply(variables, x, mask, choose=choose, record=True)
        # The axes are the examples, their positions, the questions asked there, and the answers.
        logits = output.logits.reshape(len(x), -1, 1, output.logits.shape[-1])
        if self._task.labels == "flags":
            logits = logits.reshape(len(x), 1, -1, 1) * jnp.array([0, 1])
        elif self._task.labels not in ("classes", "tokens"):
            return output.inputs, None, None
        real = mask.reshape(len(x), -1) if self._task.labels == "tokens" else batch.real[:, None]
        real = jnp.broadcast_to(real, logits.shape[:2])
        weights = real / jnp.maximum(real.sum(1, keepdims=True), 1)
        predicted = jax.nn.softmax(logits)
        entropies = (weights * jax.scipy.special.entr(predicted).sum(-1).mean(-1)).sum(1)
        return output.inputs, entropies, (weights[..., None, None] * predicted).sum((0, 1))

    def _take_step(
        self,
        name: str,
        rate: Array,
        momentum: Array,
        variables: Variables,
        params: Variables,
        state: optax.OptState,
        batch: _Batch,
    ) -> tuple[Variables, optax.OptState, Array]:
        x, mask = self._inputs(batch)

        def objective(params: Variables) -> Array:
            logits = self._model.apply(variables | cast_like(params, variables), x, mask).logits
            y, real = jnp.asarray(batch.y), jnp.asarray(batch.real)
            total, weight = self._algorithm.total_loss(logits, y, real)
            return total / jnp.where(weight > 0, weight, 1)

        loss, gradient = jax.value_and_grad(objective)(params)
        gradient = shorten_if_unstable(gradient, Descent(jnp.int32(0), params, loss, rate))
        updates, state = _optimizer(name, rate, momentum).update(gradient, state, params)
        return optax.apply_updates(params, updates), state, loss

    def _inputs(self, batch: _Batch) -> tuple[Array, Mask]:
        seed, client, real = map(jnp.asarray, (batch.seed, batch.client, batch.real))
        # Round 0 is that of the test batches, whose numbers count from 0.
        context = Context(False, seed, client, derive_key(seed, 0, client, -1 - batch.number))
        x = self._algorithm.transform(batch.x, context)
        if batch.y is not None:
            return x, self._algorithm.real_positions(real, jnp.asarray(batch.y))
        is_padded = self._algorithm.valid and batch.x.dtype == jnp.int32
        return x, real[:, None] & (batch.x != 0) if is_padded else real


def _batches(client: NewClient, indices: np.ndarray, width: int) -> list[_Batch]:
    batches = []
    for number, row in enumerate(as_rows(indices, width, even=True)):
        filled = np.where(row >= 0, row, row[0])
        y = None if client.y is None else client.y[filled]
        counters = np.uint32(client.seed), np.int32(client.id), np.int32(number)
        batches.append(_Batch(client.x[filled], y, row >= 0, *counters))
    return batches


def _optimizer(
    name: str, rate: float | Array, momentum: float | Array
) -> optax.GradientTransformation:
    """Its state has one form at any momentum, so that one program serves all."""
    return optax.sgd(rate, momentum) if name == "sgd" else client_optimizer(rate, name)


def _pooled(batches: Moments) -> Moments:
    """`ops.pool_moments` in NumPy, which compiles nothing for another number of batches."""
    count, mean, var = map(np.asarray, batches)
    weight = count / np.maximum(count.sum(0), 1)
    pooled = (weight * mean).sum(0)
    return Moments(count.sum(0), pooled, (weight * (var + np.square(mean - pooled))).sum(0))


def _mean_square(own: Moments, stored: Moments) -> float:
    """That of a norm's input once the stored statistics have standardized it."""
    (_, mean, var), (_, stored_mean, stored_var) = jax.device_get((own, stored))
    # A channel that was constant in training must not decide alone.
    scale = np.maximum(stored_var, _LEAST_VARIANCE * stored_var.mean())
    return float(np.mean((var + np.square(mean - stored_mean)) / scale))


def _grows_surer(before: _Seen, after: _Seen) -> bool:
    if before.entropies is None or after.entropies is None:
        return False
    falls = before.entropies - after.entropies
    margin = special.stdtrit(len(falls) - 1, _LEVEL) * falls.std(ddof=1) / math.sqrt(len(falls))
    return bool(falls.mean() - margin > _LEAST_FALL * before.entropies.mean())


def _is_far(mean_square: float, examples: int, before: _Seen, after: _Seen) -> bool:
    doubt = _BLIND_DOUBT
    if before.entropies is not None and after.entropies is not None:
        if not after.information > _KEPT_INFORMATION * before.information:
            return False
        growth = float(after.entropies.mean()) / max(float(before.entropies.mean()), 1e-9)
        doubt = min(max(growth, 1), _MOST_DOUBT)
    return bool(mean_square > _FAR * doubt + 2 / math.sqrt(examples))
