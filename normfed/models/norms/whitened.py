"""FedWon whose first convolution sees decorrelated patches. `ops.patch_whitening` says how."""

from typing import Any

import flax.linen as nn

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
        if name == "kernel" and not self._whitens(args[1]):
            return linen.StandardizedConv.param(self, name, *args, **kwargs)
        return super().param(name, *args, **kwargs)

    @nn.nowrap
    def _whitens(self, kernel_shape: tuple[int, ...]) -> bool:
        return kernel_shape[-2] * self.feature_group_count <= MOST_COLOURS


class _FirstConv(_WhitenedConv):
    """It reads the input. A shortcut of one step on many channels has nothing to whiten."""

    @nn.nowrap
    def _whitens(self, kernel_shape: tuple[int, ...]) -> bool:
        return max(kernel_shape[:-2]) > 1 or super()._whitens(kernel_shape)


def whitened() -> NormMethod:
    """FedWon, with a fixed whitening of the patches that the first convolution sees."""
    return fedwon()._replace(conv=_WhitenedConv, first_conv=_FirstConv)


methods.register("model.norm", "whitened", whitened)
