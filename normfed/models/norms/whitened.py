"""FedWon whose first convolution sees decorrelated patches. `ops.patch_whitening` says how."""

from collections.abc import Sequence
from typing import Any

import flax.linen as nn
import numpy as np

from normfed import linen
from normfed.config import methods
from normfed.models.norms.base import NormMethod
from normfed.models.norms.fedwon import fedwon
from normfed.ops.whitening import MOST_COLOURS


class _WhitenedConv(linen.WhitenedConv):
    """For a model that does not say which convolution is its first: the one that sees colours.

    Flax names unnamed layers after their class, so stored parameters hold this name.
    """

    @nn.nowrap
    def param(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "kernel":
            _, shape, _ = args
            if shape[-2] * self.feature_group_count > MOST_COLOURS:
                return linen.StandardizedConv.param(self, name, *args, **kwargs)
        return super().param(name, *args, **kwargs)


def _first_conv(
    features: int, kernel_size: int | Sequence[int], *args: Any, **kwargs: Any
) -> nn.Module:
    """A window of one step, as in a shortcut, has nothing to whiten but any colours."""
    cls = linen.WhitenedConv if np.prod(kernel_size) > 1 else _WhitenedConv
    return cls(features, kernel_size, *args, **kwargs)


def whitened() -> NormMethod:
    """FedWon, with a fixed whitening of the patches that the first convolution sees."""
    return fedwon()._replace(conv=_WhitenedConv, first_conv=_first_conv)


methods.register("model.norm", "whitened", whitened)
