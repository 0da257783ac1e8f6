"""The built-in models in plain Flax, called as `model(x, train=...)`, with a choice of norm."""

# The order of these imports is the order in which messages and `--list_fields` name the models.
# ruff: noqa: I001
from normfed.models.small import CNN, MLP, SmallCNN
from normfed.models.signals import CNN1D, CNN3D
from normfed.models.vgg import VGG11
from normfed.models.resnet import ResNet18, ResNet20, ResNet34, ResNet50
from normfed.models.vit import ViT
from normfed.models.transformer import Transformer

from normfed.models.catalogue import create
from normfed.models.norms.base import Norm, NormMethod, Site
from normfed.models.pretrained import Pretrained, load_pretrained

__all__ = [
    "CNN",
    "CNN1D",
    "CNN3D",
    "MLP",
    "VGG11",
    "Norm",
    "NormMethod",
    "Pretrained",
    "ResNet18",
    "ResNet20",
    "ResNet34",
    "ResNet50",
    "Site",
    "SmallCNN",
    "Transformer",
    "ViT",
    "create",
    "load_pretrained",
]
