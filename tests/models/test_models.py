import functools

import jax
import numpy as np
import optax
import pytest
import scipy.linalg
from flax import traverse_util

from normfed import data, federated, models
from normfed.config import methods
from normfed.errors import InputError


def shapes(name, norm="none", image=(32, 32, 3), classes=10, **options):
    module = models.create(name, classes, models.Norm(norm, **options))
    x = jax.ShapeDtypeStruct((2, *image), "f4")
    return module, *jax.eval_shape(lambda x: module.init_with_output(jax.random.key(0), x, True), x)


@functools.cache
def initial(name, norm="none", image=(32, 32, 3)):
    module, x = models.create(name, 10, models.Norm(norm)), np.zeros((2, *image), "f4")
    return jax.jit(module.init, static_argnums=2)(jax.random.key(0), x, True)["params"]


@pytest.mark.parametrize(
    ("name", "norm", "image", "classes", "count"),
    [
        ("cnn", "none", (32, 32, 3), 10, 62_006),
        ("cnn", "layer", (32, 32, 3), 10, 62_006 + 2 * (6 + 16 + 120)),
        ("cnn", "instance", (32, 32, 3), 10, 62_006 + 2 * (6 + 16)),
        ("cnn", "batch_fixed", (32, 32, 3), 10, 62_006),
        ("mlp", "none", (28, 28, 1), 10, 199_210),  # McMahan et al.
        ("vgg11", "none", (32, 32, 3), 10, 9_220_480 + 2 * 513 * 512 + 5_130),
        ("resnet18", "batch", (224, 224, 3), 1000, 11_689_512),  # as in torchvision
        ("resnet34", "batch", (224, 224, 3), 1000, 21_797_672),
        ("resnet50", "batch", (224, 224, 3), 1000, 25_557_032),
        ("resnet20", "batch", (32, 32, 3), 10, 267_696 + 2 * 688 + 650),  # He et al.: 0.27 million
    ],
)
def test_parameter_counts(name, norm, image, classes, count):
    _, _, variables = shapes(name, norm, image, classes)
    assert sum(leaf.size for leaf in jax.tree.leaves(variables["params"])) == count


@pytest.mark.parametrize("norm", methods.REGISTRY["model.norm"])
@pytest.mark.parametrize("name", ["mlp", "small_cnn", "cnn", "vgg11", "resnet18", "resnet20"])
def test_every_model_without_attention_takes_every_norm(name, norm):
    module, logits, variables = shapes(name, norm, (32, 33, 2), 7)
    assert logits.shape == (2, 7)
    assert ("batch_stats" in variables) == (norm in ("batch", "batch_renorm"))
    if name == "cnn":
        followed = len(
            federated.adapt(
                module, variables, (32, 33, 2), check_padding=False
            ).layers.normalized_by
        )
        fewer = {"none": 0, "fedwon": 0, "whitened": 0, "feature": 0, "dynamic_tanh": 0}
        assert followed == (fewer | {"instance": 2, "filter_response": 2}).get(norm, 3)


@pytest.mark.parametrize(("name", "side"), [("small_cnn", 4), ("cnn", 16), ("vgg11", 32)])
def test_the_smallest_image_works_and_a_smaller_one_says_why_not(name, side):
    assert shapes(name, "instance", (side, side, 1))[1].shape == (2, 10)
    with pytest.raises(InputError, match=f"at least {side}x{side}.* {side - 1}x{side}"):
        shapes(name, image=(side - 1, side, 1))


def test_errors_name_the_field():
    with pytest.raises(InputError, match=r"Use model\.name=mlp"):
        shapes("cnn", image=(30,))
    with pytest.raises(InputError, match=r"model\.num_groups=5 .* 6 channels"):
        shapes("cnn", "group", num_groups=5)


@pytest.mark.parametrize("norm", ["batch", "fedwon"])
def test_one_seed_gives_every_norm_the_same_kernels(norm):
    plain, other = (initial("small_cnn", each, (4, 4, 1)) for each in ("none", norm))
    for name, layer in plain.items():
        jax.tree.map(np.testing.assert_array_equal, layer, {key: other[name][key] for key in layer})


def test_smoothing_equals_a_dense_kernel_times_the_root_of_the_positions_correlations():
    x = np.random.default_rng(0).normal(size=(3, 20, 24, 1)).astype("f4")
    params = initial("cnn", image=x.shape[1:])
    # The last map has 2 x 3 positions, of 16 channels each.
    places = [(row, column) for row in range(2) for column in range(3)]
    correlations = [[0.6 ** (abs(a - c) + abs(b - d)) for a, b in places] for c, d in places]
    kernel = np.kron(scipy.linalg.sqrtm(correlations), np.eye(16)) @ params["dense1"]["kernel"]
    folded = params | {"dense1": params["dense1"] | {"kernel": kernel}}

    def logits(params, **options):
        return models.create("cnn", 10, models.Norm(), **options).apply({"params": params}, x, True)

    np.testing.assert_allclose(logits(params, cnn_smoothing=0.6), logits(folded), atol=1e-6)
    assert np.abs(logits(params) - logits(folded)).max() > 1e-3


def test_smoothing_is_refused_where_the_last_map_has_one_position():
    model = models.create("cnn", 10, models.Norm(), cnn_smoothing=0.6)

    def output(*size):
        x = np.zeros((2, *size, 1), "f4")
        return jax.eval_shape(lambda: model.init_with_output(jax.random.key(0), x, True)[0])

    assert output(19, 20).shape == (2, 10)
    with pytest.raises(InputError, match=r"cnn_smoothing has nothing to blur"):
        output(19, 19)


def test_the_cnn_starts_as_in_pytorch():
    layer = initial("cnn")["dense1"]
    for values in layer.values():
        assert 0.9 / 20 < np.abs(values).max() <= 1 / 20  # a fan-in of 400
    assert layer["kernel"].std() == pytest.approx(1 / 20 / 3**0.5, rel=0.02)


@pytest.mark.parametrize(
    ("name", "layer", "deviation"),
    [
        ("vgg11", "conv2_1", (2 * 2 / (9 * 64 + 9 * 128)) ** 0.5),
        ("vgg11", "dense1", 0.01),
        ("resnet18", "conv3_1", (2 / (9 * 128)) ** 0.5),
    ],
)
def test_the_large_models_start_as_published(name, layer, deviation):
    module, x = models.create(name, 10, models.Norm()), np.zeros((1, 32, 32, 3), "f4")
    kernel = jax.jit(lambda key: module.init(key, x, False)["params"][layer]["kernel"])
    assert kernel(jax.random.key(0)).std() == pytest.approx(deviation, rel=0.02)


def initial_cnn(module, x):
    """Every norm has the same random values, and compiling the code that draws them is slow."""
    drawn = traverse_util.flatten_dict({"params": initial("cnn", "none", x.shape[1:])})

    @jax.jit
    def variables(drawn):
        own = traverse_util.flatten_dict(module.init(jax.random.key(0), x, True))
        return traverse_util.unflatten_dict({key: drawn.get(key, own[key]) for key in own})

    return variables(drawn)


@pytest.mark.parametrize("norm", methods.REGISTRY["model.norm"])
@pytest.mark.slow
def test_the_cnn_learns_with_every_norm(norm):
    train = data.load("digits").train
    x = train.x[:20].repeat(2, 1).repeat(2, 2) / np.float32(train.x.max())
    module, optimizer = models.create("cnn", 10, models.Norm(norm)), optax.sgd(0.02, 0.9)
    variables = initial_cnn(module, x)

    def loss(params):
        logits, _ = module.apply({**variables, "params": params}, x, True, mutable=True)
        return optax.softmax_cross_entropy_with_integer_labels(logits, train.y[:20]).mean()

    @jax.jit
    def step(params, state):
        value, gradient = jax.value_and_grad(loss)(params)
        update, state = optimizer.update(gradient, state)
        return optax.apply_updates(params, update), state, value

    params, state = variables["params"], optimizer.init(variables["params"])
    for _ in range(150):
        params, state, value = step(params, state)
    assert value < np.log(10) / 2  # half the loss of guessing
