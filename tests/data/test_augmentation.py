import functools

import jax
import numpy as np
import pytest

from normfed import data
from normfed.errors import InputError
from tests.ops.reference import cheap_jit

PIXELS = np.array([[0, 10], [51, 10], [255, 10]], np.uint8)
IMAGES = np.random.default_rng(0).normal(size=(6, 8, 7, 3)).astype(np.float32)


def scaled(x, scaling):
    return np.asarray(jax.jit(data.scale)(x, data.fit_scaling(x, scaling)))


@pytest.mark.parametrize(
    ("x", "scaling", "expected"),
    [
        (PIXELS, "symmetric", [-1, -0.6, 1]),
        (PIXELS, "unit", [0, 0.2, 1]),
        (PIXELS, "none", [0, 51, 255]),
        (PIXELS / np.float32(255), "symmetric", [0, 0.2, 1]),
        (PIXELS * np.float32(2) - 5, "unit", [0, 0.2, 1]),
    ],
)
def test_scalings(x, scaling, expected):
    assert scaled(x, scaling).dtype == np.float32
    np.testing.assert_allclose(scaled(x, scaling)[:, 0], expected, atol=1e-6)


def test_standard_scaling_is_per_channel_and_survives_a_large_mean():
    y = scaled(IMAGES * np.float32([[[[1, 30, 0]]]]) + np.float32([[[[1e4, -3, 0.1]]]]), "standard")
    np.testing.assert_allclose(y.mean(axis=(0, 1, 2)), 0, atol=1e-3)
    np.testing.assert_allclose(y.std(axis=(0, 1, 2)), [1, 1, 0], atol=1e-4)


def test_standard_scaling_of_mnist_has_the_published_constants(real_data):
    offset, factor = data.fit_scaling(data.load(real_data / "mnist").train.x, "standard")
    np.testing.assert_allclose([offset / 255, 1 / factor / 255], [[0.1307], [0.3081]], atol=5e-5)


def shift(x, kind, client=3, key=0, seed=0, strength=0.5):
    return np.asarray(compiled_shift(x, kind, client, key, seed, strength))


@functools.partial(cheap_jit, static_argnames=("kind", "strength"))
def compiled_shift(x, kind, client, key, seed, strength):
    key = jax.random.key(key)
    return data.feature_shift(x, client, key, kind=kind, strength=strength, seed=seed)


def test_brightness_is_one_offset_that_depends_on_seed_and_client_alone():
    offset = shift(IMAGES, "brightness") - IMAGES
    np.testing.assert_allclose(offset, offset.mean(), atol=1e-6)
    np.testing.assert_allclose(shift(IMAGES, "brightness", key=1) - IMAGES, offset)
    for other in {"client": 4}, {"seed": 1}:
        assert not np.allclose(shift(IMAGES, "brightness", **other) - IMAGES, offset, atol=1e-3)


def test_levels_are_uniform_within_the_strength():
    levels = [shift(np.zeros_like(IMAGES), "brightness", k)[0, 0, 0, 0] for k in range(2000)]
    quartiles = np.quantile(levels, [0, 0.25, 0.5, 0.75, 1])
    np.testing.assert_allclose(quartiles, [-0.5, -0.25, 0, 0.25, 0.5], atol=0.03)


def test_contrast_and_noise_follow_the_clients_level():
    level = float((shift(IMAGES, "brightness") - IMAGES).mean())
    stretched = np.asarray(shift(IMAGES, "contrast"))
    axes = (1, 2, 3)
    np.testing.assert_allclose(stretched.mean(axes), IMAGES.mean(axes), atol=1e-6)
    np.testing.assert_allclose(stretched.std(axes) / IMAGES.std(axes), np.exp(level), rtol=1e-5)

    noise, other = (np.asarray(shift(IMAGES, "noise", key=key)) - IMAGES for key in (0, 1))
    np.testing.assert_allclose([noise.std(), other.std()], abs(level), rtol=0.1)
    assert not np.allclose(noise, other, atol=1e-3)
    assert not np.allclose(noise[0], noise[1], atol=1e-3)


@pytest.mark.parametrize("kind", data.FEATURE_SHIFTS)
def test_no_strength_is_no_shift(kind):
    np.testing.assert_allclose(shift(IMAGES, kind, strength=0.0), IMAGES, atol=1e-6)


@pytest.mark.parametrize(("padding", "flip"), [(2, True), (2, False), (0, True), (0, False)])
def test_crop_and_flip_draws_every_crop_of_the_reflected_image_and_nothing_else(padding, flip):
    padded = np.pad(IMAGES[0], [(padding, padding), (padding, padding), (0, 0)], mode="reflect")
    offsets = range(2 * padding + 1)
    crops = [padded[i : i + 8, j : j + 7] for i in offsets for j in offsets]
    if flip:
        crops += [crop[:, ::-1] for crop in crops]
    augment = cheap_jit(functools.partial(data.crop_and_flip, padding=padding, flip=flip))
    drawn = np.asarray(augment(IMAGES[:1].repeat(1000, axis=0), jax.random.key(0)))
    assert {image.tobytes() for image in drawn} == {crop.tobytes() for crop in crops}


def test_the_largest_padding_reflects_the_image_again_and_again():
    image = np.float32([[0, 1], [2, 3]])
    augment = cheap_jit(functools.partial(data.crop_and_flip, padding=1000, flip=False))
    drawn = np.asarray(augment(np.tile(image[..., None], (100, 1, 1, 1)), jax.random.key(0)))
    crops = image, image[::-1], image[:, ::-1], image[::-1, ::-1]
    assert {crop.tobytes() for crop in drawn} == {crop.tobytes() for crop in crops}


@pytest.mark.parametrize(
    "transform",
    [
        lambda x: np.asarray(cheap_jit(data.crop_and_flip)(x, jax.random.key(1))),
        lambda x: shift(x, "noise"),
        lambda x: shift(x, "contrast"),
    ],
)
def test_padding_a_batch_does_not_change_its_examples(transform):
    np.testing.assert_allclose(transform(IMAGES)[:4], transform(IMAGES[:4]), atol=1e-6)


@pytest.mark.parametrize(
    ("call", "advice"),
    [
        (lambda: data.fit_scaling(PIXELS, "zscore"), "symmetric, unit, standard, none"),
        (lambda: shift(IMAGES, "blur"), "none, brightness, contrast, noise"),
        (lambda: shift(IMAGES, "noise", strength=-1.0), "partition.shift_strength"),
        (lambda: data.crop_and_flip(PIXELS, jax.random.key(0)), "not images"),
        (lambda: data.crop_and_flip(IMAGES, jax.random.key(0), padding=-1), "data.crop_padding"),
        (lambda: data.crop_and_flip(IMAGES, jax.random.key(0), padding=1001), "limit of 1,000"),
        (lambda: data.crop_and_flip(IMAGES, jax.random.key(0), padding=10**9), "limit of 1,000"),
    ],
)
def test_bad_settings_say_what_to_change(call, advice):
    with pytest.raises(InputError, match=advice):
        call()
