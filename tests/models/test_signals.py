"""The norms after 1-D and 3-D convolutions, against NumPy."""

import flax.linen as nn
import jax
import numpy as np
import pytest

from normfed import linen, models
from normfed.config import methods
from normfed.errors import InputError

SHAPES = {"cnn1d": (3, 20, 6), "cnn3d": (3, 5, 6, 7, 4)}


def by_hand(norm, x):
    """On (batch, positions, 4 groups, channels of a group)."""
    y = np.asarray(x, "f8").reshape(len(x), -1, 4, x.shape[-1] // 4)
    if norm == "dynamic_tanh":
        return np.tanh(y)
    axes = {"layer": (1, 2, 3), "rms": (1, 2, 3), "group": (1, 3), "batch": (0, 1)}.get(norm, 1)
    if norm not in ("rms", "filter_response"):
        y = y - y.mean(axes, keepdims=True)
    y = y / np.sqrt(np.mean(y**2, axes, keepdims=True) + 1e-5)
    return np.maximum(y, 0) if norm == "filter_response" else y


@pytest.mark.parametrize(
    "norm", ["batch", "layer", "group", "instance", "rms", "filter_response", "dynamic_tanh"]
)
@pytest.mark.parametrize("name", ["cnn1d", pytest.param("cnn3d", marks=pytest.mark.slow)])
def test_a_norm_takes_time_and_depth_as_it_takes_an_images_pixels(name, norm):
    rng = np.random.default_rng(0)
    x = rng.normal(size=SHAPES[name]).astype("f4")
    module = models.create(name, 2, models.Norm(places=((("norm1",), models.Norm(norm)),)))
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), x, True))

    def fill(path, like):
        if path[-1].key == "kernel":
            return rng.normal(size=like.shape).astype("f4")
        return np.full(like.shape, path[-1].key in ("scale", "alpha", "var"), "f4")

    @jax.jit
    def first_layers(variables):
        seen = module.apply(variables, x, True, mutable=True, capture_intermediates=True)[1]
        return [seen["intermediates"][layer]["__call__"][0] for layer in ("conv1", "norm1")]

    before, after = first_layers(jax.tree.map_with_path(fill, shapes))
    np.testing.assert_allclose(after.ravel(), by_hand(norm, before).ravel(), atol=1e-5)


@pytest.mark.parametrize("norm", methods.REGISTRY["model.norm"])
@pytest.mark.parametrize("name", SHAPES)
def test_every_norm_fits_and_only_the_first_layer_whitens(name, norm):
    module, classes = models.create(name, 2, models.Norm(norm)), {}

    def note(call, args, kwargs, context):
        classes[context.module.name] = type(context.module)
        return call(*args, **kwargs)

    with nn.intercept_methods(note):
        logits, _ = jax.eval_shape(
            lambda: module.init_with_output(jax.random.key(0), np.ones(SHAPES[name], "f4"), True)
        )
    assert logits.shape == (3, 2)
    whitening = [layer for layer, cls in classes.items() if cls is linen.WhitenedConv]
    assert whitening == ["conv1"] * (norm == "whitened")


@pytest.mark.parametrize(
    ("name", "shape", "cure"),
    [("cnn1d", (8, 8, 1), "small_cnn"), ("cnn3d", (9, 2), "cnn1d"), ("cnn", (4, 4, 4, 1), "cnn3d")],
)
def test_a_model_for_other_examples_names_the_one_that_fits(name, shape, cure):
    module = models.create(name, 2, models.Norm())
    with pytest.raises(InputError, match=f"model.name={name} needs .* Use model.name={cure}"):
        module.init(jax.random.key(0), np.ones((1, *shape)), True)
