"""Small convolutional networks for signals and for volumes."""

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from normfed.config import methods
from normfed.errors import InputError
from normfed.models.norms.base import Norm
from normfed.models.parts import classify, model_for, torch_default

_LAST_SIDE = 4


class CNN1D(nn.Module):
    """Three convolutions over time, of 32, 64 and 64 channels, and a classifier of their mean."""

    num_classes: int
    norm: Norm = Norm()

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch time channels"], train: bool
    ) -> Float[Array, "batch classes"]:
        _check_axes(x, "cnn1d", "signals (time, channels)", 3)
        for i, channels in enumerate((32, 64, 64), 1):
            x = _halve(self.norm, x, train, channels, 5, i)
        return classify(x.mean(axis=1), self.num_classes, self.norm, train)


class CNN3D(nn.Module):
    """3x3x3 convolutions of 16, then 32 channels, until no side is above 4, and a classifier."""

    num_classes: int
    norm: Norm = Norm()

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch depth height width channels"], train: bool
    ) -> Float[Array, "batch classes"]:
        _check_axes(x, "cnn3d", "volumes (depth, height, width, channels)", 5)
        x, i = _halve(self.norm, x, train, 16, 3, 1), 2
        while i == 2 or max(x.shape[1:-1]) > _LAST_SIDE:
            x, i = _halve(self.norm, x, train, 32, 3, i), i + 1
        return classify(x.reshape(len(x), -1), self.num_classes, self.norm, train)


def _halve(norm: Norm, x: jax.Array, train: bool, channels: int, size: int, i: int) -> jax.Array:
    """A convolution of stride 2, which unlike pooling takes a side of any length, and its norm."""
    axes, conv = x.ndim - 2, norm.first_conv if i == 1 else norm.conv
    init = torch_default(size**axes * x.shape[-1])
    x = conv(channels, (size,) * axes, 2, padding=size // 2, name=f"conv{i}", **init)(x)
    return norm.with_relu(x, train, groups=4, name=f"norm{i}", over_time=True)


def _check_axes(x: jax.Array, model: str, needed: str, ndim: int) -> None:
    if x.ndim != ndim:
        raise InputError(
            f"model.name={model} needs {needed}, but the examples have shape {x.shape[1:]}. Use "
            f"model.name={model_for(x.ndim)}, or give the array a channel axis and name that in "
            "data.channel_axis."
        )


methods.register("model.name", "cnn1d", CNN1D)
methods.register("model.name", "cnn3d", CNN3D)
