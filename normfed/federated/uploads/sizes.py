"""The shapes of an upload, and the bytes that a client sends in a round."""

import dataclasses
import math

import jax
import optax

from normfed.adapters.base import Model
from normfed.adapters.variables import Statistics, Variables, pick, read_statistics, widen
from normfed.federated.algorithm import Algorithm
from normfed.federated.policies import Policy
from normfed.federated.roles import Roles
from normfed.federated.statistics import extra_passes
from normfed.federated.transforms.base import plain_bits
from normfed.federated.uploads.upload import Upload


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


def upload_shapes(model: Model, algorithm: Algorithm, roles: Roles) -> Upload:
    return jax.eval_shape(lambda variables: empty_upload(variables, algorithm, roles), model.shapes)


def upload_size(model: Model, algorithm: Algorithm, roles: Roles) -> UploadSize:
    """A client's number of examples is not counted, nor anything that only the simulator sees."""
    upload, layers, policy = upload_shapes(model, algorithm, roles), model.layers, algorithm.policy
    count = algorithm.upload_transform.bits
    update = count(upload) if count else plain_bits(upload.update)
    moments = jax.eval_shape(
        lambda variables: read_statistics(variables, layers.momentum), model.shapes
    )
    one_pass = sum(_moment_bits({p: m}) * layers.reused.get(p, 1) for p, m in moments.items())
    always = update + plain_bits(upload.control) + extra_passes(model, policy) * one_pass
    return UploadSize(always, _moment_bits(upload.statistics))


def stacked_bytes(model: Model, algorithm: Algorithm, roles: Roles) -> int:
    """The memory that one upload takes in the simulation, where it is never compressed."""
    return plain_bits(upload_shapes(model, algorithm, roles)) // 8


def _moment_bits(statistics: Statistics) -> int:
    return plain_bits([(each.mean, each.var) for each in statistics.values()])
