"""The residual networks of He et al. 2016."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from normfed.config import methods
from normfed.models.norms.base import Norm
from normfed.models.parts import check_images, classify

_CONV_INIT = nn.initializers.variance_scaling(2.0, "fan_out", "normal")  # He's initialization.


class ResNet18(nn.Module):
    """The ImageNet form, with a 7x7 stem, as Du et al. 2022 train it: 32x32 ends as a 1x1 map."""

    num_classes: int
    norm: Norm = Norm()

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], train: bool
    ) -> Float[Array, "batch classes"]:
        check_images(x, "resnet18", 4)
        x = _conv(self.norm, x, 64, 7, 2, "conv0")
        x = self.norm.with_relu(x, train, groups=4, name="norm0", pool=_max_pool_3x3)
        for block, channels in enumerate((64, 64, 128, 128, 256, 256, 512, 512), 1):
            y = _branch(self.norm, x, train, channels, channels // 16, block)
            if channels != x.shape[-1]:
                x = _conv(self.norm, x, channels, 1, 2, f"conv{block}_skip")
                x = self.norm(x, train, groups=channels // 16, name=f"norm{block}_skip")
            x = nn.relu(x + y)
        return classify(x.mean(axis=(1, 2)), self.num_classes, self.norm, train)


class ResNet20(nn.Module):
    """The CIFAR form: three stages of three blocks, whose shortcuts have no parameters."""

    num_classes: int
    norm: Norm = Norm()

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], train: bool
    ) -> Float[Array, "batch classes"]:
        check_images(x, "resnet20", 4)
        x = _conv(self.norm, x, 16, 3, 1, "conv0")
        x = self.norm.with_relu(x, train, groups=2, name="norm0")
        for block, channels in enumerate((16, 16, 16, 32, 32, 32, 64, 64, 64), 1):
            y = _branch(self.norm, x, train, channels, 2, block)
            if channels != x.shape[-1]:
                # The shortcut takes every other pixel, and the new channels are zero.
                x = jnp.pad(x[:, ::2, ::2], [(0, 0)] * 3 + [(channels // 4, channels // 4)])
            x = nn.relu(x + y)
        return classify(x.mean(axis=(1, 2)), self.num_classes, self.norm, train)


def _branch(
    norm: Norm, x: jax.Array, train: bool, channels: int, groups: int, block: int
) -> jax.Array:
    """The two convolutions of a basic block. One that adds channels halves the map's side."""
    x = _conv(norm, x, channels, 3, 1 if channels == x.shape[-1] else 2, f"conv{block}_1")
    x = norm.with_relu(x, train, groups=groups, name=f"norm{block}_1")
    x = _conv(norm, x, channels, 3, 1, f"conv{block}_2")
    return norm(x, train, groups=groups, name=f"norm{block}_2")


def _conv(norm: Norm, x: jax.Array, channels: int, size: int, stride: int, name: str) -> jax.Array:
    conv = norm.conv(
        channels,
        (size, size),
        stride,
        padding=size // 2,  # Flax's "SAME" pads a strided layer unevenly.
        use_bias=False,
        kernel_init=_CONV_INIT,
        name=name,
    )
    return conv(x)


def _max_pool_3x3(x: jax.Array) -> jax.Array:
    return nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1)))


methods.register("model.name", "resnet18", ResNet18)
methods.register("model.name", "resnet20", ResNet20)
