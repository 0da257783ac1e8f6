"""The residual networks of He et al. 2016."""

import itertools

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from normfed.config import methods
from normfed.models.norms.base import Norm
from normfed.models.parts import check_images, classify

# The blocks in each stage of the ImageNet forms.
STAGES = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3), "resnet50": (3, 4, 6, 3)}
_CONV_INIT = nn.initializers.variance_scaling(2.0, "fan_out", "normal")  # He's initialization.


class ResNet18(nn.Module):
    """The ImageNet form, with a 7x7 stem, as Du et al. 2022 train it: 32x32 ends as a 1x1 map."""

    num_classes: int
    norm: Norm = Norm()

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], train: bool
    ) -> Float[Array, "batch classes"]:
        x = _imagenet_features("resnet18", self.norm, x, train)
        return classify(x, self.num_classes, self.norm, train)


class ResNet34(nn.Module):
    """As ResNet-18, with stages of 3, 4, 6 and 3 blocks."""

    num_classes: int
    norm: Norm = Norm()

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], train: bool
    ) -> Float[Array, "batch classes"]:
        x = _imagenet_features("resnet34", self.norm, x, train)
        return classify(x, self.num_classes, self.norm, train)


class ResNet50(nn.Module):
    """ResNet-34 with bottleneck blocks, whose 3x3 convolution has the stride, as in timm."""

    num_classes: int
    norm: Norm = Norm()

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], train: bool
    ) -> Float[Array, "batch classes"]:
        x = _imagenet_features("resnet50", self.norm, x, train)
        return classify(x, self.num_classes, self.norm, train)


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


def _imagenet_features(name: str, norm: Norm, x: jax.Array, train: bool) -> jax.Array:
    """The stem, the four stages and the mean over the last map. Blocks count through all stages."""
    check_images(x, name, 4)
    x = _conv(norm, x, 64, 7, 2, "conv0")
    x = norm.with_relu(x, train, groups=4, name="norm0", pool=_max_pool_3x3)
    widths = [64 * 2**stage for stage, blocks in enumerate(STAGES[name]) for _ in range(blocks)]
    for block, (before, width) in enumerate(itertools.pairwise([64, *widths]), 1):
        stride = width // before
        if name == "resnet50":
            y = _bottleneck(norm, x, train, width, stride, block)
        else:
            y = _branch(norm, x, train, width, width // 16, block)
        if (channels := y.shape[-1]) != x.shape[-1]:
            x = _conv(norm, x, channels, 1, stride, f"conv{block}_skip")
            x = norm(x, train, groups=channels // 16, name=f"norm{block}_skip")
        x = nn.relu(x + y)
    return x.mean(axis=(1, 2))


def _bottleneck(
    norm: Norm, x: jax.Array, train: bool, width: int, stride: int, block: int
) -> jax.Array:
    """Narrows the channels to `width` for the 3x3 convolution, and widens them fourfold again."""
    x = _conv(norm, x, width, 1, 1, f"conv{block}_1")
    x = norm.with_relu(x, train, groups=width // 16, name=f"norm{block}_1")
    x = _conv(norm, x, width, 3, stride, f"conv{block}_2")
    x = norm.with_relu(x, train, groups=width // 16, name=f"norm{block}_2")
    x = _conv(norm, x, 4 * width, 1, 1, f"conv{block}_3")
    return norm(x, train, groups=width // 4, name=f"norm{block}_3")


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
methods.register("model.name", "resnet34", ResNet34)
methods.register("model.name", "resnet50", ResNet50)
