"""The host's side of federated training: it holds the state, and calls the compiled round."""

import copy
import functools
import weakref
from collections.abc import Callable, Mapping, MutableMapping, Sequence

import jax
import numpy as np
import optax
from jaxtyping import Array, Bool, Int, Integer, PyTree, Shaped

from normfed.adapters.base import Model
from normfed.adapters.variables import (
    Nested,
    Variables,
    cast_like,
    write_statistics,
)
from normfed.errors import InputError
from normfed.federated import client as client_side
from normfed.federated import refusals
from normfed.federated import server as server_side
from normfed.federated.algorithm import Algorithm, Tunable
from normfed.federated.monitoring.report import Report, make_report
from normfed.federated.parallel import timeouts
from normfed.federated.parallel.devices import Devices, on_accelerator, one_copy
from normfed.federated.parallel.feed import Examples
from normfed.federated.parallel.memory import check_stack, fits_in_one_pass
from normfed.federated.parallel.plan import Assignment, Layout, Plan
from normfed.federated.parallel.schedule import Batching
from normfed.federated.population import (
    Placement,
    Population,
    Sampling,
    as_clients,
    as_examples,
    check_class_labels,
    check_whole_number,
    cohort_room,
    is_even,
    make_population,
    plan_round,
)
from normfed.federated.roles import Roles, assign_roles
from normfed.federated.round import measure_statistics, run_round
from normfed.federated.state import ClientState, ServerState, State
from normfed.federated.uploads import faults
from normfed.federated.uploads.sizes import UploadSize, stacked_bytes, upload_size

_Planned = tuple[Plan[Array], Examples, Assignment]
_COST_OF_ONE_PASS = 4  # In passes that take one batch after the other.


class Federation:
    """A model and an algorithm, compiled for some devices. One serves any number of runs.

    Args:
      model: from `adapt`.
      algorithm: how to train.
      devices: by default those of all processes.
      clients_in_flight: the most clients that a device trains at once, vectorized. By default one
        on CPU, and as many as fit in memory on an accelerator.

    Attributes:
      roles: which of the model's variables are shared, private, statistics or frozen.
    """

    def __init__(
        self,
        model: Model,
        algorithm: Algorithm | Tunable,
        *,
        devices: Sequence[jax.Device] | None = None,
        clients_in_flight: int | None = None,
    ) -> None:
        tunable = algorithm if isinstance(algorithm, Tunable) else _without_numbers(algorithm)
        self.tunable, algorithm = tunable, tunable.make(tunable.numbers)
        refusals.check_algorithm(model, algorithm)
        check_whole_number("clients_in_flight", clients_in_flight or 0, 0)
        self.model, self.algorithm, self.devices = model, algorithm, Devices(devices)
        self.roles = assign_roles(model.shapes, model.layers, algorithm)
        refusals.check_conflicts(model, algorithm, self.roles)
        self._clients_in_flight = clients_in_flight
        self._next_plans: MutableMapping[Population, tuple[int, _Planned]] = (
            weakref.WeakKeyDictionary()
        )
        # One compilation, where running it eagerly would take one for each shape of zeros.
        self._initial_states = jax.jit(
            functools.partial(_initial_states, model, tunable.make, self.roles)
        )
        self._run_round = self.devices.pmap(
            functools.partial(run_round, model, tunable.make, self.roles), static=(0,)
        )
        self._measure_statistics = self.devices.pmap(
            functools.partial(measure_statistics, model, algorithm, self.roles), static=(0, 1)
        )
        self._constant = functools.cache(self.devices.full)
        self._fits_in_one_pass = functools.cache(functools.partial(fits_in_one_pass, model))

    def with_numbers(self, numbers: Mapping[str, float]) -> "Federation":
        """A federation with other values for a `Tunable`'s numbers, and the same compiled round."""
        if numbers == self.tunable.numbers:
            return self
        other = copy.copy(self)
        other.tunable = self.tunable._replace(numbers=numbers)
        other.algorithm = self.tunable.make(numbers)
        return other

    def init(self, variables: PyTree[Array]) -> State:
        """The state before the first round, from what `module.init` or `nnx.state` gives."""
        states = self._initial_states(self.model.flatten(variables), self.tunable.numbers)
        server, initial_client = jax.device_get(states)
        return State(0, self.devices.replicate(server), {}, initial_client)

    def populate(
        self,
        x: Shaped[np.ndarray, "examples ..."] | Mapping[str, Shaped[np.ndarray, "examples ..."]],
        y: Shaped[np.ndarray, "examples ..."],
        clients: Sequence[Integer[np.ndarray, " _own"] | Bool[np.ndarray, " examples"]],
        *,
        batch_size: int | None = None,
        epochs: int = 1,
        cohort_size: int | None = None,
        seed: int = 0,
        probe_size: int = 128,
        stream: bool | None = None,
        max_steps: int | None = None,
        last_batch: str = "even",
        check_batches: bool = True,
    ) -> Population:
        """Makes the training examples available to the devices.

        Args:
          x: the inputs, in the type that `Algorithm.transform` takes: an array, or a dict of them.
          y: the labels.
          clients: for each client, the indices of its examples, or a boolean mask over all of them.
          batch_size: by default all of a client's examples.
          epochs: the passes over its examples that a client makes in a round; at most 10,000.
          cohort_size: the clients in a round, or under privacy their mean number; by default all.
          seed: decides cohorts, batches and every random key.
          probe_size: the examples in the common batch that covariate shift is measured on. With 0,
            neither that nor the statistics gap is measured, and the round compiles faster.
          stream: whether the examples stay on the host, from where each round takes its cohort's.
            By default they do if they would fill more than a quarter of a device's memory.
          max_steps: the most local steps that a client takes in a round. Its weight in the average
            is still its number of examples.
          last_batch: `even` shares a client's examples out over its batches, so that 18 at a batch
            size of 16 give 9 and 9. `short` gives 16 and 2, whose moments can wreck a batch norm.
          check_batches: whether to refuse batches of one example, where a batch norm erases them.

        Raises:
          InputError: if an argument does not fit the others or the model.
        """
        examples = as_examples(x, y)
        indices = as_clients(clients, len(examples.y))
        sizes = np.array([len(client) for client in indices])
        batch_size = batch_size or max(int(sizes.max()), 1)
        batching = Batching(batch_size, epochs, max_steps or None, is_even(last_batch))
        sampling = Sampling(cohort_size or len(indices), batching, seed, probe_size)
        sampling.check(len(indices))
        if self.algorithm.loss is optax.softmax_cross_entropy_with_integer_labels:
            labels = np.take(examples.y, np.concatenate(indices))
            check_class_labels(labels, self.model.output_shape[-1])
        self.check_clients(
            sizes, sampling.cohort_size, batch_size, epochs, max_steps, check_batches
        )
        placement = Placement(self.devices, self._clients_in_flight, stream)
        return make_population(self.model, self.algorithm, examples, indices, sampling, placement)

    def check_clients(
        self,
        sizes: Int[np.ndarray, " clients"],
        cohort_size: int,
        batch_size: int | None,
        epochs: int,
        max_steps: int | None,
        check_batches: bool,
    ) -> None:
        """Raises if clients of these sizes cannot train with these arguments of `populate`."""
        policy, largest = self.algorithm.policy, int(sizes.max())
        self.check_cohort(len(sizes), cohort_size)
        refusals.check_senders(self.algorithm, min(cohort_size, int(np.count_nonzero(sizes))))
        batch_size = min(batch_size or largest, largest)
        examples = min(epochs * largest, max_steps * batch_size) if max_steps else epochs * largest
        only_jointly = policy.joint_first_step and examples == 1 < cohort_size
        if check_batches and batch_size == 1 < sizes.sum() and not only_jointly:
            refusals.check_batches_of_one(self.model, policy)
        timeouts.check(self.model, self.devices, examples)

    def check_cohort(self, num_clients: int, cohort_size: int) -> None:
        """Raises if the algorithm cannot work with such cohorts."""
        refusals.check_cohort(self.algorithm, num_clients, cohort_size)
        if self.algorithm.stacks_uploads:
            size = stacked_bytes(self.model, self.algorithm, self.roles)
            room = cohort_room(self.algorithm, num_clients, cohort_size)
            check_stack(size, room, len(self.devices.local))

    def faulty_clients(self, num_clients: int, seed: int) -> Int[np.ndarray, " faulty"] | None:
        """The ids of the clients that `Algorithm.attack` makes faulty; None without an attack."""
        return faults.faulty_clients(self.algorithm, num_clients, seed)

    def upload_bytes(self, round: int) -> int:
        """What one client sends in this round, with the policy's further exchanges."""
        return self._upload_size.in_bytes(self.algorithm.policy, round)

    def round(
        self, state: State, population: Population, *, diagnose: bool = False
    ) -> tuple[State, Report]:
        """Runs the next round. `diagnose` adds the periodic diagnostics, and changes no result."""
        assignment, (layout, *arguments) = self._arguments(state, population, diagnose)
        server, client_states, measurements = self._run_round(layout, *arguments)
        if diagnose and not layout.can_diagnose:
            # A second program repeats the round. Its rounding differs, so only what it measured is
            # kept, and diagnosing still changes no result.
            *_, measurements = self._run_round(layout._replace(can_diagnose=True), *arguments)
        # The calls above return at once, so the host plans the next round while the devices work.
        self._next_plans[population] = state.round + 2, self._plan(population, state.round + 2)
        jax.block_until_ready(server)
        report = make_report(one_copy(measurements).unpack(), assignment, diagnose)
        clients = state.clients
        if jax.tree.leaves(client_states):
            if self.algorithm.aggregator.outlives_faults:  # Or the client would never recover.
                assignment = assignment._replace(sizes=assignment.sizes * report.finite)
            clients = clients | _unstack(self.devices.gather(client_states), assignment)
        return State(state.round + 1, server, clients, state.initial_client), report

    def lower(self, state: State, population: Population) -> jax.stages.Lowered:
        """The round's program, to inspect or to compile ahead of time."""
        return self._run_round.lower(*self._arguments(state, population, False)[1])

    def variables(
        self,
        state: State,
        population: Population,
        client: int | None = None,
        *,
        exact: bool = False,
    ) -> Nested:
        """The global model's Flax variables, or those of one client. `nnx.update` takes NNX's.

        What the clients keep private has no global value. The weighted mean over the clients that
        have trained stands in for it, also for a client that has not trained yet. Under
        privacy the initial value stands in, since no noise covers that mean; a client's own
        variables are then for that client alone. `exact` gives the mean all the same, which is the
        simulator's view and must not be released. Clients that train alone leave the global model
        as it began.
        """
        variables = one_copy(state.server.variables)
        others = [] if self.algorithm.aggregator.is_private and not exact else sorted(state.clients)
        ids = [client] if client in state.clients else [] if self.algorithm.local else others
        weights = population.sizes[ids] / max(population.sizes[ids].sum(), 1)
        for key in self.roles.private if ids else ():
            if key in variables:
                values = np.array([state.clients[i].variables[key] for i in ids], np.float64)
                variables[key] = np.tensordot(weights, values, 1).astype(variables[key].dtype)
        return self.model.unflatten(variables)

    def with_model_of(self, state: State, client: int) -> State:
        """The state as if this client's own model were the global one."""
        variables = one_copy(state.server.variables)
        own = {k: v for k, v in state.clients[client].variables.items() if k in variables}
        server = state.server._replace(variables=self.devices.replicate(variables | own))
        return state._replace(server=server, clients={})

    def averaged_variables(
        self, state: State, population: Population, *, exact: bool = False
    ) -> Nested:
        """Like `variables`, for the moving average that `Algorithm.average_decay` asks for.

        Batch norm's statistics are measured for the averaged weights. They are averaged like the
        weights instead if training normalizes with the global statistics, or if a measurement would
        bypass an aggregator or a transform that has to see all statistics.
        """
        algorithm = self.algorithm
        if algorithm.average_decay is None or not state.server.average:
            raise InputError("There is no average to give. Set Algorithm.average_decay.")
        variables = self.model.flatten(self.variables(state, population, exact=exact))
        variables |= cast_like(one_copy(state.server.average.variables), variables)
        averaged = self.model.unflatten(variables)
        if algorithm.guards_statistics or algorithm.policy.trains_with_global(state.round):
            return averaged
        return self.with_true_statistics(averaged, state, population)

    def with_true_statistics(
        self, variables: PyTree[Array], state: State, population: Population
    ) -> Nested:
        """These variables, with batch norm's statistics measured on the last round's cohort.

        It is what the policy `recompute` does. If that cohort had no examples, nothing changes.
        """
        flat = self.model.flatten(variables)
        if self.model.layers.momentum and state.round:
            plan, examples, assignment = self._plan(population, state.round)
            if assignment.sizes.any():
                server = state.server._replace(variables=self.devices.replicate(flat))
                layout = population.layout_in(state.round)
                rows = self._rows_at_once(layout, population.sizes)
                measured = self._measure_statistics(layout, rows, server, examples, plan)
                flat = write_statistics(flat, one_copy(measured))
        return self.model.unflatten(flat)

    @functools.cached_property
    def _upload_size(self) -> UploadSize:
        return upload_size(self.model, self.algorithm, self.roles)

    def _rows_at_once(self, layout: Layout, sizes: np.ndarray) -> int:
        """A client's most batches, if one pass over all of them is the faster way; and else 0."""
        layers, width = self.model.layers, layout.widths[0]
        batches = (-(-sizes // width)).clip(max=layout.max_steps)
        rows = int(batches.max())
        # The one pass pads every client to the largest, and does not stay in the CPU's cache.
        is_faster = _COST_OF_ONE_PASS * rows < len(layers.momentum) * batches.mean()
        is_exact = not layers.reused and not layers.stacked
        fits = is_faster and is_exact and self._fits_in_one_pass(layout.slots * rows * width)
        return rows if fits else 0

    def _plan(self, population: Population, round: int) -> _Planned:
        return plan_round(population, self.algorithm, self.devices, round=round)

    def _arguments(
        self, state: State, population: Population, diagnose: bool
    ) -> tuple[Assignment, tuple]:
        """Returns where the next round's clients are, and the program's arguments."""
        # An accelerator stalls at every conditional, so its ordinary program has no diagnostics.
        layout = population.layout_in(state.round + 1)._replace(can_diagnose=not on_accelerator())
        planned_round, planned = self._next_plans.pop(population, (None, None))
        if planned is None or planned_round != state.round + 1:
            planned = self._plan(population, state.round + 1)
        plan, examples, assignment = planned
        states = [state.initial_client] * (layout.devices * layout.slots)
        for client, slot, _ in zip(*assignment, strict=True):
            states[slot] = state.clients.get(client, state.initial_client)
        stacked = jax.tree.map(
            lambda *x: np.reshape(x, (layout.devices, layout.slots, *x[0].shape)), *states
        )
        stacked = self.devices.scatter(stacked)
        numbers = {name: self._constant(x, np.float32) for name, x in self.tunable.numbers.items()}
        plan = plan._replace(diagnose=self._constant(diagnose, bool))
        return assignment, (layout, state.server, stacked, examples, plan, numbers)


def _initial_states(
    model: Model,
    make_algorithm: Callable[[Mapping[str, Array]], Algorithm],
    roles: Roles,
    variables: Variables,
    numbers: Mapping[str, Array],
) -> tuple[ServerState, ClientState]:
    given = model, make_algorithm(numbers), roles, variables
    return server_side.init(*given), client_side.init(*given)


def _without_numbers(algorithm: Algorithm) -> Tunable:
    return Tunable(lambda numbers: algorithm, {})


def _unstack(stacked: ClientState, assignment: Assignment) -> dict[int, ClientState]:
    """By client id, the new states of the clients that had examples to train on."""
    by_slot = jax.tree.map(lambda x: x.reshape(-1, *x.shape[2:]), stacked)
    return {
        int(client): jax.tree.map(lambda x, slot=slot: x[slot].copy(), by_slot)
        for client, slot, size in zip(*assignment, strict=True)
        if size
    }
