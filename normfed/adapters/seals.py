"""Makes `nnx.update` refuse a swapped model's variables to a module that lacks the swap.

That function takes any array, even one for which the module has no place, but raises for a dict.
So the variables of each swapped layer include a dict, which only a layer with its seal can take.
The seal holds no variable, and so takes no part in training or in the model's own transforms.
"""

import numpy as np
from flax import nnx

_PREFIX, _ENTRY = "needs_replace_norms_with_", "unused"


class _Seal(nnx.Module):
    def __setattr__(self, name: str, value: object) -> None:
        if name != _ENTRY:
            super().__setattr__(name, value)


def add(layer: nnx.Module, norm: str) -> None:
    """Seals a layer of this norm. Flax's error names the attribute, and so the cure."""
    setattr(layer, f"{_PREFIX}{norm}", _Seal())


def entries(module: nnx.Module) -> dict[tuple, np.ndarray]:
    """What the module's variables get for its seals, by path."""
    modules = nnx.iter_modules(module, graph=True)
    paths = [path for path, each in modules if isinstance(each, _Seal)]
    return {(*path, _ENTRY): np.zeros((), np.float32) for path in paths}


def is_seal(path: tuple) -> bool:
    return any(str(part).startswith(_PREFIX) for part in path)
