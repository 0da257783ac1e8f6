"""What passes from a client to the server: how many bytes, and which methods cannot share it."""

import dataclasses
import math
from typing import Any

import jax
import jax.numpy as jnp
import optax

from normfed.adapters.base import Model
from normfed.adapters.variables import Statistics, Variables, pick, read_statistics, widen
from normfed.errors import InputError
from normfed.federated.algorithm import Algorithm
from normfed.federated.policies import Cohort, Policy
from normfed.federated.roles import Roles
from normfed.federated.transforms.base import plain_bits
from normfed.federated.upload import Upload


class ConflictError(InputError):
    """Two parts of an algorithm that cannot be combined. `parts` has their names in `Algorithm`."""

    def __init__(self, message: str, *parts: str) -> None:
        super().__init__(message)
        self.parts = parts


@dataclasses.dataclass(frozen=True)
class UploadSize:
    """The bits that one client sends in a round.

    Attributes:
      always: the update, the control, and the moments that the policy exchanges outside the upload.
      running: the running statistics, which are sent only in a round whose policy reads them.
    """

    always: int
    running: int

    def in_bytes(self, policy: Policy, round: int) -> int:
        return math.ceil((self.always + self.running * bool(policy.reads_running(round))) / 8)


def empty_upload(variables: Variables, algorithm: Algorithm, roles: Roles) -> Upload:
    """An upload of zeros, from which transforms and aggregators make their first states."""
    upload = Upload(
        update=widen(pick(variables, roles.uploaded_changes)),
        statistics=read_statistics(variables, roles.uploaded_layers),
        control=algorithm.correction.init(widen(pick(variables, roles.shared))),
    )
    return optax.tree.zeros_like(upload)


def upload_size(model: Model, algorithm: Algorithm, roles: Roles) -> UploadSize:
    """A client's number of examples is not counted, nor anything that only the simulator sees."""
    upload, layers, policy = _upload_shapes(model, algorithm, roles), model.layers, algorithm.policy
    count = algorithm.upload_transform.bits
    update = count(upload) if count else plain_bits(upload.update)
    moments = jax.eval_shape(
        lambda variables: read_statistics(variables, layers.momentum), model.shapes
    )
    one_pass = sum(_moment_bits({p: m}) * layers.reused.get(p, 1) for p, m in moments.items())
    # A joint step exchanges the moments in the forward pass, and their gradients in the backward.
    passes = _measurements(model, policy) + 2 * policy.joint_first_step
    always = update + plain_bits(upload.control) + passes * one_pass
    return UploadSize(always, _moment_bits(upload.statistics))


def stacked_bytes(model: Model, algorithm: Algorithm, roles: Roles) -> int:
    """The memory that one upload takes in the simulation, where it is never compressed."""
    return plain_bits(_upload_shapes(model, algorithm, roles)) // 8


def check(model: Model, algorithm: Algorithm, roles: Roles) -> None:
    """Raises a `ConflictError` if one method would undo or bypass another."""
    policy, attack = algorithm.policy, algorithm.attack
    if algorithm.guards_statistics and (policy.joint_first_step or _measurements(model, policy)):
        by_aggregator = algorithm.aggregator.needs_all_statistics or algorithm.aggregator.is_private
        part = "aggregator" if by_aggregator else "upload_transform"
        name = part.replace("_", " ")
        raise ConflictError(
            "This statistics policy exchanges statistics outside the clients' uploads, where the "
            f"{name} cannot reach them. Use a policy such as average, pooled or freeze. (If the "
            f"{name} is your own and only about the weights, set needs_all_statistics=False.)",
            *("policy", part),
        )
    reads_running = roles.uploaded_layers and policy.reads_running(1)
    if attack.changes_statistics and not attack.changes_weights and not reads_running:
        raise ConflictError(
            "The attack forges only running statistics, and the server reads none: the model "
            "has no batch norm, or the policy does not upload them. Attack the weights.",
            *("attack", "policy"),
        )
    if count_bits := algorithm.upload_transform.bits:  # It refuses an upload that it cannot shrink.
        count_bits(_upload_shapes(model, algorithm, roles))
    if algorithm.aggregator.is_private:
        _check_private(_upload_shapes(model, algorithm, roles), algorithm)


def _check_private(upload: Upload, algorithm: Algorithm) -> None:
    if jax.tree.leaves(upload.control):
        raise ConflictError(
            "The correction uploads a control variate, which would be neither clipped nor "
            "accounted for. Use fedprox, or no correction.",
            *("correction", "aggregator"),
        )
    if others := [key for key in upload.update if key[0] != "params"]:
        raise ConflictError(
            f"The model uploads {'/'.join(others[0])}, which is neither a weight nor a moment, and "
            "which clipping and noise would ruin. Use plain batch norm, or one such as layer.",
            *("model", "aggregator"),
        )
    if algorithm.attack.reads_honest:
        raise ConflictError(
            "This attack reads the honest uploads, so one client's data would move several "
            "uploads, and the guarantee would not hold. Use label_flip, nan or variance.",
            *("attack", "aggregator"),
        )


def _upload_shapes(model: Model, algorithm: Algorithm, roles: Roles) -> Upload:
    return jax.eval_shape(lambda variables: empty_upload(variables, algorithm, roles), model.shapes)


def _moment_bits(statistics: Statistics) -> int:
    return plain_bits([(each.mean, each.var) for each in statistics.values()])


def _measurements(model: Model, policy: Policy) -> int:
    """Traces the policy's `aggregate`, to count how often it asks the clients for more."""
    calls, momentum = [], model.layers.momentum

    def trace(variables: Variables) -> None:
        def measure(variables: Variables) -> Statistics:
            calls.append(True)
            return read_statistics(variables, momentum)

        def first_step(variables: Variables, state: Any) -> Statistics:
            calls.append(True)
            return clients

        previous = read_statistics(variables, momentum)
        clients = jax.tree.map(lambda x: x[None], previous)
        cohort = Cohort(
            jnp.int32(1), clients, previous, momentum, variables, variables, measure, first_step
        )
        policy.aggregate(cohort, policy.init(previous))

    jax.eval_shape(trace, model.shapes)
    return len(calls)
