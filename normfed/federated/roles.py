"""Says once, for each variable of a model, who changes it and whether it leaves the client."""

import dataclasses

import jax
import jax.numpy as jnp

from normfed.errors import InputError
from normfed.federated.layers import Layers
from normfed.federated.policies import Policy
from normfed.federated.variables import LEARNED, Path, Variables


@dataclasses.dataclass(frozen=True)
class Roles:
    """The keys of the variables by role. The first four groups hold every variable exactly once.

    Attributes:
      shared: parameters that clients train, and that the server optimizer then steps.
      statistics: running statistics, which clients update and the policy aggregates.
      private: what each client keeps to itself: parameters, running statistics, or values that the
        policy adds.
      frozen: what never changes, such as constants and the statistics of a frozen batch norm.
      trainable: all that the client optimizer steps: the shared and the private parameters.
      revealed: private variables that are uploaded all the same, because the policy has an
        `aggregate` of its own, which may read them. The server never sends them back.
    """

    shared: tuple[Path, ...]
    statistics: tuple[Path, ...]
    private: tuple[Path, ...]
    frozen: tuple[Path, ...]
    trainable: tuple[Path, ...]
    revealed: tuple[Path, ...]

    @property
    def uploaded_layers(self) -> tuple[Path, ...]:
        """The batch norms whose running mean and variance are uploaded."""
        keys = self.statistics + self.revealed
        return tuple(dict.fromkeys(key[1:-1] for key in keys if _is_moment(key)))

    @property
    def uploaded_changes(self) -> tuple[Path, ...]:
        """The variables whose change is uploaded: the shared parameters, and any others that are
        no mean or variance, such as batch renormalization's count of steps."""
        keys = self.shared + self.statistics + self.revealed
        return tuple(key for key in keys if not _is_moment(key))


def assign_roles(shapes: Variables, layers: Layers, policy: Policy) -> Roles:
    """Works out the roles from the shapes of a model's variables."""
    private = tuple(jax.eval_shape(lambda variables: policy.private(variables, layers), shapes))
    for key in private:
        if key not in shapes and not _is_learned(key, shapes, layers):
            raise InputError(
                f"The policy keeps {key!r} private. That must be the key of one of the model's "
                "variables, or (LEARNED, *path, name) with the path of a batch norm and a name "
                "that this layer does not have."
            )
    parameters = [key for key in shapes if key[0] == "params" and _is_floating(shapes[key])]
    running = [key for key in shapes if key[0] == "batch_stats" and key[1:-1] in layers.momentum]
    changing = parameters + running
    return Roles(
        shared=tuple(key for key in parameters if key not in private),
        statistics=tuple(key for key in running if key not in private),
        private=private,
        frozen=tuple(key for key in shapes if key not in changing and key not in private),
        trainable=(*parameters, *(key for key in private if key[0] == LEARNED)),
        revealed=tuple(key for key in changing if key in private and policy.has_own_aggregate),
    )


def _is_learned(key: Path, shapes: Variables, layers: Layers) -> bool:
    is_free = isinstance(key, tuple) and ("params", *key[1:]) not in shapes
    return is_free and key[0] == LEARNED and key[1:-1] in layers.momentum


def _is_moment(key: Path) -> bool:
    return key[0] == "batch_stats" and key[-1] in ("mean", "var")


def _is_floating(variable: jax.Array) -> bool:
    return all(jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in jax.tree.leaves(variable))
