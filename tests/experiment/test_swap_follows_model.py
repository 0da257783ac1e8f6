"""What a swapped norm takes from the model: its settings, its ties and its view of time."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from normfed import data, experiment, federated, models
from normfed.config.rules import Rules
from normfed.errors import InputError
from normfed.experiment import model as model_building
from tests.experiment import tiny
from tests.federated import toy

KEY = jax.random.key(0)
STEPS = np.random.default_rng(0).normal(1, 2, (4, 9, 8)).astype("f4")
ROWS = STEPS[:, 0]
OFF = dataclasses.replace(Rules(), swap_follows_model=False)


class Function(nn.Module):
    function: object

    @nn.compact
    def __call__(self, x, train):
        return self.function(self, x, train)


def standardized(x, axes, epsilon=1e-5):
    x = np.asarray(x, float)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + epsilon)


@pytest.mark.parametrize(
    ("settings", "rules", "epsilon", "momentum"),
    [
        ({}, Rules(), 0.5, 0.6),
        ({"epsilon": 1e-5}, Rules(), 1e-5, 0.6),
        ({"momentum": 0.9}, Rules(), 0.5, 0.9),
        ({}, OFF, 1e-5, 0.9),
    ],
)
@pytest.mark.parametrize("is_nnx", [False, True])
def test_batch_norm_keeps_the_epsilon_and_momentum_that_are_unset(
    is_nnx, settings, rules, epsilon, momentum
):
    old = {"momentum": 0.6, "epsilon": 0.5}
    module = Function(lambda m, x, train: nn.BatchNorm(not train, **old, name="norm")(x))
    if is_nnx:
        module = nnx.Sequential(nnx.BatchNorm(8, **old, rngs=nnx.Rngs(0)))
    new = experiment.replace_norms(module, models.Norm("batch", **settings), (8,), rules=rules)
    if is_nnx:
        y, mean = new(ROWS), new.layers[0].mean[...]
    else:
        y, state = new.apply(new.init(KEY, ROWS, True), ROWS, True, mutable=["batch_stats"])
        mean = state["batch_stats"]["norm"]["mean"]
    toy.assert_close(y, standardized(ROWS, 0, epsilon))
    toy.assert_close(mean, (1 - momentum) * ROWS.mean(0))


def test_another_kind_of_norm_keeps_the_epsilon_too():
    module = Function(lambda m, x, train: nn.RMSNorm(0.5)(x))
    new = experiment.replace_norms(module, models.Norm("layer"), (8,))
    toy.assert_close(new.apply(new.init(KEY, ROWS), ROWS), standardized(ROWS, 1, 0.5))


class Twins(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.a, self.b = (
            nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), nnx.LayerNorm(8, rngs=rngs))
            for _ in range(2)
        )
        self.c = nnx.Sequential(nnx.Linear(8, 8, rngs=rngs), self.b.layers[1])
        self.b.layers[1].scale = self.weight = self.a.layers[1].scale

    def __call__(self, x):
        return self.c(self.b(self.a(x))) * self.weight[None]


@pytest.mark.parametrize("kind", ["batch", "group", "dynamic_tanh"])
def test_layers_and_scales_that_were_tied_stay_so(kind):
    old = Twins()
    new = experiment.replace_norms(old, models.Norm(kind), (8,))
    a, b, c = (block.layers[1] for block in (new.a, new.b, new.c))
    assert b is c and a.scale is b.scale is new.weight is not old.weight
    assert a.bias is not b.bias
    scales = [key for key in federated.adapt(new, new, (8,)).shapes if key[-1] == "scale"]
    assert scales == [("params", "a", "layers", "1", "scale")]


@pytest.mark.parametrize("kind", ["group", "none"])
def test_the_variables_of_a_swapped_model_update_only_a_model_with_that_swap(kind):
    def swapped(kind):
        return experiment.replace_norms(Twins(), models.Norm(kind), (8,))

    model = federated.adapt(swapped(kind), swapped(kind), (8,), check_padding=False)
    trained = model.unflatten({key: jnp.full(x.shape, 0.5) for key, x in model.shapes.items()})
    for other in Twins(), swapped("layer"):
        with pytest.raises(ValueError, match=f"needs_replace_norms_with_{kind}"):
            nnx.update(other, trained)
    nnx.update(right := swapped(kind), trained)
    assert np.all(right.weight[...] == 0.5)
    assert model.flatten(trained).keys() == model.shapes.keys()


def conv(x, size=3, **options):
    return nn.Conv(8, (size,), **options)(x)


def padded(x, mode):
    return conv(jnp.pad(x, ((0, 0), (4, 0), (0, 0)), mode), padding="VALID", kernel_dilation=2)


class Padded(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return padded(x, "constant"), None


STACK = {"variable_axes": {"params": 0}, "split_rngs": {"params": True}, "length": 2}


def batch_norm(x):
    return nn.BatchNorm(False, name="norm")(x)


def normalized(before, norm=batch_norm, kind="layer", rules=Rules(), x=STEPS):  # noqa: B008
    """What goes into a classifier's swapped norm, and what comes out."""

    def function(module, x, train):
        x = before(x)
        module.sow("intermediates", "seen", (x, y := norm(x)))
        return y.mean(1)

    new = experiment.replace_norms(Function(function), models.Norm(kind), x.shape[1:], rules=rules)
    variables = {"params": new.init(KEY, x)["params"]}
    return new.apply(variables, x, mutable=["intermediates"])[1]["intermediates"]["seen"][0]


@pytest.mark.parametrize(
    ("before", "axes"),
    [
        (conv, (1, 2)),
        (lambda x: conv(x, 2, padding="VALID"), (1, 2)),
        (lambda x: conv(x, 1), (1, 2)),
        (lambda x: nn.max_pool(nn.relu(conv(x, strides=2)), (2,), (2,)), (1, 2)),
        (lambda x: nn.Dense(8)(conv(x)), 2),
        (lambda x: conv(x, padding="CAUSAL"), 2),
        (lambda x: conv(conv(x, 1), padding=[(2, 0)]), 2),
        (lambda x: conv(x, padding=2)[:, :-2], 2),
        (lambda x: padded(x, "constant"), 2),
        (lambda x: padded(x, "edge"), 2),
        (lambda x: conv(conv(x, padding="CAUSAL")), (1, 2)),
        (lambda x: nn.scan(Padded, **STACK)()(x, None)[0], 2),
    ],
)
@pytest.mark.slow
def test_layer_norm_takes_time_after_a_convolution_that_is_not_causal(before, axes):
    x, y = normalized(before)
    toy.assert_close(y, standardized(x, axes), atol=1e-4)


@pytest.mark.parametrize(
    ("norm", "rules", "axes"),
    [
        (lambda x: nn.GroupNorm(2, epsilon=1e-5)(x), Rules(), (1, 3)),
        (lambda x: nn.InstanceNorm(1e-5)(x), Rules(), (1, 3)),
        (lambda x: nn.LayerNorm(1e-5, reduction_axes=(1, 2))(x), Rules(), (1, 3)),
        (lambda x: nn.LayerNorm(1e-5)(x), Rules(), 3),
        (batch_norm, OFF, 3),
    ],
)
def test_group_norm_takes_time_only_if_the_old_layer_did(norm, rules, axes):
    x, y = normalized(conv, norm, "group", rules)
    toy.assert_close(y, standardized(x.reshape(4, 9, 2, 4), axes).reshape(x.shape), atol=1e-4)


def test_a_check_that_reads_values_is_refused_without_the_cpu_platform():
    jax.devices()  # They are chosen by now, so the setting below only shows in the config.
    before = jax.config.values["jax_platforms"]
    jax.config.update("jax_platforms", "cuda")
    try:
        with pytest.raises(InputError, match="JAX_PLATFORMS=cuda,cpu"):
            normalized(lambda x: padded(x, "constant"))
    finally:
        jax.config.update("jax_platforms", before)


def test_an_nnx_net_with_its_channels_first_takes_time_too():
    rngs = nnx.Rngs(0)
    front = nnx.Sequential(nnx.Conv(8, 4, 3, rngs=rngs), lambda x: x.swapaxes(1, 2))
    module = nnx.Sequential(front, nnx.BatchNorm(4, axis=1, rngs=rngs))
    new = experiment.replace_norms(module, models.Norm("layer"), STEPS.shape[1:])
    toy.assert_close(new(STEPS), standardized(front(STEPS), (1, 2)), atol=1e-4)


def causal_heads(module, x, train):
    """Nothing but its output shows that it is causal."""
    x = jnp.cumsum(conv(x, 1), 1)
    x = nn.BatchNorm(not train)(x).reshape(*x.shape[:2], 2, 4)
    return nn.BatchNorm(not train)(x).reshape(*x.shape[:2], 8)


@pytest.mark.slow
def test_a_causal_model_sees_no_future_through_a_swapped_norm():
    new = experiment.replace_norms(Function(causal_heads), models.Norm("layer"), STEPS.shape[1:])
    variables = new.init(KEY, STEPS)
    toy.assert_close(new.apply(variables, STEPS)[:, :3], new.apply(variables, STEPS[:, :3]))
    with pytest.raises(InputError, match=r"model\.norm=instance .* would see the future"):
        experiment.replace_norms(Function(causal_heads), models.Norm("instance"), STEPS.shape[1:])


class Text(nn.Module):
    """A causal model that places its norm on (batch, time, features), or with an axis of heads."""

    num_classes: int
    norm: models.Norm
    heads: bool = False

    @nn.compact
    def __call__(self, x, train):
        x = jnp.cumsum(nn.Embed(self.num_classes, 8)(x), 1)
        y = x.reshape(*x.shape[:2], 2, 4) if self.heads else x
        y = self.norm(y, train, groups=2, name="norm")
        return nn.Dense(self.num_classes)(y.reshape(x.shape))


@pytest.mark.parametrize(
    ("kind", "heads", "is_refused"),
    [("batch", False, False), ("layer", False, False), ("layer", True, True)]
    + [(kind, False, True) for kind in ("instance", "batch_fixed")],
)
def test_a_model_that_takes_the_norm_sees_no_future_through_it(kind, heads, is_refused, registry):
    experiment.register("model.name", "text", Text)
    settings = tiny.settings(tiny.config({"model.name": "text", "model.norm": kind}))
    arguments = settings | {"model.heads": heads}, None, jax.ShapeDtypeStruct((6,), jnp.int32), 5
    if is_refused:
        with pytest.raises(InputError, match=f"model.norm={kind} .* would see the future"):
            model_building.build(*arguments)
    else:
        assert model_building.build(*arguments).model.output_shape == (6, 5)


class Spectral(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.dense = nnx.SpectralNorm(nnx.Linear(64, 16, rngs=rngs), rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(16, rngs=rngs), nnx.Dropout(0.1, rngs=rngs)
        self.head = nnx.WeightNorm(nnx.Linear(16, 10, rngs=rngs), rngs=rngs)

    def __call__(self, x):
        return self.head(self.dropout(nnx.relu(self.norm(self.dense(x.reshape(len(x), -1))))))


@pytest.mark.slow
def test_a_swapped_runs_variables_give_the_right_model_or_an_error(tmp_path):
    changes = {"model.replace_norms": True, "model.norm": "group", "rounds": 2}
    tiny.run(tmp_path, changes | {"rounds": 1}, model=Spectral())
    result, digits = tiny.run(tmp_path, changes, model=Spectral()), data.load("digits")
    x, expected = digits.test.x[:9], result.predict(digits.test.x[:9])
    x = data.scale(x, data.fit_scaling(digits.train.x))
    with pytest.raises(ValueError, match="needs_replace_norms_with_group"):
        nnx.update(Spectral(), result.variables)

    swapped = experiment.replace_norms(Spectral(), models.Norm("group"), (8, 8, 1))
    nnx.update(swapped, result.variables)
    swapped.eval()
    toy.assert_close(swapped(x), expected)
    toy.assert_close(result.module(x), expected)
