"""ResNet-18 as Du et al. 2022 train it."""

import flax.linen as nn
import jax

from normfed import methods
from normfed.models.norms.base import Norm
from normfed.models.parts import check_images, classify

_CONV_INIT = nn.initializers.variance_scaling(2.0, "fan_out", "normal")  # He's initialization.


class ResNet18(nn.Module):
    """The ImageNet form, with a 7x7 stem: a 32x32 image ends as a 1x1 map."""

    num_classes: int
    norm: Norm = Norm()

    @nn.compact
    def __call__(self, x: jax.Array, train: bool) -> jax.Array:
        check_images(x, "resnet18", 4)

        def conv_norm(x: jax.Array, channels: int, size: int, stride: int, name: str) -> jax.Array:
            conv = self.norm.conv(
                channels,
                (size, size),
                stride,
                padding=size // 2,  # Flax's "SAME" pads a strided layer unevenly.
                use_bias=False,
                kernel_init=_CONV_INIT,
                name=f"conv{name}",
            )
            return self.norm(conv(x), train, groups=channels // 16, name=f"norm{name}")

        x = conv_norm(x, 64, 7, 2, "0")
        x = nn.relu(nn.max_pool(x, (3, 3), (2, 2), padding=((1, 1), (1, 1))))
        for block, channels in enumerate((64, 64, 128, 128, 256, 256, 512, 512), 1):
            stride = 1 if channels == x.shape[-1] else 2
            y = nn.relu(conv_norm(x, channels, 3, stride, f"{block}_1"))
            y = conv_norm(y, channels, 3, 1, f"{block}_2")
            if stride > 1:
                x = conv_norm(x, channels, 1, stride, f"{block}_skip")
            x = nn.relu(x + y)
        return classify(x.mean(axis=(1, 2)), self.num_classes, self.norm, train)


methods.register("model.name", "resnet18", ResNet18)
