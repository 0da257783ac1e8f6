"""Takes the diagnostics of a round: first for each client, then across the cohort."""

import dataclasses
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from normfed import diagnostics
from normfed.federated.client import Client, Progress
from normfed.federated.variables import Path, Statistics, of_layer


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByLayer:
    """One value for each layer, on the last axis. One array leaves a device faster than many."""

    layers: tuple[Path, ...] = dataclasses.field(metadata={"static": True})
    values: Any


Diagnostics = dict[str, ByLayer]


class ClientMeasurements(NamedTuple):
    """`always` is taken in every round, the rest only in one that diagnoses."""

    always: Diagnostics
    steps: Diagnostics
    outputs: Statistics  # on the probe batch and on the client's own data, stacked


def measure_client(client: Client, progress: Progress, probe_rows: int) -> ClientMeasurements:
    reader, slot = client.reader, client.slot
    norms = {
        path: diagnostics.weight_norms(
            trained=of_layer(progress.variables, "params", path),
            received=of_layer(client.received, "params", path),
            initial=of_layer(client.server.initial, "params", path),
            learning_rate=client.learning_rate,
        )
        for path in reader.model.layers.weights
    }
    steps = _by_metric(progress.terms)
    if steps:  # the growth terms add up over a round; the cosine is a mean
        count = jnp.maximum(progress.measured, 1)
        steps["gradient_cosine"] = jax.tree.map(lambda x: x / count, steps["gradient_cosine"])
    if not probe_rows:
        return ClientMeasurements(_by_metric(norms), steps, {})

    # One loop over both sets of rows compiles the model once. It has no rows in most rounds.
    owners = jnp.stack([-1, slot.client])
    starts = jnp.stack([0, slot.start])
    stops = jnp.stack([probe_rows, slot.epoch_stop])
    stops = jnp.where(reader.plan.diagnose & (slot.weight > 0), stops, starts)
    outputs = lax.map(
        lambda rows: reader.measure("outputs", progress.variables, *rows), (owners, starts, stops)
    )
    return ClientMeasurements(_by_metric(norms), steps, outputs)


def measure_cohort(
    clients: ClientMeasurements, weights: jax.Array, aggregated: Statistics, true: Statistics
) -> tuple[Diagnostics, Diagnostics]:
    """Returns what is valid in every round, and what is only in one that diagnoses."""
    always = dict(clients.always)
    if always:
        share = jax.vmap(diagnostics.share, (1, None), 1)
        for name in ("weight", "update"):
            always[f"{name}_share"] = jax.tree.map(
                lambda x: share(x, weights), always[f"{name}_norm"]
            )

    shifts = {}
    for path, both in clients.outputs.items():
        means, deviations = jax.vmap(diagnostics.covariate_shift, (1, None))(both, weights)
        shifts[path] = {
            "probe_mean_shift": means[0],
            "probe_std_shift": deviations[0],
            "own_mean_shift": means[1],
            "own_std_shift": deviations[1],
        }
    gaps = {}
    for path in true:
        mean, deviation = diagnostics.statistics_gap(aggregated[path], true[path])
        gaps[path] = {"statistics_mean_gap": mean, "statistics_std_gap": deviation}
    return always, clients.steps | _by_metric(shifts) | _by_metric(gaps)


def _by_metric(layers: dict[Path, dict[str, jax.Array]]) -> Diagnostics:
    return {
        metric: ByLayer(tuple(layers), jnp.stack([each[metric] for each in layers.values()], -1))
        for metric in next(iter(layers.values()), {})
    }
