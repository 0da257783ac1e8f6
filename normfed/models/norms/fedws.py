from typing import Any

from normfed import linen
from normfed.config import methods
from normfed.models.norms.base import NormMethod
from normfed.models.norms.group import group

_OPTIONS: dict[str, Any] = {"rho": 0.001, "use_bias": False}


def fedws() -> NormMethod:
    """FedWS: weight standardization in front of group norm."""
    # The kernels are so small that a bias would drown the input. The group norm has its own bias.
    return group()._replace(
        conv=lambda *args, **kwargs: linen.StandardizedConv(*args, **kwargs | _OPTIONS),
        dense=lambda *args, **kwargs: linen.StandardizedDense(*args, **kwargs | _OPTIONS),
    )


methods.register("model.norm", "fedws", fedws)
