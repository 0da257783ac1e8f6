"""What the host learns of a round."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Bool, Float, Int

from normfed.adapters.variables import layer_name
from normfed.federated.monitoring.monitor import Measurements
from normfed.federated.parallel.plan import Assignment


class Report(NamedTuple):
    """What one round measured. Arrays have one entry for each client of the cohort.

    Attributes:
      clients: the ids.
      sizes: their numbers of examples, which are their weights; 0 for a client that failed, and
        for all if too few were left for the aggregator.
      losses: each one's mean training loss.
      finite: whether its loss and its trained model are finite.
      server_finite: whether the new global model is.
      diagnostics: by metric and layer name, an array, or a scalar if it describes the server.
    """

    clients: Int[np.ndarray, " cohort"]
    sizes: Int[np.ndarray, " cohort"]
    losses: Float[np.ndarray, " cohort"]
    finite: Bool[np.ndarray, " cohort"]
    server_finite: bool
    diagnostics: dict[str, dict[str, Float[np.ndarray, "*cohort"]]]

    @property
    def loss(self) -> float | None:
        """The weighted mean loss; None if the cohort had no examples."""
        return float(np.average(self.losses, weights=self.sizes)) if self.sizes.any() else None


def make_report(measured: Measurements, assignment: Assignment, diagnose: bool) -> Report:
    clients, slots, sizes = assignment
    taken = measured.every_round | (measured.periodic if diagnose else {})
    diagnostics = {
        metric: {
            layer_name(path): values[slots] if values.ndim else values
            for path, values in zip(by_layer.layers, np.transpose(by_layer.values), strict=True)
        }
        for metric, by_layer in taken.items()
    }
    losses, finite = np.take(measured.losses, slots), np.take(measured.finite, slots)
    return Report(clients, sizes, losses, finite, bool(measured.server_finite), diagnostics)
