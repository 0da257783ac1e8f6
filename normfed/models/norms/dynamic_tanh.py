from typing import Annotated

import flax.linen as nn

from normfed import linen
from normfed.config import methods
from normfed.errors import InputError
from normfed.models.norms.base import NormMethod, Site


def dynamic_tanh(
    dynamic_tanh_alpha: Annotated[float | None, methods.Range(0)] = None,
) -> NormMethod:
    """Dynamic tanh: squashes each value, and takes no statistics.

    Args:
      dynamic_tanh_alpha: the value from which dynamic tanh learns the factor on its input; by
        default 0.5 on sequences and 1 elsewhere.
    """
    if dynamic_tanh_alpha == 0:
        raise InputError("model.dynamic_tanh_alpha=0 would erase every layer's output. Raise it.")

    def make_layer(site: Site) -> nn.Module:
        # The published 0.5 is for transformers, whose residual path goes around the norms. Without
        # such a path it halves the signal at every layer, and training stalls.
        default = 0.5 if len(site.shape) == 3 else 1.0
        return linen.DynamicTanh(dynamic_tanh_alpha or default, name=site.name)

    return NormMethod(make_layer, settings=(), sequences="apart")


methods.register("model.norm", "dynamic_tanh", dynamic_tanh)
