"""The host's side of federated training: it holds the state, and calls the compiled round."""

import copy
import functools
import weakref
from collections.abc import Mapping, MutableMapping, Sequence
from typing import Any

import jax
import numpy as np
import optax

from normfed.adapters.base import Model
from normfed.adapters.variables import (
    Variables,
    cast_like,
    pick,
    read_statistics,
    to_optimizer_tree,
    widen,
    write_statistics,
)
from normfed.errors import InputError
from normfed.federated import averaging, exchanges, refusals
from normfed.federated import population as checks
from normfed.federated import server as server_side
from normfed.federated.algorithm import Algorithm, Tunable
from normfed.federated.parallel import feed, schedule, timeouts
from normfed.federated.parallel.devices import Devices, one_copy
from normfed.federated.parallel.memory import check_stack, clients_that_fit
from normfed.federated.parallel.plan import (
    Assignment,
    Plan,
    lay_out,
    narrowed,
    plan_round,
    usual_most,
)
from normfed.federated.population import Population
from normfed.federated.report import Report, make_report
from normfed.federated.roles import assign_roles
from normfed.federated.round import measure_statistics, run_round
from normfed.federated.state import ClientState, ServerState, State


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
        devices: Sequence[Any] | None = None,
        clients_in_flight: int | None = None,
    ) -> None:
        tunable = algorithm if isinstance(algorithm, Tunable) else _without_numbers(algorithm)
        self.tunable, algorithm = tunable, tunable.make(tunable.numbers)
        refusals.check_algorithm(model, algorithm)
        checks.check_whole_number("clients_in_flight", clients_in_flight or 0, 0)
        self.model, self.algorithm, self.devices = model, algorithm, Devices(devices)
        self.roles = assign_roles(model.shapes, model.layers, algorithm)
        exchanges.check(model, algorithm, self.roles)
        self._clients_in_flight = clients_in_flight
        self._next_plans: MutableMapping[Population, Any] = weakref.WeakKeyDictionary()
        # One compilation, where running it eagerly would take one for each shape of zeros.
        self._initial_states = jax.jit(self._make_initial_states)
        self._run_round = self.devices.pmap(
            functools.partial(run_round, model, tunable.make, self.roles),
            static_broadcasted_argnums=0,
        )
        self._measure_statistics = self.devices.pmap(
            functools.partial(measure_statistics, model, algorithm, self.roles),
            static_broadcasted_argnums=0,
        )

    def with_numbers(self, numbers: Mapping[str, float]) -> "Federation":
        """A federation with other values for a `Tunable`'s numbers, and the same compiled round."""
        if numbers == self.tunable.numbers:
            return self
        other = copy.copy(self)
        other._initial_states = jax.jit(other._make_initial_states)
        other.tunable = self.tunable._replace(numbers=numbers)
        other.algorithm = self.tunable.make(numbers)
        return other

    def init(self, variables: Any) -> State:
        """The state before the first round, from what `module.init` or `nnx.state` gives."""
        server, newcomer = jax.device_get(self._initial_states(self.model.flatten(variables)))
        return State(0, self.devices.replicate(server), {}, newcomer)

    def populate(
        self,
        x: np.ndarray | Mapping[str, np.ndarray],
        y: np.ndarray,
        clients: Sequence[np.ndarray],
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
        examples = checks.as_examples(x, y)
        indices = checks.as_clients(clients, len(examples.y))
        cohort_size = cohort_size or len(indices)
        checks.check_whole_number("cohort_size", cohort_size, 1, len(indices))
        checks.check_whole_number("epochs", epochs, 1, checks.MOST_EPOCHS)
        checks.check_whole_number("batch_size", batch_size or 1, 1, 2**63)
        checks.check_whole_number("max_steps", max_steps or 0, 0)
        checks.check_whole_number("seed", seed, 0)
        checks.check_whole_number("probe_size", probe_size, 0, 2**63)
        if self.algorithm.loss is optax.softmax_cross_entropy_with_integer_labels:
            labels = examples.y[np.concatenate(indices)]
            checks.check_class_labels(labels, self.model.output_shape[-1])

        sizes = np.array([len(client) for client in indices])
        largest = max(int(sizes.max()), 1)
        batch_size = min(batch_size or largest, largest)
        self.check_clients(sizes, cohort_size, batch_size, epochs, max_steps, check_batches)
        if even := checks.is_even(last_batch):
            batch_size = narrowed(batch_size, sizes)
        probe = schedule.as_rows(schedule.sample_probe(seed, indices, probe_size), batch_size, even)
        placed = feed.place(self.devices, examples, stream)
        largest_first = np.sort(sizes)[::-1].clip(max=(max_steps or largest) * batch_size)
        held, most = len(examples.y), self._usual_most(len(indices), cohort_size)
        if isinstance(placed, feed.HostExamples):  # A device holds this round's and the next's.
            held = 2 * int(largest_first[: -(-most // len(self.devices))].sum())
        data_bytes = feed.size(examples) * held // len(examples.y)
        in_flight = self._clients_in_flight or clients_that_fit(self.model, batch_size, data_bytes)
        layout = lay_out(
            sizes,
            cohort_size=most,
            batch_size=batch_size,
            epochs=epochs,
            probe_rows=len(probe),
            devices=len(self.devices),
            most_in_flight=in_flight,
            accelerator=_on_accelerator(),
            max_steps=max_steps or None,
            even=even,
        )
        if self.algorithm.aggregator.is_private:
            layout = layout._replace(expected_cohort=cohort_size)
        faulty = self.faulty_clients(len(indices), seed)
        capacity = max(probe.size + int(largest_first[: layout.slots].sum()), 1)
        return Population(
            placed, indices, sizes, probe, cohort_size, epochs, seed, layout, capacity, faulty
        )

    def check_clients(
        self,
        sizes: np.ndarray,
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
        algorithm, devices = self.algorithm, self.devices
        if cohort_size < algorithm.aggregator.least_cohort:
            raise InputError(
                f"This aggregator needs cohorts of at least {algorithm.aggregator.least_cohort} "
                f"clients, not {cohort_size}. Raise server.clients_per_round, or lower "
                "server.faulty."
            )
        faulty, fraction = self.faulty_clients(num_clients, 0), algorithm.faulty_fraction
        if faulty is not None and not (len(faulty) and 0 < fraction <= 1):
            raise InputError(
                f"attack.fraction={fraction:g} must be from {1 / num_clients:.3g}, which is one of "
                f"the {num_clients} clients, to 1."
            )
        if algorithm.stacks_uploads:
            size = exchanges.stacked_bytes(self.model, algorithm, self.roles)
            check_stack(size, self._usual_most(num_clients, cohort_size), len(devices.local))

    def faulty_clients(self, num_clients: int, seed: int) -> np.ndarray | None:
        """The ids of the clients that `Algorithm.attack` makes faulty; None without an attack."""
        if not self.algorithm.attack.is_active:
            return None
        return schedule.sample_faulty(seed, num_clients, self.algorithm.faulty_fraction)

    def upload_bytes(self, round: int) -> int:
        """What one client sends in this round, with the policy's further exchanges."""
        return self._upload_size.in_bytes(self.algorithm.policy, round)

    def round(
        self, state: State, population: Population, *, diagnose: bool = False
    ) -> tuple[State, Report]:
        """Runs the next round. `diagnose` adds the costly diagnostics, and changes no result."""
        assignment, (layout, *arguments) = self._arguments(state, population, diagnose)
        server, client_states, measurements = self._run_round(layout, *arguments)
        if diagnose and not layout.can_diagnose:
            # A second program repeats the round. Its rounding differs, so only what it measured is
            # kept, and diagnosing still changes no result.
            *_, measurements = self._run_round(layout._replace(can_diagnose=True), *arguments)
        # The calls above return at once, so the host plans the next round while the devices work.
        self._next_plans[population] = state.round + 2, self._plan(population, state.round + 2)
        jax.block_until_ready(server)
        clients, report = state.clients, make_report(one_copy(measurements), assignment, diagnose)
        if jax.tree.leaves(client_states):
            if self.algorithm.aggregator.outlives_faults:  # Or the client would never recover.
                assignment = assignment._replace(sizes=assignment.sizes * report.finite)
            clients = clients | _unstack(self.devices.gather(client_states), assignment)
        return State(state.round + 1, server, clients, state.newcomer), report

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
    ) -> dict[str, Any]:
        """The global model's Flax variables, or those of one client. `nnx.update` takes NNX's.

        What the clients keep private has no global value. The weighted mean over the clients that
        have trained stands in for it, also for a client that has not trained yet. Under
        privacy the initial value stands in, since no noise covers that mean; a client's own
        variables are then for that client alone. `exact` gives the mean all the same, which is the
        simulator's view and must not be released.
        """
        variables = one_copy(state.server.variables)
        others = [] if self.algorithm.aggregator.is_private and not exact else sorted(state.clients)
        ids = [client] if client in state.clients else others
        weights = population.sizes[ids] / max(population.sizes[ids].sum(), 1)
        for key in self.roles.private if ids else ():
            if key in variables:
                values = np.array([state.clients[i].variables[key] for i in ids], np.float64)
                variables[key] = np.tensordot(weights, values, 1).astype(variables[key].dtype)
        return self.model.unflatten(variables)

    def averaged_variables(
        self, state: State, population: Population, *, exact: bool = False
    ) -> dict[str, Any]:
        """Like `variables`, for the moving average that `Algorithm.average_decay` asks for.

        Batch norm's statistics are measured for the averaged weights. They are averaged like the
        weights instead if training normalizes with the global statistics, or if a measurement would
        bypass an aggregator or a transform that has to see all statistics.
        """
        algorithm = self.algorithm
        if algorithm.average_decay is None:
            raise InputError("There is no average to give. Set Algorithm.average_decay.")
        variables = self.model.flatten(self.variables(state, population, exact=exact))
        variables |= cast_like(one_copy(state.server.average.variables), variables)
        averaged = self.model.unflatten(variables)
        if algorithm.guards_statistics or algorithm.policy.trains_with_global(state.round):
            return averaged
        return self.with_true_statistics(averaged, state, population)

    def with_true_statistics(
        self, variables: Any, state: State, population: Population
    ) -> dict[str, Any]:
        """These variables, with batch norm's statistics measured on the last round's cohort.

        It is what the policy `recompute` does. If that cohort had no examples, nothing changes.
        """
        flat = self.model.flatten(variables)
        if self.model.layers.momentum and state.round:
            plan, examples, assignment = self._plan(population, state.round)
            if assignment.sizes.any():
                server = state.server._replace(variables=self.devices.replicate(flat))
                layout = population.layout_in(state.round)
                measured = self._measure_statistics(layout, server, examples, plan)
                flat = write_statistics(flat, one_copy(measured))
        return self.model.unflatten(flat)

    @functools.cached_property
    def _upload_size(self) -> exchanges.UploadSize:
        return exchanges.upload_size(self.model, self.algorithm, self.roles)

    def _usual_most(self, num_clients: int, cohort_size: int) -> int:
        is_poisson = self.algorithm.aggregator.is_private
        return usual_most(cohort_size, num_clients) if is_poisson else cohort_size

    def _make_initial_states(self, variables: Variables) -> tuple[ServerState, ClientState]:
        algorithm, layers, roles = self.algorithm, self.model.layers, self.roles
        upload = exchanges.empty_upload(variables, algorithm, roles)
        control = algorithm.correction.init(widen(pick(variables, roles.shared)))
        parameters = server_side.optimized_parameters(variables, roles)
        server = ServerState(
            variables=variables,
            initial=pick(variables, parameters),
            optimizer=algorithm.server_optimizer.init(to_optimizer_tree(parameters)),
            policy=algorithm.policy.init(read_statistics(variables, layers.momentum)),
            control=control,
            aggregator=algorithm.aggregator.init(upload),
        )
        if algorithm.average_decay is not None:
            averaged = pick(variables, roles.shared + roles.statistics)
            server = server._replace(average=averaging.init(averaged))
        private = pick(variables | algorithm.policy.private(variables, layers), roles.private)
        return server, ClientState(private, control, algorithm.upload_transform.init(upload))

    def _plan(self, population: Population, round: int) -> tuple[Plan, Any, Assignment]:
        """A round's plan and examples, on the devices. They do not depend on earlier rounds."""
        layout = population.layout_in(round)
        plan, assignment = plan_round(
            layout,
            population.clients,
            population.sizes,
            population.probe,
            seed=population.seed,
            round=round,
            cohort=population.cohort(round),
            epochs=population.epochs,
            failure_rate=self.algorithm.failure_rate,
            weighted=self.algorithm.aggregator.weighted,
            faulty=population.faulty,
            least_senders=self.algorithm.aggregator.least_cohort,
        )
        capacity = population.capacity * layout.waves // population.layout.waves
        examples, table = feed.for_table(self.devices, population.examples, plan.table, capacity)
        return self.devices.scatter(plan._replace(table=table)), examples, assignment

    def _arguments(
        self, state: State, population: Population, diagnose: bool
    ) -> tuple[Assignment, tuple]:
        """Returns where the next round's clients are, and the program's arguments."""
        # An accelerator stalls at every conditional, so its ordinary program has no diagnostics.
        layout = population.layout_in(state.round + 1)._replace(can_diagnose=not _on_accelerator())
        planned_round, planned = self._next_plans.pop(population, (None, None))
        if planned_round != state.round + 1:
            planned = self._plan(population, state.round + 1)
        plan, examples, assignment = planned
        states = [state.newcomer] * (layout.devices * layout.slots)
        for client, slot, _ in zip(*assignment, strict=True):
            states[slot] = state.clients.get(client, state.newcomer)
        stacked = jax.tree.map(
            lambda *x: np.reshape(x, (layout.devices, layout.slots, *x[0].shape)), *states
        )
        numbers = {
            k: np.full(layout.devices, v, np.float32) for k, v in self.tunable.numbers.items()
        }
        flags = np.full(layout.devices, diagnose)
        stacked, numbers, flags = self.devices.scatter((stacked, numbers, flags))
        plan = plan._replace(diagnose=flags)
        return assignment, (layout, state.server, stacked, examples, plan, numbers)


def _on_accelerator() -> bool:
    return jax.default_backend() != "cpu"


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
