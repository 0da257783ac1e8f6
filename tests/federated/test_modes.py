"""However a model learns its mode, it trains and predicts as the one that is told by `train`."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from normfed import federated
from normfed.adapters import linen
from normfed.config.rules import Rules
from normfed.errors import InputError

KEY = jax.random.key(0)
X = np.random.default_rng(0).normal(3, 2, (8, 64)).astype("f4")
REAL = np.ones(len(X), bool)


def layers(x, train):
    return nn.Dropout(0.5, deterministic=not train)(nn.BatchNorm(not train, epsilon=0)(x))


class Mutable(nn.Module):
    @nn.compact
    def __call__(self, x):
        return layers(x, self.is_mutable_collection("batch_stats"))


class MutableInSetup(nn.Module):
    """Its argument is only for the dropout."""

    def setup(self):
        self.norm = nn.BatchNorm(not self.is_mutable_collection("batch_stats"), epsilon=0)
        self.dropout = nn.Dropout(0.5)

    def __call__(self, x, train):
        return self.dropout(self.norm(x), deterministic=not train)


class Random(nn.Module):
    @nn.compact
    def __call__(self, x):
        return layers(x, self.has_rng("dropout"))


class Field(nn.Module):
    train: bool | None = True

    @nn.compact
    def __call__(self, x):
        return layers(x, self.train)


class FieldOrArgument(Field):
    @nn.compact
    def __call__(self, x, train=None):
        return layers(x, nn.merge_param("train", self.train, train))


class Unheard(nn.Module):
    phase: str = "fit"

    @nn.compact
    def __call__(self, x, mask=None):
        return layers(x, self.phase == "fit")


class Inference(nn.Module):
    @nn.compact
    def __call__(self, x, inference=True):
        return layers(x, not inference)


class Keyed(nn.Module):
    @nn.compact
    def __call__(self, x, train, rngs: jax.Array):
        x = nn.BatchNorm(not train, epsilon=0)(x)
        return nn.Dropout(0.5, deterministic=not train)(x, rng=rngs)


class Layers(nnx.Module):
    def __init__(self, training=True):
        self.norm, self.training = nnx.BatchNorm(64, epsilon=0, rngs=nnx.Rngs(0)), training
        self.dropout = nnx.Dropout(0.5, rngs=nnx.Rngs(0))

    def run(self, x, train, **options):
        return self.dropout(self.norm(x, not train), deterministic=not train, **options)


class Attribute(Layers):
    def __call__(self, x):
        return self.run(x, self.training)


class AlwaysTraining(Layers):
    def __call__(self, x):
        return self.run(x, True)


class OptionalStreams(Layers):
    def __call__(self, x, rngs=None):
        x = self.norm(x)
        return x if rngs is None else 2 * x * jax.random.bernoulli(rngs.dropout(), 0.5, x.shape)


class TakesKey(Layers):
    def __call__(self, x, train, rngs: jax.Array):
        return self.run(x, train, rngs=jax.random.split(rngs)[0])


MODELS = {
    "mutable": Mutable,
    "mutable in setup": MutableInSetup,
    "has_rng": Random,
    "field": Field,
    "field that is off": lambda: Field(False),
    "field that is unset": lambda: Field(None),
    "field or argument": FieldOrArgument,
    "unheard of": Unheard,
    "inference": Inference,
    "key": Keyed,
    "sequential": lambda: nn.Sequential([nn.BatchNorm(epsilon=0), nn.Dropout(0.5)]),
    "sequential in training": lambda: nn.Sequential([lambda x: x, Field()]),
    "sequential of blocks": lambda: nn.Sequential([lambda x: x, Inference()]),
    "nnx attribute": Attribute,
    "nnx attribute that is off": lambda: Attribute(False),
    "nnx always training": AlwaysTraining,
    "nnx optional streams": OptionalStreams,
    "nnx key": TakesKey,
    "nnx sequential": lambda: nnx.Sequential(lambda x: x, TakesKey()),
}


def adapted(module, **options):
    is_nnx = isinstance(module, nnx.Module)
    variables = module if is_nnx else linen.Wrapper(module).init(KEY, X)
    model = federated.adapt(module, variables, X.shape[1:], **options)
    return model, model.flatten(variables)


@pytest.mark.parametrize("name", MODELS)
def test_training_uses_the_batch_and_drops_out_and_evaluation_does_neither(name):
    model, variables = adapted(MODELS[name]())
    assert len(model.layers.momentum) == 1 and not model.layers.batch_only
    training = np.asarray(model.apply(variables, X, REAL, train=True).logits)
    assert np.mean(training == 0) == pytest.approx(0.5, abs=0.11)  # Five standard errors.
    expected = np.where(training == 0, 0, 2 * (X - X.mean(0)) / X.std(0))
    np.testing.assert_allclose(training, expected, atol=1e-4)
    # The running mean is 0 and the variance 1.
    np.testing.assert_allclose(model.apply(variables, X, REAL, record=True).logits, X, 1e-6)


@pytest.mark.parametrize(
    ("name", "is_plain"),
    [("mutable", True), ("field", True), ("sequential", False), ("unheard of", False)],
)
def test_the_linen_module_for_evaluation_is_wrapped_only_if_flax_could_not_apply_it(name, is_plain):
    model, variables = adapted(MODELS[name](), check_padding=False)
    module = model.for_evaluation(model.unflatten(variables))
    assert isinstance(module, nn.Module) == is_plain
    np.testing.assert_allclose(module.apply(model.unflatten(variables), X), X, 1e-6)


def test_the_nnx_module_for_evaluation_is_a_copy_whose_own_attribute_follows():
    original = Attribute()
    model, variables = adapted(original, check_padding=False)
    variables["params", "norm", "scale"] *= 3
    np.testing.assert_allclose(model.for_evaluation(model.unflatten(variables))(X), 3 * X, 1e-6)
    assert original.training and original.norm.scale[0] == 1


def test_without_the_rule_only_an_argument_sets_the_mode():
    rules = dataclasses.replace(Rules(), adapter_follows_model=False)
    model, variables = adapted(Mutable(), rules=rules)
    assert np.mean(model.apply(variables, X, REAL).logits == 0) > 0.3


class OnTheBatch(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(False, name="norm")(x)


def test_a_model_that_is_told_its_mode_and_still_asks_for_the_batch_is_marked():
    assert adapted(OnTheBatch())[0].layers.batch_only == (("norm",),)


class ReadsScope(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.BatchNorm(not self.scope.is_mutable_collection("batch_stats"), name="norm")(x)


def test_a_batch_norm_that_would_use_the_batch_only_under_normfed_is_refused():
    with pytest.raises(InputError, match="norm learns its mode in a way that normfed cannot set"):
        adapted(ReadsScope())


class Noise(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + jax.random.normal(self.make_rng("noise"), x.shape)


class Flagged(nn.Module):
    def __call__(self, x, testing=True):
        return x


@pytest.mark.parametrize(
    ("module", "message"),
    [
        (nn.Sequential([jnp.tanh, Noise()]), r"layers_1 \(Noise\) draws random numbers in eval"),
        (Flagged(), "argument 'testing'.*name it `train`"),
    ],
)
def test_a_mode_that_cannot_be_set_is_refused_by_name(module, message):
    with pytest.raises(InputError, match=message):
        federated.adapt(module, {}, X.shape[1:])
