"""VGG-11 as Du et al. 2022 train it."""

import flax.linen as nn
from jaxtyping import Array, Float

from normfed.config import methods
from normfed.convolution import max_pool_2x2
from normfed.models.norms.base import Norm
from normfed.models.parts import check_images

_STAGES = ((64,), (128,), (256, 256), (512, 512), (512, 512))
# Xavier's initialization, with the gain for ReLU.
_CONV_INIT = nn.initializers.variance_scaling(2.0, "fan_avg", "uniform")
_DENSE_INIT = nn.initializers.normal(0.01)


class VGG11(nn.Module):
    """Configuration A with a 512-512 head. Only the convolutions are normalized."""

    num_classes: int
    norm: Norm = Norm()

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], train: bool
    ) -> Float[Array, "batch classes"]:
        check_images(x, "vgg11", 32)
        for stage, widths in enumerate(_STAGES, 1):
            for i, channels in enumerate(widths, 1):
                name = f"{stage}_{i}"
                x = self.norm.conv(channels, (3, 3), kernel_init=_CONV_INIT, name=f"conv{name}")(x)
                pool = max_pool_2x2 if i == len(widths) else None
                x = self.norm.with_relu(
                    x, train, groups=channels // 16, name=f"norm{name}", pool=pool
                )
        x = x.reshape(len(x), -1)
        for i in (1, 2):
            x = nn.relu(nn.Dense(512, kernel_init=_DENSE_INIT, name=f"dense{i}")(x))
            x = nn.Dropout(0.5, deterministic=not train)(x)
        x = self.norm.features(x, train)
        return nn.Dense(self.num_classes, kernel_init=_DENSE_INIT, name="classifier")(x)


methods.register("model.name", "vgg11", VGG11)
