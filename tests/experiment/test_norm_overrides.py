"""Norms by place, and norms that change weight layers, against networks written out by hand."""

import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from normfed import data, experiment, federated, linen, models, report
from normfed import nnx as our_nnx
from normfed.adapters.samples import QUICK_COMPILATION, sample_variables
from normfed.adapters.swaps.places import NormPlace
from normfed.cli import arguments
from normfed.config import methods
from normfed.config.settings import Settings
from normfed.errors import InputError
from normfed.experiment import model as model_building
from normfed.experiment import unused
from tests.experiment import tiny
from tests.federated import toy

IMAGES = np.random.default_rng(0).normal(size=(5, 4, 4, 3)).astype("f4")
EXAMPLE = jax.ShapeDtypeStruct(IMAGES.shape[1:], jnp.float32)
SMALL = {"rho": 0.001, "use_bias": False}


class Net(nn.Module):
    """The names mislead: the norm `dense` follows the convolution."""

    first: str = "batch"
    second: str = "batch"

    @nn.compact
    def __call__(self, x, train):
        def norm(kind, name):
            return {
                "batch": lambda: nn.BatchNorm(not train, momentum=0.9, name=name),
                "layer": lambda: nn.LayerNorm(1e-5, name=name),
                "fedws": lambda: nn.GroupNorm(2, epsilon=1e-5, name=name),
            }.get(kind, lambda: lambda x: x)()

        classes = {"whitened": linen.WhitenedConv, "fedwon": linen.StandardizedConv}
        conv = classes.get(self.first, linen.StandardizedConv if self.first == "fedws" else nn.Conv)
        dense = linen.StandardizedDense if self.second in (*classes, "fedws") else nn.Dense
        of_conv, of_dense = (SMALL if each == "fedws" else {} for each in (self.first, self.second))
        x = conv(8, (3, 3), 2, padding=1, name="a", **of_conv)(x)
        x = nn.relu(norm(self.first, "dense")(x)).reshape(len(x), -1)
        x = nn.relu(norm(self.second, "conv")(dense(8, name="b", **of_dense)(x)))
        return nn.Dense(3, name="c")(linen.FeatureNorm(1e-5)(x) if self.first == "feature" else x)


class NNXNet(nnx.Module):
    def __init__(self, first="batch", second="batch"):
        def norm(kind):
            return {
                "batch": lambda: nnx.BatchNorm(8, momentum=0.9, rngs=nnx.Rngs(0)),
                "layer": lambda: nnx.LayerNorm(8, epsilon=1e-5, rngs=nnx.Rngs(0)),
                "fedws": lambda: nnx.GroupNorm(8, 2, epsilon=1e-5, rngs=nnx.Rngs(0)),
            }.get(kind, lambda: lambda x: x)()

        def options(kind):
            def spread(key, shape, dtype):  # Drawing would take a compilation.
                return jnp.asarray(np.random.default_rng(1).normal(0, 0.3, shape), dtype)

            return {
                "kernel_init": spread,
                "rngs": nnx.Rngs(0),
                **(SMALL if kind == "fedws" else {}),
            }

        classes = {"whitened": our_nnx.WhitenedConv, "fedwon": our_nnx.StandardizedConv}
        conv = classes.get(first, our_nnx.StandardizedConv if first == "fedws" else nnx.Conv)
        dense = our_nnx.StandardizedLinear if second in (*classes, "fedws") else nnx.Linear
        self.a, self.dense = conv(3, 8, (3, 3), 2, padding=1, **options(first)), norm(first)
        self.b, self.conv = dense(32, 8, **options(second)), norm(second)
        self.features = our_nnx.FeatureNorm(epsilon=1e-5) if first == "feature" else lambda x: x
        self.c = nnx.Linear(8, 3, **options(""))

    def __call__(self, x):
        x = nnx.relu(self.dense(self.a(x))).reshape(len(x), self.b.in_features)
        return self.c(self.features(nnx.relu(self.conv(self.b(x)))))


class Takes(nn.Module):
    """`Net`, for a model that takes `norm`."""

    norm: models.Norm

    @nn.compact
    def __call__(self, x, train):
        x = self.norm.first_conv(8, (3, 3), 2, padding=1, name="a")(x)
        x = self.norm.with_relu(x, train, groups=2, name="dense").reshape(len(x), -1)
        x = nn.relu(self.norm(self.norm.dense(8, name="b")(x), train, groups=2, name="conv"))
        return nn.Dense(3, name="c")(self.norm.features(x, train))


def settings_of(norm="batch", overrides="", name="Takes", **more):
    name = f"{__name__}:{name}" if name[0].isupper() else name
    values = {"name": name, "norm": norm, "norm_overrides": overrides, **more}
    chosen = Settings() | {key: each.default for key, each in methods.method_fields().items()}
    return chosen | {f"model.{key}": value for key, value in values.items()}


@pytest.fixture
def unchecked(monkeypatch):
    """The check of padding takes a compilation."""
    monkeypatch.setattr("normfed.adapters.padding.check", lambda *_: None)


def behaviour(built):
    """The initial variables, and both modes' outputs for other variables."""
    model, mask = built.model, np.ones(len(IMAGES), bool)

    def run(variables):
        outputs = [
            model.apply(variables, IMAGES, mask, train=mode).logits for mode in (True, False)
        ]
        return model.flatten(built.initialize(0)), outputs

    return jax.jit(run, compiler_options=QUICK_COMPILATION)(sample_variables(model.shapes))


CASES = [
    ("batch", "dense:layer", ("batch", "layer")),
    ("batch", "conv:whitened", ("whitened", "batch")),
    ("fedwon", "/conv:batch", ("fedwon", "batch")),
    ("batch", "*:layer, conv:none,/conv:fedws", ("none", "fedws")),
    *((kind, "", (kind, kind)) for kind in ("whitened", "fedwon", "fedws", "feature")),
]


@pytest.mark.parametrize(
    ("name", "norm", "overrides", "by_hand"),
    [
        pytest.param(name, *case, marks=[pytest.mark.slow] * bool(number))
        for name in ("Net", "NNXNet", "Takes")
        for number, case in enumerate(CASES)
        if name != "Takes" or case[1]
    ],
)
def test_the_model_equals_the_one_written_by_hand(name, norm, overrides, by_hand, unchecked):
    settings = settings_of(norm, overrides, name, replace_norms=norm != "batch")
    built = model_building.build(settings, None, EXAMPLE, 3)
    module = (NNXNet if name == "NNXNet" else Net)(*by_hand)
    plain = model_building.build(settings_of(), module, EXAMPLE, 3)
    assert built.model.shapes == plain.model.shapes
    toy.assert_close(behaviour(built), behaviour(plain), atol=1e-4)
    for role in "weights", "momentum", "normalized_by", "head":
        assert getattr(built.model.layers, role) == getattr(plain.model.layers, role)


@pytest.mark.parametrize("name", ["Net", "NNXNet", "Takes"])
def test_a_places_name_names_it_alone(name):
    places = model_building.norm_places(settings_of(name=name), None, EXAMPLE, 3)
    assert places == [
        NormPlace("/dense", "conv", "batch", (2, 2, 8)),
        NormPlace("/conv", "dense", "batch", (8,)),
    ]
    settings = settings_of(name=name, overrides=f"{places[0].name}:none")
    found = model_building.norm_places(settings, None, EXAMPLE, 3)
    assert found == [places[0]._replace(kind="none"), places[1]]


def test_a_signals_override_takes_in_time_and_whitens_the_first_layer():
    x = np.random.default_rng(0).normal(size=(2, 16, 6)).astype("f4")
    example = jax.ShapeDtypeStruct(x.shape[1:], x.dtype)
    places = model_building.norm_places(settings_of(name="cnn1d"), None, example, 3)
    assert [place.shape for place in places] == [(8, 32), (4, 64), (2, 64)]
    for kind in "group", "whitened":
        both = settings_of("batch", f"conv:{kind}", "cnn1d"), settings_of(kind, "", "cnn1d")
        adapted = [model_building.build(each, None, example, 3).model for each in both]
        ours, expected = (
            str(jax.make_jaxpr(model.apply)(model.shapes, x, np.ones(2, bool))) for model in adapted
        )
        assert re.sub("0x[0-9a-f]+", "", ours) == re.sub("0x[0-9a-f]+", "", expected)


class Function(nn.Module):
    function: object

    @nn.compact
    def __call__(self, x):
        return self.function(self, x)


def conv(x):
    return nn.Conv(3, (3, 3))(x)


class Step(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.LayerNorm(name="norm[1],a")(conv(x)), None


def interleaved(module, x):
    early, late = conv(x), nn.Dense(3)(x)
    return nn.LayerNorm()(nn.max_pool(nn.relu(early), (1, 1))) + nn.LayerNorm()(late)


def squeezed(module, x):
    x = conv(x)
    return nn.LayerNorm()(x * nn.sigmoid(nn.Dense(3)(x.mean((1, 2))))[:, None, None])


def bare(module, x):
    x = x @ module.param("kernel", nn.initializers.ones, (3, 3))
    return nn.LayerNorm()(x)


def scanned(module, x):
    return nn.scan(Step, {"params": 0}, split_rngs={"params": True}, length=2)()(x, None)[0]


class Residual(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + conv(nn.LayerNorm()(x)), None


def scanned_sum(module, x):
    stack = nn.scan(Residual, {"params": 0}, split_rngs={"params": True}, length=2)
    return stack()(conv(x), None)[0]


def patches_as_tokens(module, x):
    x = conv(x).reshape(len(x), -1, 3)
    return nn.LayerNorm()(x + nn.Dense(3)(x))


def pre_activation(module, x):
    x = conv(x)
    return nn.LayerNorm()(x + conv(nn.LayerNorm()(x)))


@pytest.mark.parametrize(
    ("function", "after", "standardized"),
    [
        (interleaved, ["conv", "dense"], ["Conv_0", "Dense_0"]),
        (squeezed, ["conv"], ["Conv_0"]),
        (scanned, ["conv"], ["ScanStep_0/Conv_0"]),
        (scanned_sum, ["conv"], ["Conv_0", "ScanResidual_0/Conv_0"]),
        (patches_as_tokens, ["dense"], "residual sum"),
        (pre_activation, ["conv", "conv"], ["Conv_0", "Conv_1"]),
        (lambda _, x: nn.LayerNorm()(jax.image.resize(conv(x), (len(x), 8, 8, 3), "linear")),
         ["conv"], ["Conv_0"]),
        (bare, ["dense"], "writes out itself"),
        (lambda _, x: conv(nn.LayerNorm()(x)), [""], "no convolution or dense layer"),
        (lambda _, x: nn.LayerNorm()(nn.Dense(3)(x) + nn.Dense(3)(x)), ["dense"], "residual sum"),
        (lambda _, x: nn.LayerNorm()(nn.ConvTranspose(3, (2, 2))(x)), ["conv"], "no plain Conv"),
        (lambda _, x: nn.LayerNorm()(nn.WeightNorm(nn.Dense(3))(x)), ["dense"], "no plain Conv"),
    ],
)  # fmt: skip
def test_a_place_follows_from_what_the_model_computes(function, after, standardized):
    module = Function(function)
    places = model_building.norm_places(settings_of(), module, EXAMPLE, 3)
    assert [place.after for place in places] == after
    overrides = ",".join(f"{place.name}:fedwon" for place in places)
    if isinstance(standardized, str):
        with pytest.raises(InputError, match=f"fedwon cannot go in at LayerNorm_0.*{standardized}"):
            experiment.replace_norms(module, None, EXAMPLE.shape, overrides=overrides)
        return
    new = experiment.replace_norms(module, None, EXAMPLE.shape, overrides=overrides)
    shapes = jax.eval_shape(new.init, jax.random.key(0), IMAGES)
    keys = federated.adapt(new, shapes, EXAMPLE.shape, check_padding=False).shapes
    assert ["/".join(key[1:-1]) for key in keys if key[-1] == "gain"] == standardized
    assert not [key for key in keys if key[-1] == "scale"]


def test_whitened_only_standardizes_a_shortcut_that_has_nothing_to_whiten():
    def block(wide, narrow, norm):
        return Function(
            lambda _, x: norm(wide(4, (3,), name="a")(x)) + norm(narrow(4, (1,), name="b")(x))
        )

    x = np.random.default_rng(0).normal(size=(2, 5, 6)).astype("f4")
    old = block(nn.Conv, nn.Conv, lambda x: nn.LayerNorm()(x))
    new = experiment.replace_norms(old, models.Norm("whitened"), x.shape[1:])
    by_hand = block(linen.WhitenedConv, linen.StandardizedConv, lambda x: x)
    variables = jax.tree.map(
        lambda like: np.random.default_rng(1).normal(size=like.shape).astype("f4"),
        jax.eval_shape(by_hand.init, jax.random.key(0), x),
    )
    both = jax.jit(lambda v: (new.apply(v, x), by_hand.apply(v, x)))(variables)
    toy.assert_close(*both)


@pytest.mark.slow
@pytest.mark.parametrize("kind", list(methods.REGISTRY["model.norm"]))
def test_every_norm_gives_every_kind_of_model_the_same_variables(kind, unchecked):
    def shapes(name, norm, overrides=""):
        settings = settings_of(norm, overrides, name, replace_norms=not overrides)
        found = model_building.build(settings, None, EXAMPLE, 3).model.shapes
        # A swapped filter response norm leaves the activation to the model.
        return {key: value for key, value in found.items() if key[-1] != "threshold"}

    expected = shapes("Takes", kind)
    assert shapes("Net", kind) == shapes("NNXNet", kind) == expected
    if kind != "feature":
        assert shapes("Takes", "fedws", f"*:{kind}") == expected


@pytest.mark.parametrize(
    ("name", "overrides", "message"),
    [
        ("Net", "norm*:layer", r"'norm\*' names no norm.*/dense \(after conv\), /conv \(after"),
        ("small_cnn", "dense:layer", r"places: norm1 \(after conv\), norm2 \(after conv\)\.$"),
        ("Net", "dense:lyer", "'lyer' is not one of: none, batch"),
        ("Net", "layer", "must be WHERE:NORM"),
        ("Takes", "dense:feature", "Set model.norm=feature"),
        ("Net", "dense:instance", r"does not fit an input of shape \(8,\), as at /conv"),
        ("vit", "norm2_1:fedwon", "at norm2_1.*residual sum"),
    ],
)
def test_an_override_that_makes_no_sense_is_refused(name, overrides, message):
    with pytest.raises(InputError, match=message):
        model_building.build(settings_of("batch", overrides, name), None, EXAMPLE, 3)


def test_an_override_may_not_show_a_token_its_future(tmp_path):
    text = data.from_arrays(np.arange(400).reshape(40, 10) % 7 + 1, None, labels="tokens")
    changes = {"model.name": "transformer", "model.norm_overrides": "norm_last:instance"}
    with pytest.raises(InputError, match="instance mixes the time steps"):
        tiny.run(tmp_path, changes, dataset=text)


def test_a_policy_needs_a_batch_norm_that_remains(tmp_path, unchecked):
    changes = {"model.name": "mlp", "statistics.policy": "freeze"}
    setup = tiny.set_up(tiny.config(changes | {"model.norm_overrides": "norm2:layer"}))
    assert setup.programs.federation.roles.uploaded_layers == (("norm1",),)
    with pytest.raises(InputError, match="the model has none"):
        tiny.set_up(tiny.config(changes | {"model.norm_overrides": "dense:layer"}))


def test_the_flags_take_several_entries():
    both = {"model.norm_overrides": "dense:layer,conv:group", "rounds": 3}
    variant = "a:model.norm_overrides=dense:layer,conv:group,rounds=3"
    assert arguments.parse_variants([variant]) == {"a": both}
    swept = arguments.parse_sweep(['model.norm_overrides=,dense:layer,"a:none,b:rms"'])
    assert swept == {"model.norm_overrides": ["", "dense:layer", "a:none,b:rms"]}


@pytest.mark.slow
def test_a_sweep_of_overrides_is_labelled_resumed_and_loaded(tmp_path):
    values = {"model.norm_overrides": ["", "dense:group"]}
    config = tiny.config({"rounds": 0, "model.num_groups": 2})
    plain, folder = experiment.sweep(config, tmp_path / "sweep", values, report=False)
    for alone_or_not in folder, tmp_path / "sweep":
        assert "\nown model with dense:group  " in report.format_table(alone_or_not)
    before, first = (experiment.load(each).variables["params"] for each in (plain, folder))
    toy.assert_close(first, before, atol=0)
    with pytest.raises(InputError, match=r"model\.norm_overrides='dense:group', not ''"):
        experiment.run(tiny.config({"model.norm_overrides": ""}), folder)

    result = experiment.run(tiny.config({"rounds": 1}), folder, report=False)
    assert "batch_stats" not in result.variables
    digits = data.load("digits")
    x = data.scale(digits.test.x[:9], data.fit_scaling(digits.train.x))
    toy.assert_close(result.module.apply(result.variables, x), result.predict(digits.test.x[:9]))
    start = tiny.set_up(tiny.config({"initial_variables": str(folder / "model.msgpack")}))
    toy.assert_close(start.first_variables(), result.variables, atol=0)


class Stacked(nnx.Module):
    def __init__(self, dense, norm):
        def block(key):
            rngs = nnx.Rngs(key)
            return nnx.Sequential(dense(3, 3, rngs=rngs), *[nnx.BatchNorm(3, rngs=rngs)] * norm)

        self.stack = nnx.vmap(block)(jax.random.split(jax.random.key(0), 2))

    def __call__(self, x):
        axes = {"in_axes": (nnx.Carry, 0), "out_axes": nnx.Carry}
        return nnx.scan(lambda x, block: jnp.tanh(block(x)), **axes)(x, self.stack)


@pytest.mark.slow
def test_a_stack_of_nnx_layers_keeps_its_kernels_under_fedwon():
    new = experiment.replace_norms(Stacked(nnx.Linear, True), models.Norm("fedwon"), EXAMPLE.shape)
    run = nnx.jit(Stacked.__call__)
    toy.assert_close(run(new, IMAGES), run(Stacked(our_nnx.StandardizedLinear, False), IMAGES))


class Gain(nn.Module):
    is_norm = True

    def setup(self):
        self.gain = self.param("gain", nn.initializers.ones, ())

    def __call__(self, x):
        return x * self.gain


class WithSetup(nn.Module):
    def setup(self):
        self.dense, self.conv = nn.remat(nn.Dense)(4), nn.jit(nn.Conv)(4, (1, 1))
        self.norms = [Gain(), Gain(), Gain()]

    def __call__(self, x):
        return self.norms[2](self.norms[1](self.dense(self.norms[0](self.conv(x)))))


def test_the_norms_that_no_override_names_stay_as_they_are():
    new = experiment.replace_norms(WithSetup(), None, EXAMPLE.shape, overrides="*_[01]:fedwon")
    shapes = jax.eval_shape(new.init, jax.random.key(0), IMAGES)["params"]
    standardized = {"kernel", "bias", "gain"}
    expected = {"conv": standardized, "dense": standardized, "norms_2": {"gain"}}
    assert {name: set(own) for name, own in shapes.items()} == expected


def test_an_overrides_own_fields_have_an_effect_and_no_others(tmp_path, unchecked):
    changes = {"model.name": "mlp", "model.norm_overrides": "norm2:dynamic_tanh"}
    config = tiny.config(changes | {"model.dynamic_tanh_alpha": 0.25})
    assert "model.dynamic_tanh_alpha" not in unused.unused_fields(tiny.settings(config))
    assert tiny.set_up(config).first_variables()["params"]["norm2"]["alpha"] == 0.25
    with pytest.raises(InputError, match="norm=batch or dynamic_tanh does not use it"):
        tiny.run(tmp_path, changes | {"model.num_groups": 2})
    with pytest.raises(InputError, match="your own model brings its own layers"):
        tiny.run(tmp_path, {"model.norm": "rms", "model.norm_overrides": "dense:layer"})
