"""The adapter, on models that someone else might write."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from normfed import federated, models
from normfed.adapters.samples import sample_variables
from normfed.adapters.variables import flatten, unflatten
from normfed.errors import InputError
from normfed.federated import policies
from tests.federated import toy

IMAGES = np.random.default_rng(0).normal(size=(len(toy.X), 6, 6, 2)).astype("f4")


class Shifted(nn.BatchNorm):
    @nn.compact
    def __call__(self, x, train):
        return super().__call__(x + 1, not train)


class Block(nn.Module):
    def setup(self):
        self.first, self.second = nn.Conv(4, (3, 3)), nn.BatchNorm(use_bias=False, axis=(1, 3))

    def __call__(self, x, train):
        return nn.relu(self.second(self.first(x), use_running_average=not train))


class Odd(nn.Module):
    dropout: float = 0.0

    @nn.compact
    def __call__(self, x, train):
        x = nn.remat(Block, static_argnums=2)(name="a/b")(x, train)
        x = nn.BatchNorm(True, name="frozen")(x)
        x = Shifted(name="kernel")(nn.Conv(4, (3, 3), 2, feature_group_count=2)(x), train)
        x = nn.Dropout(self.dropout, deterministic=not train)(x)
        return nn.Dense(3)(x.mean((1, 2)))


def make(function, shape=(5,), **options):
    class Custom(nn.Module):
        @nn.compact
        def __call__(self, x, train):
            return function(self, x, train)

    variables = jax.eval_shape(
        lambda: Custom().init(jax.random.key(0), jnp.ones((2, *shape)), True)
    )
    return federated.adapt(Custom(), variables, shape, **options)


@pytest.fixture(scope="module")
def start():
    return jax.device_get(jax.jit(Odd().init, static_argnums=2)(jax.random.key(0), IMAGES, True))


@pytest.mark.slow
def test_nested_rematerialized_subclassed_and_frozen_layers_equal_flax(start):
    model = federated.adapt(Odd(), start, IMAGES.shape[1:])
    federation = federated.Federation(model, federated.Algorithm(toy.RATE))
    population = federation.populate(IMAGES, toy.Y, toy.CLIENTS, batch_size=4, cohort_size=3)
    state, report = federation.round(federation.init(start), population, diagnose=True)
    variables = federation.variables(state, population)
    toy.assert_close(variables, toy.fedavg(Odd(), start, 1, 3, 4, 1, x=IMAGES)[0])
    assert set(report.diagnostics["statistics_mean_gap"]) == {"a/b/second", "kernel"}


class Dropping(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(3)(nn.Dropout(0.5, deterministic=not train)(x))


def test_dropout_follows_the_client_and_not_the_device():
    start = Dropping().init(jax.random.key(0), toy.X, False)
    model, algorithm = federated.adapt(Dropping(), start, (5,)), federated.Algorithm(toy.RATE)
    one, three = (
        toy.train(federated.Federation(model, algorithm, devices=devices), 2, start, batch_size=4)
        for devices in (jax.devices()[:1], jax.devices()[:3])
    )
    toy.assert_close(three[0], one[0])


class OnlyDropout(nn.Module):
    """After a step at rate 1, each weight has fallen by 2 if dropout kept it, and else by 0."""

    @nn.compact
    def __call__(self, x, train):
        weights = self.param("kernel", nn.initializers.zeros, (1, 256))
        return nn.Dropout(0.5, deterministic=not train)(jnp.ones_like(x[:, :1]) * weights)


def test_every_client_step_round_and_seed_has_its_own_dropout_mask():
    start = OnlyDropout().init(jax.random.key(0), toy.X, False)
    algorithm = federated.Algorithm(1.0, loss=lambda output, y: output.sum(-1))
    federation = federated.Federation(federated.adapt(OnlyDropout(), start, (5,)), algorithm)

    def mean_mask(clients=((0,), ()), epochs=1, round=1, seed=0):
        population = federation.populate(
            toy.X, toy.Y, clients, epochs=epochs, seed=seed, probe_size=0
        )
        state, _ = federation.round(federation.init(start)._replace(round=round - 1), population)
        return federation.variables(state, population)["params"]["kernel"][0] / (-2 * epochs)

    first = mean_mask()
    assert set(first) == {0, 1}
    second_step = 2 * mean_mask(epochs=2) - first
    for other in second_step, mean_mask(((), (0,))), mean_mask(round=2), mean_mask(seed=1):
        assert set(other) == {0, 1}
        assert np.mean(other == first) == pytest.approx(0.5, abs=0.15)  # Five standard errors.


def test_dropout_draws_from_the_key_and_not_from_the_padding(start):
    model = federated.adapt(Odd(0.5), start, IMAGES.shape[1:], check_padding=False)

    @jax.jit
    def logits(x, seed):
        mask, key = jnp.arange(len(x)) < 3, jax.random.key(seed)
        return model.apply(flatten(start), x, mask, train=True, key=key).logits[:3]

    np.testing.assert_allclose(logits(IMAGES[:8], 0), logits(IMAGES[:3], 0), atol=1e-5)
    assert not np.allclose(logits(IMAGES[:3], 1), logits(IMAGES[:3], 0), atol=1e-2)


def test_fixed_batch_norm_is_masked():
    module = models.MLP(3, models.Norm("batch_fixed"))
    variables = jax.jit(module.init, static_argnums=2)(jax.random.key(0), toy.X, False)
    padded = federated.adapt(module, variables, (5,)).apply(
        flatten(variables), toy.X, np.arange(52) < 9
    )
    np.testing.assert_allclose(
        padded.logits[:9], module.apply(variables, toy.X[:9], False), atol=1e-5
    )


@pytest.mark.parametrize("fast", [True, False])
def test_a_stock_convolution_gets_the_fast_form(fast):
    model = make(
        lambda m, x, t: nn.Conv(4, (3, 3))(x).mean((1, 2)),
        (6, 6, 2),
        fast_convolutions=fast,
        check_padding=False,
    )
    program = jax.make_jaxpr(lambda v: model.apply(v, IMAGES, jnp.ones(52, bool)))(model.shapes)
    assert ("conv_general_dilated" in str(program)) != fast


def test_bfloat16_computes_narrow_and_keeps_float32_state():
    model = federated.adapt(toy.Net(), toy.initial(), (5,), dtype=jnp.bfloat16)
    federation = federated.Federation(model, federated.Algorithm(toy.RATE))
    variables, state, population, _ = toy.train(federation, 1)
    assert {leaf.dtype for leaf in jax.tree.leaves(variables)} == {np.dtype("f4")}
    assert "xbf16>) -> tensor<13x4xbf16>" in federation.lower(state, population).as_text()
    toy.assert_close(variables, toy.fedavg(toy.Net(), toy.initial(), 1, 7, 13, 1)[0], atol=0.02)


class Narrow(nn.Module):
    dtype: type

    @nn.compact
    def __call__(self, x, train):
        x = nn.Dense(4, param_dtype=self.dtype)(x)
        x = nn.BatchNorm(not train, param_dtype=self.dtype, force_float32_reductions=False)(x)
        return nn.Dense(3, dtype=self.dtype)(x)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_parameters_train_as_float32_ones_do_and_keep_their_type(dtype):
    start = jax.jit(Narrow(dtype).init, static_argnums=2)(jax.random.key(0), toy.X, True)
    algorithm = federated.Algorithm(
        toy.RATE, server_optimizer=optax.sgd(1.0, 0.5), correction=federated.scaffold()
    )
    federation = federated.Federation(federated.adapt(Narrow(dtype), start, (5,)), algorithm)
    variables, *_ = toy.train(federation, 1, start, diagnose=dtype == jnp.bfloat16, epochs=10)
    assert toy.tree(lambda x: x.dtype, variables) == toy.tree(lambda x: x.dtype, start)
    wide, result = (toy.tree(np.float32, each) for each in (start, variables))
    toy.assert_close(result, toy.fedavg(Narrow(jnp.float32), wide, 1, 7, 13, 10)[0], atol=0.01)
    assert (
        abs(result["params"]["Dense_0"]["kernel"] - wide["params"]["Dense_0"]["kernel"]).max()
        > 0.04
    )


def residual(module, x, train):
    x = nn.Dense(5, name="dense")(x)
    return x + nn.Dense(5)(nn.LayerNorm()(x))


class Adapted(nn.Dense):
    @nn.compact
    def __call__(self, x):
        return super().__call__(x * self.param("lora_a", nn.initializers.ones, (1, 5)))


class Squashed(nn.LayerNorm):
    @nn.compact
    def __call__(self, x):
        return super().__call__(jnp.tanh(x))


def dense(x):
    return nn.Dense(4, name="dense")(x)


@pytest.mark.parametrize(
    ("function", "invariant"),
    [
        (lambda m, x, t: nn.BatchNorm(not t)(dense(x)), True),
        (lambda m, x, t: nn.RMSNorm()(dense(x)), True),
        (lambda m, x, t: nn.BatchNorm(True)(dense(x)), False),
        (lambda m, x, t: Squashed()(dense(x)), False),
        (lambda m, x, t: nn.LayerNorm()(Adapted(4, name="dense")(x)), False),
        (residual, False),
    ],
)
def test_a_layer_is_scale_invariant_only_if_scaling_it_changes_nothing(function, invariant):
    model = make(function, check_padding=False)
    assert (("dense",) in model.layers.normalized_by) == invariant

    variables = unflatten(sample_variables(model.shapes))
    doubled = toy.tree(lambda x: 2 * x, variables["params"]["dense"])
    forward = jax.jit(lambda v: model.module.apply(v, toy.X, True, mutable=True)[0])
    outputs = [
        forward(variables | {"params": params})
        for params in (variables["params"], variables["params"] | {"dense": doubled})
    ]
    assert np.allclose(*outputs, atol=1e-3) == invariant


def test_a_batch_norm_that_always_uses_the_batch_does_so_in_evaluation():
    model = make(lambda m, x, t: nn.BatchNorm(False)(nn.Dense(3)(x)))
    variables = model.module.init(jax.random.key(0), toy.X, True)
    evaluator = federated.Evaluator(federated.Federation(model, federated.Algorithm(0.1)))
    logits, _ = model.module.apply(variables, toy.X, False, mutable=True)
    score = evaluator.metrics(variables, evaluator.place(toy.X, toy.Y))
    assert score["loss"] == pytest.approx(float(toy.cross_entropy(logits, toy.Y).mean()), rel=1e-5)


class Cell(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(False, axis_name="examples", name="inner")(x)


def by_example(module, x, train):
    axes = {"params": None, "batch_stats": None}
    return nn.vmap(Cell, axes, {"params": False}, axis_name="examples")(name="each")(x)


def two_layouts(module, x, train):
    layer = nn.BatchNorm(not train, name="reused")
    return layer(layer(x)[None])[0]


def shuffled_rows(module, x, train):
    rows = jnp.concatenate([x, x[::-1]])
    return nn.BatchNorm(not train, name="n")(rows)[: len(x)]


def both_modes(module, x, train):
    layer = nn.BatchNorm(name="reused")
    return layer(layer(x, not train), True)


class Center(nn.Module):
    def __call__(self, x):
        return x - x.mean(0, keepdims=True)


def centered_before_zeros(module, x, train):
    x = Center(name="center")(nn.BatchNorm(not train)(x))
    return nn.Dense(3, kernel_init=nn.initializers.zeros)(x)


class Remembering(nn.Module):
    @nn.compact
    def __call__(self, x):
        return x + self.variable("batch_stats", "offset", jnp.zeros, ()).value


def counting(module, x, train):
    module.variable("counters", "calls", jnp.zeros, ()).value += 1
    return x


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (both_modes, "reused is one batch norm called in both modes"),
        (by_example, "each/inner has the axis_name of a vmap"),
        (two_layouts, "reused is called on batches that are laid out differently"),
        (shuffled_rows, "n gets the batch folded into rows that do not each follow one example"),
        (lambda m, x, t: x + nn.BatchNorm(False, name="n")(jnp.ones((2, 5)))[:1], "n .*no axis"),
        (lambda m, x, t: nn.Dense(3)(x - x.mean(0)[None]), "^Custom mixes the examples"),
        (lambda m, x, t: nn.Dense(3)(x if t else x[::-1]), "^Custom mixes the examples"),
        (centered_before_zeros, r"layer center \(Center\) mixes the examples"),
        (lambda m, x, t: Remembering(name="s")(x), "s keeps"),
        (counting, "outside batch_stats.*calls"),
        (lambda m, x, t: (x, x), "one array"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(function, message):
    with pytest.raises(InputError, match=message):
        make(function)


@pytest.mark.parametrize("platform", ["tpu", "cuda"])
def test_the_whole_round_lowers_for_accelerators(platform, monkeypatch):
    monkeypatch.setattr(jax, "default_backend", lambda: platform)
    module, x = models.SmallCNN(3, models.Norm("batch")), IMAGES
    start = jax.eval_shape(lambda: module.init(jax.random.key(0), x, True))
    start = jax.tree.map(lambda leaf: np.ones(leaf.shape, leaf.dtype), start)
    algorithm = federated.Algorithm(0.1, policy=policies.sync(), correction=federated.scaffold())
    model = federated.adapt(module, start, x.shape[1:], check_padding=False)
    federation = federated.Federation(model, algorithm, clients_in_flight=2)
    population = federation.populate(x, toy.Y, toy.CLIENTS, batch_size=4)
    _, arguments = federation._arguments(federation.init(start), population, False)
    program = jax.jit(federation._run_round, static_argnums=0)
    exported = jax.export.export(program, platforms=[platform])(*arguments)
    assert exported.platforms == (platform,)
    assert "stablehlo.convolution" in exported.mlir_module()
    assert "stablehlo.all_reduce" in exported.mlir_module()


@pytest.mark.parametrize("precision", [None, "highest"])
def test_precision_applies_to_the_model_and_statistics_are_always_averaged_in_full(precision):
    model = federated.adapt(
        toy.Net(), toy.initial(), (5,), check_padding=False, precision=precision
    )
    federation = federated.Federation(model, federated.Algorithm(0.1))
    population = federation.populate(toy.X, toy.Y, toy.CLIENTS, probe_size=0)
    with jax.default_matmul_precision(None):
        text = federation.lower(federation.init(toy.initial()), population).as_text()
    products = [line for line in text.splitlines() if "stablehlo.dot_general" in line]
    averages = [line for line in products if line.endswith("-> tensor<4xf32>")]
    assert averages and all("HIGHEST" in line for line in averages)
    assert {"HIGHEST" in line for line in set(products) - set(averages)} == {bool(precision)}
