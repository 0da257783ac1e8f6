"""What the models share: initialization, the last layer and the check of the input."""

from collections.abc import Callable
from typing import TypedDict

import flax.linen as nn
import jax
from jaxtyping import Array, Float

from normfed.errors import InputError
from normfed.models.norms.base import Norm


class Initializers(TypedDict):
    kernel_init: Callable[..., jax.Array]
    bias_init: Callable[..., jax.Array]


def torch_default(fan_in: int) -> Initializers:
    """A layer's initializers as in PyTorch: kernel and bias uniform on +-1/sqrt(fan_in)."""
    bound = fan_in**-0.5

    def uniform(key: jax.Array, shape: tuple[int, ...], dtype: type = float) -> jax.Array:
        return jax.random.uniform(key, shape, dtype, -bound, bound)

    return {"kernel_init": uniform, "bias_init": uniform}


def model_for(ndim: int) -> str:
    """The usual model for a batch of so many axes: signals, images, volumes or anything else."""
    return {3: "cnn1d", 4: "small_cnn", 5: "cnn3d"}.get(ndim, "mlp")


def check_images(x: jax.Array, model: str, smallest: int) -> None:
    if x.ndim != 4:
        grey = " If they are grey images, give them a last axis of size 1." * (x.ndim == 3)
        raise InputError(
            f"model.name={model} needs images (height, width, channels), but the examples have "
            f"shape {x.shape[1:]}. Use model.name={model_for(x.ndim)}.{grey}"
        )
    if min(x.shape[1:3]) < smallest:
        raise InputError(
            f"model.name={model} needs images of at least {smallest}x{smallest}, but these are "
            f"{x.shape[1]}x{x.shape[2]}. small_cnn takes 4x4 and up, and mlp takes any shape."
        )


def classify(
    x: Float[Array, "*batch features"], num_classes: int, norm: Norm, train: bool
) -> Float[Array, "*batch classes"]:
    x = norm.features(x, train)
    return nn.Dense(num_classes, name="classifier", **torch_default(x.shape[-1]))(x)
