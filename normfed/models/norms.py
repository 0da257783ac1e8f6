"""The values of `model.norm`: what each puts in and after a model's hidden layers."""

import dataclasses
from typing import Any

import flax.linen as nn
import jax

from normfed import linen, ops
from normfed.errors import InputError, choose

NORMS = {
    "none": "no normalization",
    "batch": "batch norm",
    "batch_fixed": "batch norm without scale, bias or running statistics",
    "batch_renorm": "batch renormalization",
    "layer": "layer norm over all of an example",
    "instance": "instance norm; left out after dense layers and on 1x1 maps",
    "group": "group norm",
    "rms": "RMS norm over all of an example",
    "feature": "only the classifier's input is normalized",
    "fedwon": "weight standardization without an activation norm",
    "fedws": "weight standardization in front of group norm",
}

# The norms that standardize weights, with their layers' options. FedWS's kernels are so small that
# a bias would drown the input in the group norm, which has a bias of its own.
_STANDARDIZED: dict[str, dict[str, Any]] = {
    "fedwon": {"rho": None},
    "fedws": {"rho": 0.001, "use_bias": False},
}


class FixedBatchNorm(nn.Module):
    """Normalizes with the batch's own moments, in training and in testing alike."""

    epsilon: float = 1e-5
    mixes_examples = True  # so the federated adapter passes the mask of real examples

    def __call__(self, x: jax.Array, *, mask: jax.Array | None = None) -> jax.Array:
        return ops.batch_norm(x, mask=mask, epsilon=self.epsilon)[0]


@dataclasses.dataclass(frozen=True)
class Norm:
    """A choice of norm. Its methods make layers inside a model's compact `__call__`.

    Models name every layer, because Flax derives initial values from the name: one seed then
    gives the same kernels whatever the norm.

    Attributes:
      kind: a key of `NORMS`.
      momentum: the share of the running statistics that a batch-norm step keeps.
      epsilon: added to the variance.
      num_groups: group norm's groups in every layer; None for the model's own choice.
    """

    kind: str = "none"
    momentum: float = 0.9
    epsilon: float = 1e-5
    num_groups: int | None = None

    def __post_init__(self) -> None:
        choose("model.norm", self.kind, NORMS)

    def conv(self, *args: Any, **kwargs: Any) -> nn.Conv:
        """A convolution that the norm follows."""
        if self.kind in _STANDARDIZED:
            return linen.StandardizedConv(*args, **kwargs | _STANDARDIZED[self.kind])
        return nn.Conv(*args, **kwargs)

    def dense(self, *args: Any, **kwargs: Any) -> nn.Dense:
        """A dense layer that the norm follows."""
        if self.kind in _STANDARDIZED:
            return linen.StandardizedDense(*args, **kwargs | _STANDARDIZED[self.kind])
        return nn.Dense(*args, **kwargs)

    def __call__(self, x: jax.Array, train: bool, *, groups: int, name: str) -> jax.Array:
        """Normalizes a hidden layer's output. `groups` is the model's choice for this layer."""
        common: dict[str, Any] = {"epsilon": self.epsilon, "name": name}
        example_axes = tuple(range(1, x.ndim))
        match self.kind:
            case "batch":
                return linen.BatchNorm(not train, momentum=self.momentum, **common)(x)
            case "batch_renorm":
                return linen.BatchRenorm(not train, momentum=self.momentum, **common)(x)
            case "batch_fixed":
                return FixedBatchNorm(**common)(x)
            case "layer":
                return linen.LayerNorm(reduction_axes=example_axes, **common)(x)
            case "rms":
                return linen.RMSNorm(reduction_axes=example_axes, **common)(x)
            case "instance" if any(size > 1 for size in x.shape[1:-1]):
                return linen.InstanceNorm(**common)(x)
            case "group" | "fedws":
                groups = self.num_groups or groups
                if x.shape[-1] % groups:
                    raise InputError(
                        f"model.num_groups={groups} does not divide the {x.shape[-1]} channels of "
                        f"{name}. Choose a divisor, or leave it unset for the model's own groups."
                    )
                return linen.GroupNorm(groups, **common)(x)
        return x

    def features(self, x: jax.Array) -> jax.Array:
        """Normalizes the classifier's input."""
        if self.kind == "feature":
            return linen.FeatureNorm(self.epsilon, name="feature_norm")(x)
        return x
