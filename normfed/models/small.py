"""The models that train in seconds on a CPU."""

from typing import Annotated

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from normfed.config import methods
from normfed.convolution import max_pool_2x2
from normfed.errors import InputError
from normfed.models.norms.base import Norm
from normfed.models.parts import check_images, classify, torch_default
from normfed.ops.whitening import correlations_along


class MLP(nn.Module):
    """Two hidden layers of 200 units (McMahan et al. 2017). Takes examples of any shape."""

    num_classes: int
    norm: Norm = Norm()

    @nn.compact
    def __call__(self, x: Float[Array, "batch ..."], train: bool) -> Float[Array, "batch classes"]:
        x = x.reshape(len(x), -1)
        for i in (1, 2):
            x = self.norm.dense(200, name=f"dense{i}", **torch_default(x.shape[-1]))(x)
            x = self.norm.with_relu(x, train, groups=4, name=f"norm{i}")
        return classify(x, self.num_classes, self.norm, train)


class SmallCNN(nn.Module):
    """Two padded 3x3 convolutions of 16 and 32 channels, each pooled, and a classifier."""

    num_classes: int
    norm: Norm = Norm()

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], train: bool
    ) -> Float[Array, "batch classes"]:
        check_images(x, "small_cnn", 4)
        for i, channels in enumerate((16, 32), 1):
            init = torch_default(9 * x.shape[-1])
            x = self.norm.conv(channels, (3, 3), name=f"conv{i}", **init)(x)
            x = self.norm.with_relu(x, train, groups=4, name=f"norm{i}", pool=max_pool_2x2)
        return classify(x.reshape(len(x), -1), self.num_classes, self.norm, train)


class CNN(nn.Module):
    """The LeNet-like network of Du et al. 2022: 62,006 parameters on CIFAR-10 without norms.

    Attributes:
      cnn_smoothing: the correlation that cnn gives to neighbouring positions of its last feature
        map, by a fixed blur before the dense layer. The paper has none.
    """

    num_classes: int
    norm: Norm = Norm()
    cnn_smoothing: Annotated[float, methods.Range(0, below=1)] = 0.0

    @nn.compact
    def __call__(
        self, x: Float[Array, "batch height width channels"], train: bool
    ) -> Float[Array, "batch classes"]:
        check_images(x, "cnn", 16)
        for i, (channels, groups) in enumerate([(6, 2), (16, 4)], 1):
            init = torch_default(25 * x.shape[-1])
            x = self.norm.conv(channels, (5, 5), padding="VALID", name=f"conv{i}", **init)(x)
            x = self.norm.with_relu(x, train, groups=groups, name=f"norm{i}", pool=max_pool_2x2)
        if self.cnn_smoothing:
            if x.shape[1:3] == (1, 1):
                raise InputError(
                    "model.cnn_smoothing has nothing to blur: on images under 20x20, the last "
                    "feature map of cnn has one position. Set it to 0, or raise data.resize."
                )
            x = _smooth(x, self.cnn_smoothing)
        x = x.reshape(len(x), -1)
        x = self.norm.dense(120, name="dense1", **torch_default(x.shape[-1]))(x)
        x = self.norm.with_relu(x, train, groups=4, name="norm3")
        x = nn.relu(nn.Dense(84, name="dense2", **torch_default(120))(x))
        return classify(x, self.num_classes, self.norm, train)


def _smooth(
    x: Float[Array, "batch height width channels"], correlation: float
) -> Float[Array, "batch height width channels"]:
    """The reverse of whitening: gives white noise the correlation `correlation^(dx + dy)`.

    The next layer then learns what holds across a region before it learns single positions, which
    is how it overfits. The blur can be undone, so the network can still express the same functions.
    """
    rows, columns = (_root(side, correlation).astype(x.dtype) for side in x.shape[1:3])
    return jnp.einsum("bhwc,hi,wj->bijc", x, rows, columns)


def _root(side: int, correlation: float) -> np.ndarray:
    """The symmetric square root of the correlations between the positions along one side."""
    variances, directions = np.linalg.eigh(correlations_along(side, correlation))
    return directions * np.sqrt(variances) @ directions.T


methods.register("model.name", "mlp", MLP)
methods.register("model.name", "small_cnn", SmallCNN)
methods.register("model.name", "cnn", CNN)
