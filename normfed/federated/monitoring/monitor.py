"""Takes a round's measurements on the devices. `report.py` compares the clients' on the host.

It is the simulator's view, so it also reads what a real server could not, such as a client's
private variables.
"""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jaxtyping import Array, Bool, Float

from normfed import diagnostics
from normfed.adapters.variables import (
    Path,
    Variables,
    cast_like,
    of_layer,
    pick,
    read_statistics,
    widen,
    write_statistics,
)
from normfed.federated.client import Progress, whole_model
from normfed.federated.inputs import Client, RoundInputs, received_variables
from normfed.federated.monitoring import step_monitor
from normfed.federated.parallel.cohort import CohortOutput
from normfed.federated.parallel.devices import DEVICE_AXIS
from normfed.federated.parallel.packing import Packed, pack
from normfed.federated.state import ServerState
from normfed.federated.statistics import Joined, over_rows, true_statistics, used_in_inference
from normfed.federated.uploads import faults
from normfed.ops import Moments


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class ByLayer:
    """One value for each layer, on the last axis."""

    layers: tuple[Path, ...] = dataclasses.field(metadata={"static": True})
    values: Float[Array, "*slots layers"]


Diagnostics = dict[str, ByLayer]  # By metric.


class Observation(NamedTuple):
    """What is measured on one client after its local training.

    Attributes:
      loss: its mean training loss.
      finite: whether that and its model are finite.
      weights: the norms of its weights.
      steps: the diagnostics of its steps.
      outputs: the moments of each layer's output, on the probe batch and then on its own data.
    """

    loss: Float[Array, ""]
    finite: Bool[Array, ""]
    weights: Diagnostics
    steps: Diagnostics
    outputs: Joined | None


class Measurements(NamedTuple):
    """A round's measurements. Those of clients have a first axis over all the devices' slots.

    Attributes:
      clients: what was measured on each. `steps` and `outputs` are valid only if the plan asked for
        the periodic diagnostics.
      weights: the weight of each.
      uploads: how far each one's upload lies from the honest ones, if there is an attack.
      server_finite: whether the new global model is finite.
      statistics: each batch norm's global and true statistics, which are periodic too.
    """

    clients: Packed[Observation]
    weights: Float[Array, " slots"]
    uploads: Diagnostics
    server_finite: Bool[Array, ""]
    statistics: dict[Path, tuple[Moments, Moments]]


def observe_client(inputs: RoundInputs, client: Client, trained: Progress) -> Observation:
    loss = trained.loss / jnp.maximum(trained.examples, 1)
    finite = _all_finite(inputs, trained.variables) & jnp.isfinite(loss)
    return Observation(
        loss=loss,
        finite=finite | (client.slot.weight == 0),
        weights=_weight_norms(inputs, client, trained),
        steps=_by_metric(step_monitor.results(trained.step_sums)),
        outputs=_output_moments(inputs, client, trained) if _can_probe(inputs) else None,
    )


def observe_cohort(
    inputs: RoundInputs, cohort: CohortOutput[Observation], server: ServerState
) -> Packed[Measurements]:
    uploads: Diagnostics = {}
    for distances in faults.distances(inputs, cohort):
        uploads |= _by_metric(distances)
    finite = _all_finite(inputs, server.variables)
    statistics = _global_and_true(inputs, cohort, server) if _can_probe(inputs) else {}
    return pack(Measurements(cohort.observations, cohort.weights, uploads, finite, statistics))


def _can_probe(inputs: RoundInputs) -> bool:
    return inputs.layout.can_diagnose and inputs.layout.probe_rows > 0


def _weight_norms(inputs: RoundInputs, client: Client, trained: Progress) -> Diagnostics:
    keys = [key for key in inputs.roles.trainable if key in inputs.server.initial]
    received = widen(pick(received_variables(inputs, client), keys))
    initial = widen(pick(inputs.server.initial, keys))
    norms = {
        path: diagnostics.weight_norms(
            trained=of_layer(pick(trained.variables, keys), "params", path),
            received=of_layer(received, "params", path),
            initial=of_layer(initial, "params", path),
            learning_rate=inputs.learning_rate,
        )
        for path in inputs.roles.trained_layers(inputs.model.layers.weights)
    }
    return _by_metric(norms)


def _output_moments(inputs: RoundInputs, client: Client, trained: Progress) -> Joined:
    slot, variables = client.slot, whole_model(inputs, client, trained.variables)
    used = used_in_inference(inputs, client, variables, trained.examples)
    variables = write_statistics(variables, used)
    # One loop over the probe batch and the client's own data compiles the model only once. In a
    # round without the periodic diagnostics, both have no rows.
    owners = jnp.stack([-1, slot.client])
    starts = jnp.stack([0, slot.start])
    stops = jnp.stack([inputs.layout.probe_rows, slot.epoch_stop])
    stops = jnp.where(inputs.plan.diagnose & (slot.weight > 0), stops, starts)
    return lax.map(
        lambda rows: over_rows(inputs, "outputs", variables, rows), (owners, starts, stops)
    )


def _global_and_true(
    inputs: RoundInputs, cohort: CohortOutput[Observation], server: ServerState
) -> dict[Path, tuple[Moments, Moments]]:
    """Private variables have no global value, so the cohort's weighted mean stands in for them."""
    roles, paths = inputs.roles, inputs.model.layers.momentum
    if not paths:
        return {}
    keys = [key for key in roles.private if key in server.variables]
    sums = jax.tree.map(
        lambda x: jnp.tensordot(inputs.plan.slots.weight, x, 1, precision="highest"),
        pick(cohort.states.variables, keys),
    )
    variables = server.variables | cast_like(lax.psum(sums, DEVICE_AXIS), server.variables)

    aggregated = read_statistics(variables, paths)
    true = true_statistics(inputs, variables, inputs.plan.diagnose)
    return {path: (aggregated[path], true[path]) for path in paths}


def _all_finite(inputs: RoundInputs, variables: Variables) -> Array:
    """Frozen variables are left out: a constant such as an attention mask may hold infinities."""
    changing = pick(variables, [key for key in inputs.roles.changing if key in variables])
    return jnp.isfinite(optax.tree.sum(widen(changing)))


def _by_metric(layers: dict[Path, dict[str, Array]]) -> Diagnostics:
    return {
        metric: ByLayer(tuple(layers), jnp.stack([each[metric] for each in layers.values()], -1))
        for metric in next(iter(layers.values()), {})
    }
