"""From a config to what happens to a batch between the data set and the model."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from normfed import data, federated
from normfed.data.resizing import resize
from normfed.settings import Settings


def make_transform(settings: Settings, scaling: data.Scaling, channels: int = 0) -> Callable:
    """The `transform` of a run's algorithm. With `channels`, grey images are repeated to those."""
    shift = functools.partial(
        data.feature_shift,
        kind=settings.partition.feature_shift,
        strength=settings.partition.shift_strength,
    )
    augment = functools.partial(
        data.crop_and_flip, padding=settings.data.crop_padding, flip=settings.data.flip
    )
    shifted, side = settings.partition.feature_shift != "none", settings.data.resize

    def transform(x: jax.Array, context: federated.Context) -> jax.Array:
        crop_key, shift_key = jax.random.split(context.key)
        # Images are resized first, so that the augmentation's pixels are those of the model.
        if side and x.shape[1:-1] != (side, side):
            x = resize(x, side)
        if channels:
            x = jnp.broadcast_to(x, (*x.shape[:-1], channels))
        x = data.scale(augment(x, crop_key) if context.train else x, scaling)
        if shifted:  # Data that belongs to no client, such as the global test set, is not shifted.
            own = shift(x, context.client, shift_key, seed=context.seed)
            x = jax.lax.select(context.client >= 0, own, x)
        return x

    return transform


def example(transform: Callable, shape: Sequence[int], dtype: str) -> jax.ShapeDtypeStruct:
    """The shape and type of one input of the model. Augmentation that does not fit raises here."""

    def one_input(x: jax.Array) -> jax.Array:
        context = federated.Context(True, jnp.uint32(0), jnp.int32(0), jax.random.key(0))
        return transform(x, context)[0]

    return jax.eval_shape(one_input, jax.ShapeDtypeStruct((2, *shape), jnp.dtype(dtype)))
