"""Resizes images, on the device for a batch and on the host for a single file."""

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Real

from normfed.errors import InputError


def resize(
    x: Real[Array | np.ndarray, "batch height width channels"], side: int
) -> Float[Array, "batch side side channels"]:
    """Returns images (batch, height, width, channels) as float32 squares of that side.

    It interpolates linearly, and averages where it shrinks. An oblong image is stretched.
    """
    if x.ndim != 4:
        raise InputError(
            f"data.resize={side} needs images (height, width, channels), but the examples have "
            f"shape {x.shape[1:]}. Leave it at 0."
        )
    return jax.image.resize(jnp.asarray(x, jnp.float32), (len(x), side, side, x.shape[3]), "linear")


def resize_image(image: np.ndarray, side: int) -> np.ndarray:
    """Like `resize` for one image (height, width[, channels]), but on the host and in its own type.

    Images of many sizes can go through it, since it compiles nothing.
    """
    from PIL import Image  # Few runs need it.

    if image.shape[:2] == (side, side):
        return image
    planes = np.moveaxis(np.atleast_3d(image).astype(np.float32), -1, 0)
    resized = [Image.fromarray(p).resize((side, side), Image.Resampling.BILINEAR) for p in planes]
    values = np.dstack([np.asarray(p) for p in resized]).reshape(side, side, *image.shape[2:])
    return (values if image.dtype.kind == "f" else values.round()).astype(image.dtype)
