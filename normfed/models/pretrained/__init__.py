"""timm's pretrained weights, as variables of the built-in models."""

from collections.abc import Mapping
from typing import NamedTuple

import flax.linen as nn
import numpy as np
from absl import logging
from flax import traverse_util
from jaxtyping import Float, PyTree

from normfed.errors import InputError
from normfed.models.catalogue import create
from normfed.models.norms.base import Norm
from normfed.models.pretrained import files, timm


class Pretrained(NamedTuple):
    """A pretrained network.

    Attributes:
      name: its `model.name`.
      norm: the norm that it was trained with.
      options: the further arguments of `models.create`, such as a ViT's width.
      variables: its Flax variables, with the head if the file has one.
      mean: for each channel, what is subtracted from images in [0, 1].
      std: what they are then divided by.
    """

    name: str
    norm: Norm
    options: Mapping[str, int]
    variables: dict[str, PyTree[np.ndarray]]
    mean: Float[np.ndarray, " channels"]
    std: Float[np.ndarray, " channels"]

    def module(self, num_classes: int) -> nn.Module:
        """The module that takes these variables."""
        return create(self.name, num_classes, self.norm, **self.options)


def load_pretrained(source: str) -> Pretrained:
    """Reads timm's ResNet-18, -34 or -50, or a plain ViT. It needs the extra `pretrained`.

    Args:
      source: a Hugging Face name such as `timm/resnet18.a1_in1k`, a folder, or a `.safetensors`
        file. A `config.json` beside the weights gives the input scaling.
    """
    tensors, config = files.read(source)
    try:
        name, norm, options, variables = timm.convert(tensors, config)
    except timm.UnknownModel as error:
        raise InputError(
            f"model.pretrained={source!r} is neither timm's ResNet-18, -34 or -50 nor one of its "
            f"plain ViTs: {error}. Try timm/resnet18.a1_in1k, or load other weights with "
            "initial_variables."
        ) from error
    stated = config.get("pretrained_cfg", config)
    mean, std = stated.get("mean"), stated.get("std")
    if mean is None or std is None:
        mean, std = timm.USUAL_SCALING[name]
        logging.info("%s states no input scaling, so timm's usual one is assumed.", source)
    scaling = (np.asarray(each, np.float32) for each in (mean, std))
    return Pretrained(name, norm, options, traverse_util.unflatten_dict(variables), *scaling)
