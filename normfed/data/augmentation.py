"""Augmentation and feature shift, as pure functions of a batch that can be jitted."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int, Integer, PRNGKeyArray, Real

from normfed.data.limits import MAX_CROP_PADDING
from normfed.errors import InputError, look_up

# Folded into the key, this makes a client's level independent of everything else that is drawn
# from the same seed and client id.
_LEVEL_STREAM = 0x5A1F7


def feature_shift(
    x: Float[Array, "batch *features"],
    client_id: Int[Array, ""] | int,
    key: PRNGKeyArray,
    *,
    kind: str,
    strength: float,
    seed: Integer[Array, ""] | int,
) -> Float[Array, "batch *features"]:
    """Returns a scaled batch as one client sees it.

    The client's level `u` is uniform on [-strength, strength] and depends on `seed` and
    `client_id` alone. `brightness` adds `u`. `contrast` stretches each example about its own mean
    by `exp(u)`. `noise` adds Gaussian noise of deviation `|u|`, drawn from `key`.
    """
    shift = look_up("partition.feature_shift", kind, _SHIFTS)
    if not 0 <= strength < math.inf:
        raise InputError(f"partition.shift_strength={strength} must be finite and at least 0.")
    stream = jax.random.fold_in(jax.random.key(seed), _LEVEL_STREAM)
    level = jax.random.uniform(jax.random.fold_in(stream, client_id), (), x.dtype, -1, 1)
    return shift(x, strength * level, key)


def crop_and_flip(
    x: Real[Array, "batch height width channels"],
    key: PRNGKeyArray,
    *,
    padding: int = 4,
    flip: bool = True,
) -> Real[Array, "batch height width channels"]:
    """Pads each image by reflection, crops it back at random, and mirrors it half of the time.

    Args:
      x: images of shape (examples, height, width, channels).
      key: the source of each image's crop and flip.
      padding: the pixels added on each side, from 0 to 1,000.
      flip: whether to mirror images from left to right.
    """
    if not 0 <= padding <= MAX_CROP_PADDING:
        raise InputError(
            f"data.crop_padding={padding} must be from 0 to the limit of {MAX_CROP_PADDING:,} "
            "pixels. The usual value for 32x32 images is 4."
        )
    if not padding and not flip:
        return x
    if x.ndim != 4:
        raise InputError(
            f"Examples of shape {x.shape[1:]} are not images, so they cannot be cropped or "
            "flipped. Set data.crop_padding=0 and data.flip=False."
        )
    _, height, width, _ = x.shape
    # The coordinates are padded instead of the pixels, so that no padded copy of an image is made.
    rows = np.pad(np.arange(height), padding, mode="reflect")
    columns = np.pad(np.arange(width), padding, mode="reflect")
    offsets = 2 * padding + 1

    def augment(image: jax.Array, key: jax.Array) -> jax.Array:
        draw = jax.random.randint(key, (), 0, offsets * offsets * (2 if flip else 1))
        mirror, top, left = jnp.unravel_index(draw, (2, offsets, offsets))
        i = jax.lax.dynamic_slice_in_dim(rows, top, height)
        j = jax.lax.dynamic_slice_in_dim(columns, left, width)
        j = jnp.where(mirror, j[::-1], j)
        return image.at[i[:, None], j[None, :]].get(mode="promise_in_bounds")

    return jax.vmap(augment)(x, _example_keys(key, len(x)))


def _example_keys(key: jax.Array, count: int) -> jax.Array:
    """Returns a key for each example, which does not depend on how far the batch is padded."""
    return jax.vmap(jax.random.fold_in, (None, 0))(key, jnp.arange(count))


def _none(x: jax.Array, level: jax.Array, key: jax.Array) -> jax.Array:
    return x


def _brightness(x: jax.Array, level: jax.Array, key: jax.Array) -> jax.Array:
    return x + level


def _contrast(x: jax.Array, level: jax.Array, key: jax.Array) -> jax.Array:
    mean = x.mean(axis=tuple(range(1, x.ndim)), keepdims=True)
    return mean + jnp.exp(level) * (x - mean)


def _noise(x: jax.Array, level: jax.Array, key: jax.Array) -> jax.Array:
    keys = _example_keys(key, len(x))
    return x + jnp.abs(level) * jax.vmap(lambda k: jax.random.normal(k, x.shape[1:], x.dtype))(keys)


_SHIFTS = {"none": _none, "brightness": _brightness, "contrast": _contrast, "noise": _noise}
FEATURE_SHIFTS = tuple(_SHIFTS)
