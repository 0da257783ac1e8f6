"""One client's local training."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax

from normfed import diagnostics
from normfed.federated.algorithm import ClientState, ServerState
from normfed.federated.batches import Reader
from normfed.federated.corrections import Drift
from normfed.federated.devices import AXIS, SLOTS
from normfed.federated.plan import Slot
from normfed.federated.policies import Step
from normfed.federated.variables import LEARNED, Path, Variables, of_layer, read_statistics, select
from normfed.ops import Moments


class Gradient(NamedTuple):
    """What one batch gives."""

    gradient: Variables
    batch_stats: Variables
    loss: jax.Array  # the mean over its examples
    examples: jax.Array


class Progress(NamedTuple):
    """A client's state in the course of a round. From `examples` on, sums over its steps."""

    row: jax.Array
    variables: Variables
    optimizer: optax.OptState
    examples: jax.Array
    loss: jax.Array
    gradient: Variables  # only for the parameters that have a control
    terms: dict[Path, dict[str, jax.Array]]  # of `diagnostics.step_terms`
    measured: jax.Array  # the steps in `terms`


@dataclasses.dataclass(frozen=True)
class Client:
    """A client in a round: what it reads, what it received, what it kept and where its rows are."""

    reader: Reader
    server: ServerState
    state: ClientState
    slot: Slot
    learning_rate: jax.Array

    @property
    def received(self) -> Variables:
        return self.server.variables | self.state.variables

    def train(self, widths: tuple[int, ...], first: Gradient | None) -> Progress:
        """Takes one step for each of the client's rows; the first with `first`, if given."""
        progress = self._start()
        if first is not None:
            progress = self._step(progress, first)

        def unfinished(progress: Progress) -> jax.Array:
            return progress.row < self.slot.stop

        def steps(progress: Progress, width: int, next_width: int) -> Progress:
            """Goes on while the rows have more than `next_width` examples and fit in `width`."""

            def fits(progress: Progress) -> jax.Array:
                size = jnp.sum(self.reader.plan.table[progress.row] >= 0)
                return unfinished(progress) & (size > next_width) & (size <= width)

            return lax.while_loop(fits, lambda p: self._step(p, self._gradient(p, width)), progress)

        def epoch(progress: Progress) -> Progress:
            for width, next_width in zip(widths, (*widths[1:], 0), strict=True):
                progress = steps(progress, width, next_width)
            return progress

        return lax.while_loop(unfinished, epoch, progress)

    def joint_gradient(self, width: int) -> Gradient:
        """The first gradient, with batch moments taken over the whole cohort.

        The backward pass of the collectives sums over the clients, so differentiating p_k L_k
        gives this client's part of the gradient of sum(p_k L_k). Dividing by p_k makes the
        weighted mean of the clients' gradients equal to that gradient.
        """
        weight = self.slot.weight
        joint = self._gradient(self._start(), width, weight, (AXIS, SLOTS))
        divisor = jnp.where(weight > 0, weight, 1)
        return joint._replace(gradient=jax.tree.map(lambda g: g / divisor, joint.gradient))

    def kept(self, progress: Progress) -> ClientState:
        """What the client takes into its next round."""
        steps = jnp.maximum(self.slot.stop - self.slot.start, 1)
        return ClientState(
            {key: progress.variables[key] for key in self.state.variables},
            {key: total / steps for key, total in progress.gradient.items()},
        )

    def _start(self) -> Progress:
        params, zero = select(self.received, "params", LEARNED), jnp.zeros(())
        return Progress(
            row=self.slot.start,
            variables=self.received,
            optimizer=self.reader.algorithm.client_optimizer(self.learning_rate).init(params),
            examples=zero,
            loss=zero,
            gradient=optax.tree.zeros_like(self.state.control),
            terms=optax.tree.zeros_like(jax.eval_shape(self._terms, params, params, params)),
            measured=jnp.zeros((), int),
        )

    def _gradient(
        self,
        progress: Progress,
        width: int,
        scale: jax.Array | float = 1.0,
        axis_name: tuple[str, ...] | None = None,
    ) -> Gradient:
        model, algorithm, slot = self.reader.model, self.reader.algorithm, self.slot
        batch, key = self.reader.batch(slot.client, slot.start, progress.row, width, train=True)
        mask = batch.mask & (progress.row < slot.stop)  # an empty slot has no row of its own
        examples = mask.sum(dtype=jnp.float32)
        received = read_statistics(self.received, model.layers.momentum)

        def objective(params: Variables) -> tuple[jax.Array, Any]:
            def choose(path: Path, moments: Moments, running: Moments) -> tuple[Moments, Moments]:
                step = Step(
                    path=path,
                    round=self.reader.plan.round,
                    batch=moments._replace(count=examples),
                    running=running._replace(count=progress.examples),
                    received=received[path],
                    momentum=model.layers.momentum[path],
                    learned=of_layer(params, LEARNED, path),
                )
                return algorithm.policy.normalize(step, self.server.policy)

            variables = progress.variables | params
            output = model.apply(
                variables, batch.x, mask, train=True, key=key, choose=choose, axis_name=axis_name
            )
            losses = algorithm.loss(output.logits, batch.y)
            if losses.shape != mask.shape:
                raise ValueError(f"loss must give one value an example, not shape {losses.shape}.")
            loss = jnp.where(mask, losses, 0).sum() / jnp.maximum(examples, 1)
            return scale * loss, (output.batch_stats, loss)

        params = select(progress.variables, "params", LEARNED)
        gradient, (batch_stats, loss) = jax.grad(objective, has_aux=True)(params)
        return Gradient(gradient, batch_stats, loss, examples)

    def _step(self, progress: Progress, batch: Gradient) -> Progress:
        params = select(progress.variables, "params", LEARNED)

        def update(rate: jax.Array) -> tuple[Any, optax.OptState]:
            gradient = batch.gradient | self._corrected(batch.gradient, params)
            optimizer = self.reader.algorithm.client_optimizer(rate)
            return optimizer.update(gradient, progress.optimizer, params)

        def measure() -> tuple[Any, jax.Array]:
            # Repeating the update here spares the other rounds from keeping it in memory.
            terms = self._terms(params, batch.gradient, update(self.learning_rate)[0])
            return optax.tree.add(progress.terms, terms), progress.measured + 1

        terms, measured = lax.cond(
            self.reader.plan.diagnose, measure, lambda: (progress.terms, progress.measured)
        )
        # Always the learning rate. Depending on the branch lets XLA update the weights in place.
        updates, optimizer = update(jnp.where(measured >= 0, self.learning_rate, 0))
        return Progress(
            row=progress.row + 1,
            variables=progress.variables | optax.apply_updates(params, updates) | batch.batch_stats,
            optimizer=optimizer,
            examples=progress.examples + batch.examples,
            loss=progress.loss + batch.loss * batch.examples,
            gradient={key: sum_ + batch.gradient[key] for key, sum_ in progress.gradient.items()},
            terms=terms,
            measured=measured,
        )

    def _corrected(self, gradient: Variables, params: Variables) -> Variables:
        def public(tree: Variables) -> Variables:
            return {key: tree[key] for key in params if key not in self.state.variables}

        drift = Drift(
            public(params), public(self.received), self.state.control, self.server.control
        )
        return self.reader.algorithm.correction.correct(public(gradient), drift)

    def _terms(self, *trees: Variables) -> dict[Path, dict[str, jax.Array]]:
        return {
            path: diagnostics.step_terms(*(of_layer(tree, "params", path) for tree in trees))
            for path in self.reader.model.layers.weights
        }
