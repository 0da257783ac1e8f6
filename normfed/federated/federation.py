"""The host's side of federated training: state, schedules, and calls of the compiled round."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np

from normfed.data import schedule
from normfed.errors import InputError
from normfed.federated import plan as planning
from normfed.federated.algorithm import Algorithm, ClientState, ServerState
from normfed.federated.batches import Examples
from normfed.federated.devices import Devices, first
from normfed.federated.memory import clients_that_fit
from normfed.federated.model import Model
from normfed.federated.round import run_round
from normfed.federated.variables import (
    Variables,
    flatten,
    layer_name,
    read_statistics,
    select,
    unflatten,
)


class State(NamedTuple):
    """Everything that training carries from one round to the next.

    Attributes:
      round: the number of finished rounds.
      server: on the devices.
      clients: on the host, by id, for the clients that have trained and keep something.
      newcomer: what a client starts its first round with.
    """

    round: int
    server: ServerState
    clients: dict[int, ClientState]
    newcomer: ClientState


@dataclasses.dataclass(frozen=True, eq=False)
class Population:
    """The clients' data on the devices, and how it is sampled. See `Federation.populate`."""

    examples: Examples
    clients: list[np.ndarray]
    sizes: np.ndarray
    probe: np.ndarray
    cohort_size: int
    epochs: int
    seed: int
    layout: planning.Layout


class Report(NamedTuple):
    """What one round measured. Arrays have one entry for each client of the cohort.

    Attributes:
      clients: the ids.
      sizes: their numbers of examples, which are their weights.
      losses: each one's mean training loss.
      finite: whether its loss and its update are finite.
      server_finite: whether the new global model is.
      diagnostics: by metric and layer name, an array, or a scalar if it describes the server.
    """

    clients: np.ndarray
    sizes: np.ndarray
    losses: np.ndarray
    finite: np.ndarray
    server_finite: bool
    diagnostics: dict[str, dict[str, np.ndarray]]

    @property
    def loss(self) -> float | None:
        """The weighted mean loss; None if the cohort had no examples and nothing changed."""
        return float(np.average(self.losses, weights=self.sizes)) if self.sizes.any() else None


class Federation:
    """A model and an algorithm, compiled for some devices. One serves any number of runs.

    Args:
      model: from `adapt`.
      algorithm: how to train.
      devices: by default those of all processes.
      clients_in_flight: the most clients that a device vectorizes. By default one on CPU, and as
        many as fit in memory on an accelerator.
    """

    def __init__(
        self,
        model: Model,
        algorithm: Algorithm,
        *,
        devices: Sequence[Any] | None = None,
        clients_in_flight: int | None = None,
    ) -> None:
        policy, layers = algorithm.policy, model.layers
        if policy.needs_statistics and not layers.momentum:
            raise InputError(
                "This statistics policy handles batch norm's running statistics, but the model "
                "has none. Use batch norm, or the policy average."
            )
        if policy.changes_training and layers.renormalized:
            raise InputError(
                "This statistics policy decides what training normalizes with, and so does batch "
                "renormalization. Use batch norm, or average, pooled, local, fedbn or recompute."
            )
        self.model, self.algorithm, self.devices = model, algorithm, Devices(devices)
        self._clients_in_flight = clients_in_flight
        self._run_round = self.devices.pmap(
            functools.partial(run_round, model, algorithm), static_broadcasted_argnums=0
        )

    def init(self, variables: Mapping[str, Any]) -> State:
        """The state before the first round, from what the module's `init` gives."""
        algorithm, layers = self.algorithm, self.model.layers

        @jax.jit  # one compilation, not one for each shape of zeros
        def initial(variables: Variables) -> tuple[ServerState, ClientState]:
            private = algorithm.policy.private(variables, layers)
            params = select(variables, "params")
            public = {key: value for key, value in params.items() if key not in private}
            control = algorithm.correction.init(public)
            optimizer = algorithm.server_optimizer.init(public)
            policy = algorithm.policy.init(read_statistics(variables, layers.momentum))
            server = ServerState(variables, params, optimizer, policy, control)
            return server, ClientState(private, control)

        server, newcomer = jax.device_get(initial(flatten(variables)))
        return State(0, self.devices.replicate(server), {}, newcomer)

    def populate(
        self,
        x: np.ndarray,
        y: np.ndarray,
        clients: Sequence[np.ndarray],
        *,
        batch_size: int | None = None,
        epochs: int = 1,
        cohort_size: int | None = None,
        seed: int = 0,
        probe_size: int = 128,
    ) -> Population:
        """Puts the training examples on the devices.

        Args:
          x: the inputs, in the type that `Algorithm.transform` takes.
          y: the labels.
          clients: for each client, the indices of its examples.
          batch_size: by default all of a client's examples.
          epochs: passes over its examples that a client makes in a round.
          cohort_size: clients in a round; by default all.
          seed: decides cohorts, batches and every random key.
          probe_size: examples in the common batch that covariate shift is measured on. With 0,
            neither it nor the statistics gap is measured, and the round compiles faster.
        """
        indices = [np.asarray(client, np.int32) for client in clients]
        held = np.concatenate(indices)
        if len(x) != len(y) or ((held < 0) | (held >= len(x))).any():
            raise InputError(f"clients must index the examples: x has {len(x)}, y has {len(y)}.")
        cohort_size = cohort_size or len(indices)
        if not 0 < cohort_size <= len(indices) or epochs < 1 or (batch_size or 1) < 1:
            raise InputError(
                f"cohort_size={cohort_size} must be from 1 to the {len(indices)} clients, and "
                f"epochs={epochs} and batch_size={batch_size} must be positive."
            )
        sizes = np.array([len(client) for client in indices])
        largest = max(int(sizes.max()), 1)
        batch_size = min(batch_size or largest, largest)
        probe = schedule.as_rows(schedule.sample_probe(seed, indices, probe_size), batch_size)
        examples = self.devices.replicate(Examples(x, y))
        layout = planning.lay_out(
            sizes,
            cohort_size=cohort_size,
            batch_size=batch_size,
            epochs=epochs,
            probe_rows=len(probe),
            devices=len(self.devices),
            most_in_flight=self._clients_in_flight or clients_that_fit(self.model, batch_size),
        )
        return Population(examples, indices, sizes, probe, cohort_size, epochs, seed, layout)

    def round(
        self, state: State, population: Population, *, diagnose: bool = False
    ) -> tuple[State, Report]:
        """Runs the next round. `diagnose` adds the costly diagnostics, and changes no result."""
        cohort, positions, arguments = self._arguments(state, population, diagnose)
        server, kept, summary = self._run_round(*arguments)
        jax.block_until_ready(server)
        summary, sizes = first(summary), population.sizes[cohort]

        clients = state.clients
        if jax.tree.leaves(kept):
            kept = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), self.devices.gather(kept))
            clients = clients | {
                int(client): jax.tree.map(lambda x, i=position: x[i].copy(), kept)
                for client, position in zip(cohort[sizes > 0], positions[sizes > 0], strict=True)
            }
        diagnostics = {
            metric: {
                layer_name(path): values[positions] if values.ndim else values
                for path, values in zip(table.layers, table.values.T, strict=True)
            }
            for metric, table in (summary.always | (summary.costly if diagnose else {})).items()
        }
        losses, finite = summary.losses[positions], summary.finite[positions]
        report = Report(cohort, sizes, losses, finite, bool(summary.server_finite), diagnostics)
        return State(state.round + 1, server, clients, state.newcomer), report

    def lower(self, state: State, population: Population) -> jax.stages.Lowered:
        """The round's program, to inspect or to compile ahead of time."""
        return self._run_round.lower(*self._arguments(state, population, False)[2])

    def variables(
        self, state: State, population: Population, client: int | None = None
    ) -> dict[str, Any]:
        """The global model's Flax variables, or those of one client.

        What the policy keeps private has no global value. The weighted mean over the clients that
        have trained stands in for it, also for a client that has not.
        """
        variables = first(state.server.variables)
        private = variables.keys() & state.newcomer.variables.keys()
        ids = [client] if client in state.clients else sorted(state.clients)
        weights = population.sizes[ids] / max(population.sizes[ids].sum(), 1)
        for key in private if ids else ():
            values = [state.clients[i].variables[key] for i in ids]
            variables[key] = np.tensordot(weights, values, 1).astype(variables[key].dtype)
        return unflatten(variables)

    def _arguments(
        self, state: State, population: Population, diagnose: bool
    ) -> tuple[np.ndarray, np.ndarray, tuple]:
        """The next cohort, its clients' indices among the slots, and the round's arguments."""
        layout, seed, epochs = population.layout, population.seed, population.epochs
        round, sizes = state.round + 1, population.sizes
        cohort = schedule.sample_cohort(seed, round, len(sizes), population.cohort_size)
        batches = [
            schedule.client_batches(seed, round, i, population.clients[i], layout.widths[0], epochs)
            for i in cohort
        ]
        table, slots, positions = planning.place(layout, cohort, batches, epochs, population.probe)
        everywhere = functools.partial(np.full, layout.devices)
        plan = planning.Plan(
            table=table,
            slots=slots,
            seed=everywhere(seed, np.uint32),
            round=everywhere(round, np.int32),
            participation=everywhere(sizes[cohort].sum() / max(sizes.sum(), 1), np.float32),
            diagnose=everywhere(diagnose),
        )
        states = [state.newcomer] * (layout.devices * layout.slots)
        for client, position in zip(cohort, positions, strict=True):
            states[position] = state.clients.get(client, state.newcomer)
        stacked = jax.tree.map(
            lambda *x: np.reshape(x, (layout.devices, layout.slots, *x[0].shape)), *states
        )
        stacked, plan = self.devices.scatter((stacked, plan))
        return cohort, positions, (layout, state.server, stacked, population.examples, plan)
