"""Makes a model from its name."""

from typing import Any

import flax.linen as nn

from normfed import methods
from normfed.errors import look_up
from normfed.models.norms.base import Norm


def create(name: str, num_classes: int, norm: Norm, **options: Any) -> nn.Module:
    """Returns the model of that name. `options` are further arguments of its factory."""
    factory = look_up("model.name", name, methods.REGISTRY["model.name"])
    supplied = {"num_classes": num_classes, "norm": norm}
    taken = methods.signature(factory).parameters
    return factory(**{key: value for key, value in supplied.items() if key in taken}, **options)
