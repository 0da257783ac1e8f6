"""What the host learns of a round. NumPy compares the clients, as it has nothing to compile."""

from typing import NamedTuple

import numpy as np
from jaxtyping import Array, Bool, Float, Int

from normfed import diagnostics
from normfed.adapters.variables import Path, layer_name
from normfed.federated.monitoring.monitor import Diagnostics, Measurements
from normfed.federated.parallel.plan import Assignment
from normfed.federated.statistics import Joined
from normfed.ops import Moments

_Table = dict[str, dict[Path, Array]]  # By metric and layer.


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


@np.errstate(all="ignore")  # A client that has diverged is reported as not finite.
def make_report(measured: Measurements, assignment: Assignment, diagnose: bool) -> Report:
    clients, slots, sizes = assignment
    observed, weights = measured.clients.unpack(), measured.weights
    taken = _table(observed.weights | measured.uploads | (observed.steps if diagnose else {}))
    for name in ("weight", "update") if observed.weights else ():
        norms = taken[f"{name}_norm"]
        taken[f"{name}_share"] = {path: diagnostics.share(norms[path], weights) for path in norms}
    if diagnose and observed.outputs:
        taken |= _covariate_shifts(observed.outputs, weights) | _gaps(measured.statistics)
    named = {
        metric: {
            layer_name(path): np.take(x, slots) if x.ndim else np.asarray(x)[()]
            for path, x in by_layer.items()
        }
        for metric, by_layer in sorted(taken.items())
    }
    losses, finite = np.take(observed.loss, slots), np.take(observed.finite, slots)
    return Report(clients, sizes, losses, finite, bool(measured.server_finite), named)


def _table(taken: Diagnostics) -> _Table:
    return {name: dict(zip(x.layers, x.values.T, strict=True)) for name, x in taken.items()}


def _covariate_shifts(outputs: Joined, weights: Array) -> _Table:
    table: _Table = {}
    for path, both in outputs.by_layer().items():
        for i, batch in enumerate(("probe", "own")):
            shifts = diagnostics.covariate_shift(Moments(*(x[:, i] for x in both)), weights)
            for moment, shift in zip(("mean", "std"), shifts, strict=True):
                table.setdefault(f"{batch}_{moment}_shift", {})[path] = shift
    return table


def _gaps(statistics: dict[Path, tuple[Moments, Moments]]) -> _Table:
    table: _Table = {}
    for path, pair in statistics.items():
        for moment, gap in zip(("mean", "std"), diagnostics.statistics_gap(*pair), strict=True):
            table.setdefault(f"statistics_{moment}_gap", {})[path] = gap
    return table
