"""The module that runs in the place of a convolution or a dense layer which a norm changes."""

import dataclasses
from collections.abc import Callable, Mapping

import flax.linen as nn
import jax
from flax import nnx

from normfed import models
from normfed.adapters import kinds
from normfed.adapters.swaps.plan import Plan
from normfed.adapters.variables import Path


@dataclasses.dataclass(frozen=True, eq=False)
class Remade:
    """A weight layer as a swap makes it anew.

    Attributes:
      make: its Linen class, or a norm's factory for it.
      arguments: the old layer's, under Linen's names.
      norm: the norm that changes it.
      features: the norm of its input, if it is the classifier and that has one.
    """

    make: Callable[..., nn.Module]
    arguments: Mapping[str, object]
    norm: models.Norm
    features: models.Norm | None

    @property
    def name(self) -> str:
        """The new layer, in the log."""
        return "the same on normalized features" if self.features else "its own form"


class WeightStandIn(nn.Module):
    """Applies the new layer. Its variables are this module's own, and so keep their path."""

    remade: Remade
    is_transparent = True

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        features, layer = self.remade.features, self.remade.make(**self.remade.arguments)
        x = features.features(x, train) if features else x
        nn.share_scope(self, layer)
        return layer(x)


def remake(plan: Plan, path: Path, old: nn.Module | nnx.Module) -> Remade | None:
    """What the plan makes of the layer at this path, if anything."""
    features = plan.default if path == plan.head else None
    norm = plan.layers.get(path, features)
    if norm is None or not kinds.is_stock_layer(old):
        return None
    cls = nn.Conv if kinds.is_convolution(old) else nn.Dense
    make: Callable[..., nn.Module] = cls
    if path in plan.layers:
        make = (
            norm.dense if cls is nn.Dense else norm.first_conv if path in plan.first else norm.conv
        )
    names = {field.name for field in dataclasses.fields(cls)} - {"parent", "name"}
    arguments = {name: getattr(old, name) for name in names if hasattr(old, name)}
    if isinstance(old, nnx.Conv | nnx.Linear):
        arguments["features"] = old.out_features
        del arguments["promote_dtype"]  # It is NNX's default, and Linen has its own.
    return Remade(make, arguments, norm, features)
