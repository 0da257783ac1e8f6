"""Lays a cohort's batches out over the devices, in shapes that are the same every round.

Each device gets one table of batches, its clients' rows end to end, and loops only over the rows
that are there. So a large client costs the others no padding.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

_WORTH_A_SHAPE = 0.15  # the share of the work that a second batch shape must save to be compiled


class Layout(NamedTuple):
    """The static shapes of a round.

    Attributes:
      devices: how many there are.
      waves: how many groups of clients a device trains, one after the other.
      in_flight: how many clients a group has; they are vectorized.
      rows: the length of a device's table.
      widths: the batch size, and a smaller one for the last batches if they are all short.
      probe_rows: the rows at the head of the table that hold the probe batch. Without any, the
        diagnostics that need passes over data are not compiled.
    """

    devices: int
    waves: int
    in_flight: int
    rows: int
    widths: tuple[int, ...]
    probe_rows: int

    @property
    def slots(self) -> int:
        return self.waves * self.in_flight


class Slot(NamedTuple):
    """A client's place on a device. An empty slot has no rows and weight zero.

    Attributes:
      client: the client's id.
      weight: its share of the cohort's examples.
      start: its first row in the table.
      epoch_stop: the end of its first epoch.
      stop: the end of its rows.
    """

    client: Any
    weight: Any
    start: Any
    epoch_stop: Any
    stop: Any


class Plan(NamedTuple):
    """One device's work in one round.

    Attributes:
      table: (rows, batch size) example indices; -1 is padding.
      slots: its clients.
      seed: the run's seed.
      round: the round, from 1.
      participation: the cohort's share of all the clients' examples.
      diagnose: whether to take the costly measurements.
    """

    table: Any
    slots: Slot
    seed: Any
    round: Any
    participation: Any
    diagnose: Any


def lay_out(
    sizes: np.ndarray,
    *,
    cohort_size: int,
    batch_size: int,
    epochs: int,
    probe_rows: int,
    devices: int,
    most_in_flight: int,
) -> Layout:
    """Returns shapes that fit any cohort drawn from clients of these sizes."""
    slots = -(-cohort_size // devices)
    waves = -(-slots // most_in_flight)
    in_flight = -(-slots // waves)
    batches = -(-sizes // batch_size)
    rows = probe_rows + epochs * int(np.sort(batches)[-waves * in_flight :].sum())

    remainders = sizes % batch_size
    short = int(remainders.max())
    saved = np.count_nonzero(remainders) * (batch_size - short) / max(batches.sum() * batch_size, 1)
    widths = (batch_size, short) if saved >= _WORTH_A_SHAPE else (batch_size,)
    # A power of two, so that the partitions of different seeds share a compilation.
    return Layout(devices, waves, in_flight, 1 << rows.bit_length(), widths, probe_rows)


def place(
    layout: Layout,
    clients: np.ndarray,
    batches: Sequence[np.ndarray],
    epochs: int,
    probe: np.ndarray,
) -> tuple[np.ndarray, Slot, np.ndarray]:
    """Returns the devices' tables and slots, and each client's index among all the slots."""
    table = np.full((layout.devices, layout.rows, layout.widths[0]), -1, np.int32)
    table[:, : len(probe)] = probe
    shape = layout.devices, layout.slots
    slots = Slot(*(np.zeros(shape, "f4" if name == "weight" else "i4") for name in Slot._fields))
    sizes = np.array([np.count_nonzero(rows >= 0) for rows in batches])
    weights = sizes / max(sizes.sum(), 1)

    filled, end = np.zeros(layout.devices, int), np.full(layout.devices, len(probe))
    positions = np.zeros(len(clients), int)
    for i in np.argsort(-sizes, kind="stable"):  # the largest first, each to the idlest device
        device = np.where(filled < layout.slots, end, np.inf).argmin()
        start, steps = end[device], len(batches[i])
        table[device, start : start + steps] = batches[i]
        values = Slot(clients[i], weights[i], start, start + steps // epochs, start + steps)
        for field, value in zip(slots, values, strict=True):
            field[device, filled[device]] = value
        positions[i] = device * layout.slots + filled[device]
        filled[device] += 1
        end[device] += steps
    return table, slots, positions
