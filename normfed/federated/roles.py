"""Says once, for each variable of a model, who changes it and whether it leaves the client."""

import dataclasses
from collections.abc import Iterable

import jax
import jax.numpy as jnp

from normfed.adapters.layers import Layers
from normfed.adapters.selection import choose_keys, terms_of
from normfed.adapters.variables import LEARNED, Path, Shapes, Variables, layer_name
from normfed.errors import InputError
from normfed.federated.algorithm import Algorithm
from normfed.federated.policies import Policy


@dataclasses.dataclass(frozen=True)
class Roles:
    """The keys of the variables by role. The first four groups hold every variable exactly once.

    Attributes:
      shared: parameters that clients train, and that the server optimizer then steps.
      statistics: running statistics, which clients update and the policy aggregates.
      private: what each client keeps to itself: parameters, running statistics, or values that the
        policy adds.
      frozen: what never changes, such as constants, the parameters that are not trained and
        the statistics of a frozen batch norm.
      trainable: all that the client optimizer steps: the shared and the private parameters.
    """

    shared: tuple[Path, ...]
    statistics: tuple[Path, ...]
    private: tuple[Path, ...]
    frozen: tuple[Path, ...]
    trainable: tuple[Path, ...]

    @property
    def changing(self) -> tuple[Path, ...]:
        """All the variables but the frozen ones."""
        return self.shared + self.statistics + self.private

    @property
    def uploaded_layers(self) -> tuple[Path, ...]:
        """The batch norms whose running mean and variance are uploaded."""
        return tuple(dict.fromkeys(key[1:-1] for key in self.statistics if _is_moment(key)))

    @property
    def uploaded_changes(self) -> tuple[Path, ...]:
        """The variables whose change is uploaded: the shared parameters, and any others that are
        no mean or variance, such as batch renormalization's count of steps."""
        return tuple(key for key in self.shared + self.statistics if not _is_moment(key))

    def trained_layers(self, paths: Iterable[Path]) -> tuple[Path, ...]:
        """Those of these layers that have a trainable parameter."""
        owners = {key[1:-1] for key in self.trainable}
        return tuple(path for path in paths if path in owners)


def assign_roles(shapes: Variables | Shapes, layers: Layers, algorithm: Algorithm) -> Roles:
    """Works out the roles from the shapes of a model's variables."""
    parameters = [key for key in shapes if key[0] == "params" and _is_floating(shapes[key])]
    if terms_of(algorithm.trainable):
        chosen = choose_keys("model.trainable", algorithm.trainable, parameters, layers)
        parameters = [key for key in parameters if key in chosen]
    running = [key for key in shapes if key[0] == "batch_stats" and key[1:-1] in layers.momentum]
    running += layers.iterated
    changing = parameters + running

    by_policy = _kept_by_policy(shapes, layers, algorithm.policy)
    # A frozen parameter is the same on every client, so none needs a copy of it.
    kept = [key for key in by_policy if key[0] != "params" or key in parameters]
    if by_policy and not kept:
        raise InputError(
            "The statistics policy keeps only parameters private that model.trainable freezes, so "
            "it would have no effect. Train them too, or use the policy average."
        )
    chosen = choose_keys("model.private", algorithm.private, changing, layers)
    added = [key for key in changing if (algorithm.local or key in chosen) and key not in kept]
    _check_statistics_stay_shared(added, algorithm.policy)
    private = (*kept, *added)
    return Roles(
        shared=tuple(key for key in parameters if key not in private),
        statistics=tuple(key for key in running if key not in private),
        private=private,
        frozen=tuple(key for key in shapes if key not in changing and key not in private),
        trainable=(*parameters, *(key for key in private if key[0] == LEARNED)),
    )


def _kept_by_policy(shapes: Variables | Shapes, layers: Layers, policy: Policy) -> tuple[Path, ...]:
    private = tuple(jax.eval_shape(lambda variables: policy.private(variables, layers), shapes))
    for key in private:
        if key not in shapes and not _is_learned(key, shapes, layers):
            raise InputError(
                f"The policy keeps {key!r} private. That must be the key of one of the model's "
                "variables, or (LEARNED, *path, name) with the path of a batch norm and a name "
                "that this layer does not have."
            )
    return private


def _check_statistics_stay_shared(private: list[Path], policy: Policy) -> None:
    for key in filter(_is_moment, private):
        layer = layer_name(key[1:-1])
        if policy.has_own_aggregate or policy.changes_training:
            raise InputError(
                f"model.private keeps the running statistics of {layer} with each client, but the "
                "statistics policy shares them. Use the policy average, or name only the "
                f"parameters, as in {layer}/scale,{layer}/bias."
            )
        if not {(*key[:-1], "mean"), (*key[:-1], "var")} <= set(private):
            raise InputError(f"model.private must name both the mean and the var of {layer}.")


def _is_learned(key: Path, shapes: Variables | Shapes, layers: Layers) -> bool:
    is_free = isinstance(key, tuple) and ("params", *key[1:]) not in shapes
    return is_free and key[0] == LEARNED and key[1:-1] in layers.momentum


def _is_moment(key: Path) -> bool:
    return key[0] == "batch_stats" and key[-1] in ("mean", "var")


def _is_floating(variable: jax.Array | jax.ShapeDtypeStruct) -> bool:
    return all(jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in jax.tree.leaves(variable))
