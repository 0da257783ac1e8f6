"""Makes a model from its name."""

from collections.abc import Callable
from typing import Any

import flax.linen as nn

from normfed import methods
from normfed.errors import look_up
from normfed.models.norms.base import Norm

# The factory of each value of `model.name`, those of plug-ins included.
MODELS: dict[str, Callable[..., nn.Module]] = methods.REGISTRY["model.name"]


def create(name: str, num_classes: int, norm: Norm, **options: Any) -> nn.Module:
    """Returns the model of that name. `options` are further arguments of its factory."""
    factory = look_up("model.name", name, MODELS)
    if _is_positional(name):
        return factory(num_classes, norm, **options)
    supplied = {"num_classes": num_classes, "norm": norm}
    taken = methods.signature(factory).parameters
    return factory(**{key: value for key, value in supplied.items() if key in taken}, **options)


def takes_norm(name: str) -> bool:
    """Whether `model.norm` decides anything in the model of that name."""
    return _is_positional(name) or "norm" in methods.signature(MODELS[name]).parameters


def _is_positional(name: str) -> bool:
    """A factory that is put straight into `MODELS` may call its two arguments anything."""
    parameters = list(methods.signature(MODELS[name]).parameters.values())[:2]
    required = [p.name for p in parameters if p.default is p.empty]
    return len(required) == 2 and set(required) != {"num_classes", "norm"}
