"""Lays a cohort's batches out over the devices, in shapes that are the same in every round.

Each device gets one table of example indices with a row for each batch, its clients' rows end to
end. A client loops over its own rows only, so a large client costs the others no padding.
"""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np
from jaxtyping import Int

from normfed.federated.parallel.devices import Placed
from normfed.federated.parallel.schedule import Batching

# A second, smaller batch shape is compiled only if it saves at least this share of the work.
_LEAST_SAVING = 0.15


class Hardware(NamedTuple):
    """What a round is laid out for.

    Attributes:
      devices: how many there are.
      most_in_flight: the most clients that one of them trains at once.
      accelerator: whether they are GPUs or TPUs.
    """

    devices: int
    most_in_flight: int
    accelerator: bool = False


class Layout(NamedTuple):
    """The static shapes of a round. A new layout means a new compilation.

    Attributes:
      devices: how many there are.
      waves: how many groups of clients a device trains, one group after the other.
      in_flight: how many clients a group has. They train at once, under `vmap`.
      rows: the length of a device's table.
      widths: the batch size, followed by a smaller one if many batches are much shorter.
      probe_rows: the rows at the head of the table that hold the probe batch. Without any, the
        diagnostics that need passes over data are not compiled.
      fixed_steps: if every client takes the same steps, the epochs and the batches in an epoch.
        The loops then have known lengths. Otherwise an accelerator has to wait for the host in
        every step, to learn whether the loop goes on.
      can_diagnose: whether the program holds the periodic diagnostics, behind conditionals.
      max_steps: the most steps that a client takes, if that cuts any client's epochs short.
      expected_cohort: the mean size of a cohort if each client joins independently, and else 0.
      even: whether a client's batches differ by one example at most. If not, its last is short.
    """

    devices: int
    waves: int
    in_flight: int
    rows: int
    widths: tuple[int, ...]
    probe_rows: int
    fixed_steps: tuple[int, int] | None = None
    can_diagnose: bool = True
    max_steps: int | None = None
    expected_cohort: int = 0
    even: bool = False

    @property
    def slots(self) -> int:
        """The number of clients that a device has room for."""
        return self.waves * self.in_flight

    def with_room_for(self, clients: int) -> "Layout":
        """Doubles the slots until they suffice. Dropping a client would void the accounting."""
        if clients <= self.devices * self.slots:
            return self
        return self._replace(waves=2 * self.waves, rows=2 * self.rows).with_room_for(clients)


class Slot(NamedTuple, Generic[Placed]):
    """A client's place on a device. A slot without a client has no rows and weight zero.

    Attributes:
      client: the client's id.
      weight: its share of the cohort's examples, or of its clients.
      start: its first row in the table.
      epoch_stop: the row after its first epoch.
      stop: the row after its last batch.
    """

    client: Placed
    weight: Placed
    start: Placed
    epoch_stop: Placed
    stop: Placed


class Plan(NamedTuple, Generic[Placed]):
    """One device's work in one round. On the host, each array has a first axis over the devices.

    Attributes:
      table: example indices of shape (rows, batch size), in which -1 is padding.
      slots: its slots, stacked.
      seed: the run's seed.
      round: the round, from 1.
      participation: the cohort's share of all the clients' examples.
      diagnose: whether to take the periodic diagnostics. It is set when the round starts.
      faulty: for each slot, whether its client is faulty; None without an attack.
    """

    table: Placed
    slots: Slot[Placed]
    seed: Placed
    round: Placed
    participation: Placed
    diagnose: Placed
    faulty: Placed | None = None


class Assignment(NamedTuple):
    """Who is in a cohort, and where.

    Attributes:
      clients: the ids.
      slots: the index of each among all the devices' slots.
      sizes: the number of examples of each, or 0 if it fails in this round.
    """

    clients: Int[np.ndarray, " cohort"]
    slots: Int[np.ndarray, " cohort"]
    sizes: Int[np.ndarray, " cohort"]


def poisson_bound(expected: int, num_clients: int) -> int:
    """A size that a cohort of independently sampled clients exceeds about once in 1,000 rounds."""
    deviation = math.sqrt(expected * (1 - expected / num_clients))
    return min(math.ceil(expected + 3.5 * deviation), num_clients)


def narrowed(batch_size: int, sizes: np.ndarray) -> int:
    """The widest of these clients' even batches, if that saves much padding; else `batch_size`.

    Both give every client the same batches.
    """
    widest = max(int(_even_widths(batch_size, sizes).max()), 1)
    return widest if widest <= (1 - _LEAST_SAVING) * batch_size else batch_size


def lay_out(
    sizes: np.ndarray, cohort_size: int, batching: Batching, hardware: Hardware, probe_rows: int = 0
) -> Layout:
    """Returns shapes that fit any cohort drawn from clients of these sizes.

    On a CPU a loop of unknown length costs nothing, and one program then serves all client sizes.
    """
    batch_size, epochs, max_steps, even = batching
    devices, most_in_flight, accelerator = hardware
    slots = -(-cohort_size // devices)
    waves = -(-slots // most_in_flight)
    in_flight = -(-slots // waves)
    batches = -(-sizes // batch_size)
    if max_steps and max_steps >= epochs * batches.max():
        max_steps = None
    steps = (epochs * batches).clip(max=max_steps)
    rows = probe_rows + int(np.sort(steps)[-waves * in_flight :].sum())

    fixed_steps = None
    if accelerator and steps.min() == steps.max() > 0:
        fixed_steps = (1, max_steps) if max_steps else (epochs, int(batches[0]))
    # For each client, the width of its short batches or 0, and how many of them it trains on.
    if even:
        short, count = _even_widths(batch_size, sizes) % batch_size, steps
        # Clients that train at once would wait for each other's loops.
        can_differ = in_flight == 1 and not fixed_steps
    else:
        short, count = sizes % batch_size, steps // np.maximum(batches, 1)
        # Loops of known length need the short batches to come at the same steps.
        can_differ = not fixed_steps or (not max_steps and bool(short.all()))
    saved = count[short > 0].sum() * (batch_size - short.max())
    worth_it = can_differ and saved >= _LEAST_SAVING * max(steps.sum() * batch_size, 1)
    widths = (batch_size, int(short.max())) if worth_it else (batch_size,)
    # Rounding up to a power of two lets the partitions of different seeds share a compilation.
    rows = 1 << int(rows).bit_length()
    layout = Layout(devices, waves, in_flight, rows, widths, probe_rows, fixed_steps)
    return layout._replace(max_steps=max_steps, even=even)


def _even_widths(batch_size: int, sizes: np.ndarray) -> np.ndarray:
    """For each client, the most examples that one of its even batches has."""
    return -(-sizes // np.maximum(-(-sizes // batch_size), 1))


def fill_slots(
    layout: Layout,
    clients: np.ndarray,
    batches: Sequence[np.ndarray],
    sizes: np.ndarray,
    probe: np.ndarray,
) -> tuple[np.ndarray, Slot[np.ndarray], np.ndarray]:
    """Returns the devices' tables and slots, and each client's index among all the slots."""
    table = np.full((layout.devices, layout.rows, layout.widths[0]), -1, np.int32)
    table[:, : len(probe)] = probe
    shape = layout.devices, layout.slots
    slots = Slot(*(np.zeros(shape, "f4" if name == "weight" else "i4") for name in Slot._fields))
    weights = sizes / max(sizes.sum(), 1)

    filled, end = np.zeros(layout.devices, int), np.full(layout.devices, len(probe))
    positions = np.zeros(len(clients), int)
    # The largest clients go first, each to the device that has the least work so far.
    for i in np.argsort(-sizes, kind="stable"):
        device = np.where(filled < layout.slots, end, np.inf).argmin()
        start, steps = end[device], len(batches[i])
        table[device, start : start + steps] = batches[i]
        first_epoch = min(steps, -(-sizes[i] // layout.widths[0]))
        values = Slot(clients[i], weights[i], start, start + first_epoch, start + steps)
        for field, value in zip(slots, values, strict=True):
            field[device, filled[device]] = value
        positions[i] = device * layout.slots + filled[device]
        filled[device] += 1
        end[device] += steps
    return table, slots, positions
