"""Image classifiers in plain Flax, called as `model(x, train=...)`, each with any norm."""

from collections.abc import Callable

import flax.linen as nn

from normfed.errors import choose
from normfed.models.norms import NORMS, Norm
from normfed.models.resnet import ResNet18
from normfed.models.small import CNN, MLP, SmallCNN
from normfed.models.vgg import VGG11

__all__ = ["CNN", "MLP", "MODELS", "NORMS", "VGG11", "Norm", "ResNet18", "SmallCNN", "create"]

MODELS: dict[str, Callable[[int, Norm], nn.Module]] = {
    "mlp": MLP,
    "small_cnn": SmallCNN,
    "cnn": CNN,
    "vgg11": VGG11,
    "resnet18": ResNet18,
}


def create(name: str, num_classes: int, norm: Norm) -> nn.Module:
    """Returns the model of that name."""
    return choose("model.name", name, MODELS)(num_classes, norm)
