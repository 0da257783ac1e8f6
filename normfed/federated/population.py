"""The clients and their data: from what a user gives for them to the plan of each round."""

import dataclasses
import functools
import numbers
from collections.abc import Iterable, Mapping, Set
from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Int, PyTree
from numpy.typing import ArrayLike

from normfed.adapters.base import Model
from normfed.errors import InputError, look_up
from normfed.federated.algorithm import Algorithm
from normfed.federated.parallel import feed, schedule
from normfed.federated.parallel.devices import Devices, on_accelerator
from normfed.federated.parallel.feed import Examples
from normfed.federated.parallel.memory import clients_that_fit
from normfed.federated.parallel.plan import (
    Assignment,
    Hardware,
    Layout,
    Plan,
    fill_slots,
    lay_out,
    narrowed,
    poisson_bound,
)
from normfed.federated.parallel.schedule import Batching
from normfed.federated.uploads import faults

_MOST_EPOCHS = 10_000


class Sampling(NamedTuple):
    """How rounds draw on the clients. `Federation.populate` describes the values."""

    cohort_size: int
    batching: Batching
    seed: int
    probe_size: int

    def check(self, num_clients: int) -> None:
        check_whole_number("cohort_size", self.cohort_size, 1, num_clients)
        check_whole_number("epochs", self.batching.epochs, 1, _MOST_EPOCHS)
        check_whole_number("batch_size", self.batching.batch_size, 1, 2**63)
        check_whole_number("max_steps", self.batching.max_steps or 0, 0)
        check_whole_number("seed", self.seed, 0)
        check_whole_number("probe_size", self.probe_size, 0, 2**63)


class Placement(NamedTuple):
    """Where rounds run. `in_flight` and `stream` follow from the memory, unless they are given."""

    devices: Devices
    in_flight: int | None
    stream: bool | None


@dataclasses.dataclass(frozen=True, eq=False)
class Population:
    """The clients' data on the devices, and how it is sampled. See `Federation.populate`.

    Attributes:
      examples: all training examples: on every device, or on the host if they are streamed.
      clients: for each client, the indices of its examples.
      sizes: each client's number of examples.
      probe: the indices of the probe batch, cut into rows of one batch each.
      cohort_size: the clients in a round; under privacy, their expected number.
      epochs: the passes over its examples that a client makes in a round.
      seed: decides cohorts, batches and every random key.
      layout: the static shapes of a round.
      capacity: the most different examples that one device reads in a round.
      faulty: the ids of the clients that are faulty; None without an attack.
    """

    examples: Examples
    clients: list[Int[np.ndarray, " _own"]]
    sizes: Int[np.ndarray, " clients"]
    probe: Int[np.ndarray, "rows batch"]
    cohort_size: int
    epochs: int
    seed: int
    layout: Layout
    capacity: int = 0
    faulty: Int[np.ndarray, " faulty"] | None = None

    def cohort(self, round: int) -> Int[np.ndarray, " cohort"]:
        """The ids of a round's clients."""
        is_poisson = self.layout.expected_cohort > 0
        sample = schedule.sample_poisson_cohort if is_poisson else schedule.sample_cohort
        return sample(self.seed, round, len(self.clients), self.cohort_size)

    def layout_in(self, round: int) -> Layout:
        """`layout`, unless this round's cohort is one of the rare ones that need a larger."""
        if not self.layout.expected_cohort:
            return self.layout
        return self.layout.with_room_for(len(self.cohort(round)))


def make_population(
    model: Model,
    algorithm: Algorithm,
    examples: Examples,
    clients: list[np.ndarray],
    sampling: Sampling,
    placement: Placement,
) -> Population:
    """Makes the examples available to the devices, and chooses shapes that fit every round."""
    cohort_size, batching, seed, probe_size = sampling
    devices, in_flight, stream = placement
    sizes = np.array([len(client) for client in clients])
    largest = max(int(sizes.max()), 1)
    width = min(batching.batch_size, largest)
    width = narrowed(width, sizes) if batching.even else width
    probe = schedule.as_rows(schedule.sample_probe(seed, clients, probe_size), width, batching.even)

    placed = feed.place(devices, examples, stream)
    largest_first = np.sort(sizes)[::-1].clip(max=(batching.max_steps or largest) * width)
    held, room = len(examples.y), cohort_room(algorithm, len(clients), cohort_size)
    if isinstance(placed, feed.HostExamples):  # A device holds this round's and the next's.
        held = 2 * int(largest_first[: -(-room // len(devices))].sum())
    data_bytes = feed.size(examples) * held // len(examples.y)
    in_flight = in_flight or clients_that_fit(model, width, data_bytes)

    hardware = Hardware(len(devices), in_flight, on_accelerator())
    layout = lay_out(sizes, room, batching._replace(batch_size=width), hardware, len(probe))
    if algorithm.aggregator.is_private:
        layout = layout._replace(expected_cohort=cohort_size)
    capacity = max(probe.size + int(largest_first[: layout.slots].sum()), 1)
    faulty = faults.faulty_clients(algorithm, len(clients), seed)
    return Population(
        placed, clients, sizes, probe, cohort_size, batching.epochs, seed, layout, capacity, faulty
    )


def cohort_room(algorithm: Algorithm, num_clients: int, cohort_size: int) -> int:
    """The clients that a round usually has room for. Under privacy the cohort's size varies."""
    is_poisson = algorithm.aggregator.is_private
    return poisson_bound(cohort_size, num_clients) if is_poisson else cohort_size


def plan_round(
    population: Population, algorithm: Algorithm, devices: Devices, round: int
) -> tuple[Plan[Array], Examples, Assignment]:
    """A round's plan and examples, on the devices. They do not depend on earlier rounds."""
    seed, sizes, faulty = population.seed, population.sizes, population.faulty
    layout, cohort = population.layout_in(round), population.cohort(round)
    # A client that fails is planned like one without examples.
    fails = schedule.sample_failures(seed, round, cohort, algorithm.failure_rate)
    sent = np.where(fails, 0, sizes[cohort])
    if np.count_nonzero(sent) < algorithm.aggregator.least_cohort:
        sent = np.zeros_like(sent)
    batching = Batching(layout.widths[0], population.epochs, layout.max_steps, layout.even)
    batches = [
        schedule.client_batches(seed, round, i, population.clients[i][:size], batching)
        for i, size in zip(cohort, sent, strict=True)
    ]
    table, slots, positions = fill_slots(layout, cohort, batches, sent, population.probe)
    participation = sent.sum() / max(sizes.sum(), 1)
    if not algorithm.aggregator.weighted:  # All clients with examples count alike.
        senders = int(np.count_nonzero(sent))
        slots = slots._replace(weight=((slots.weight > 0) / max(senders, 1)).astype(np.float32))
        participation = senders / max(int(np.count_nonzero(sizes)), 1)

    capacity = population.capacity * layout.waves // population.layout.waves
    examples, table = feed.for_table(devices, population.examples, table, capacity)
    on_every_device = functools.partial(np.full, layout.devices)
    plan = Plan(
        table=table,
        slots=slots,
        seed=on_every_device(seed, np.uint32),
        round=on_every_device(round, np.int32),
        participation=on_every_device(participation, np.float32),
        diagnose=on_every_device(False),
        faulty=None if faulty is None else np.isin(slots.client, faulty),
    )
    return devices.scatter(plan), examples, Assignment(cohort, positions, sent)


def as_examples(x: ArrayLike | Mapping[str, ArrayLike], y: ArrayLike) -> Examples:
    """Inputs and labels as NumPy arrays of numbers, with one entry for each example.

    The inputs may be a dict of such arrays.
    """
    labels = _as_array("y", y)

    def as_inputs(name: str, values: object) -> PyTree[np.ndarray]:
        if isinstance(values, Mapping):
            if not values:
                raise InputError(f"{name} is an empty dict. Give at least one array.")
            return {key: as_inputs(f"{name}[{key!r}]", each) for key, each in values.items()}
        array = _as_array(name, values)
        if len(array) != len(labels):
            raise InputError(
                f"{name} has {len(array)} examples, but y has {len(labels)}. Give one label for "
                "each example."
            )
        return array

    return Examples(as_inputs("x", x), labels)


def as_indices(name: str, selection: object, count: int) -> np.ndarray:
    """One client's examples as indices. A boolean mask over all `count` examples works too."""
    array = np.asarray(sorted(selection) if isinstance(selection, Set) else selection)
    # `np.nonzero` and `np.argwhere` add an axis of length one.
    is_vector = array.ndim > 0 and sum(length != 1 for length in array.shape) <= 1
    if not is_vector or array.dtype.kind not in "biuf":
        raise InputError(
            f"{name} must be a list of example indices or a boolean mask, but it has shape "
            f"{array.shape} and type {array.dtype}. To split by owner, pass "
            "[owners == each for each in np.unique(owners)]."
        )
    array = array.reshape(-1)
    if array.dtype == bool:
        if len(array) != count:
            raise InputError(f"{name} is a mask of {len(array)} values, for {count} examples.")
        return np.flatnonzero(array).astype(np.int32)
    wrong = array[~((array >= 0) & (array < count) & (array == np.floor(array)))]
    if len(wrong):
        raise InputError(
            f"{name} must index the examples, from 0 to {count - 1}, but it holds {wrong[0]}."
        )
    return array.astype(np.int32)


def as_clients(clients: object, count: int) -> list[np.ndarray]:
    if isinstance(clients, Mapping) or not isinstance(clients, Iterable):
        raise InputError(
            f"clients must be a list with each client's indices, not a {type(clients).__name__}. "
            "A client's id is its position in that list."
        )
    indices = [as_indices(f"clients[{i}]", client, count) for i, client in enumerate(clients)]
    if not indices:
        raise InputError("clients is empty. Give the indices of at least one client.")
    return indices


def is_even(last_batch: str) -> bool:
    return look_up("last_batch", last_batch, {"even": True, "short": False})


def check_whole_number(name: str, value: object, least: int, most: int = 2**32 - 1) -> None:
    if not isinstance(value, numbers.Integral) or not least <= int(value) <= most:
        raise InputError(f"{name}={value!r} must be a whole number from {least} to {most:,}.")


def check_class_labels(labels: np.ndarray, classes: int) -> None:
    """Cross-entropy would give NaN for a label that is too large, and wrap a negative one."""
    if labels.dtype.kind not in "iu" or labels.ndim != 1:
        raise InputError(
            f"The default loss needs one integer label for each example, but y has type "
            f"{labels.dtype} and shape {labels.shape}. Convert y, or set Algorithm.loss."
        )
    wrong = labels[(labels < 0) | (labels >= classes)]
    if len(wrong):
        raise InputError(
            f"y holds the label {wrong[0]}, but the model has {classes} outputs, for the labels 0 "
            f"to {classes - 1}."
        )


def _as_array(name: str, values: object) -> np.ndarray:
    if isinstance(values, Mapping):
        raise InputError(f"{name} is a dict, but must be one array. Join its arrays into one.")
    try:
        array = np.asarray(values)
    except ValueError:
        raise InputError(f"The items of {name} differ in shape, but must form one array.") from None
    if array.ndim == 0 or array.dtype.kind in "OSUMm" or not len(array):
        raise InputError(
            f"{name} must be an array of numbers with one entry for each example, but it has type "
            f"{array.dtype} and shape {array.shape}."
        )
    return array
