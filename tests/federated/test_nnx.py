"""NNX models, against their Linen twins and against plain NNX."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from normfed import federated
from normfed import nnx as normfed_nnx
from normfed.config import methods
from normfed.errors import InputError
from normfed.federated import policies
from tests.federated import toy

POLICIES = methods.REGISTRY["statistics.policy"]


class Twin(nnx.Module):
    """`toy.Net` in NNX, with its initial weights."""

    def __init__(self, norm=nnx.BatchNorm):
        rngs = nnx.Rngs(0)
        self.before_alpha = nnx.Linear(5, 4, rngs=rngs)
        self.before_beta = nnx.Linear(4, 4, rngs=rngs)
        self.alpha, self.beta = (norm(4, momentum=0.9, rngs=rngs) for _ in range(2))
        self.BatchNorm_0 = nnx.Linear(4, 3, rngs=rngs)
        nnx.update(self, toy.initial()["params"])

    def __call__(self, x):
        x = jnp.tanh(self.alpha(self.before_alpha(x)))
        return self.BatchNorm_0(jnp.tanh(self.beta(self.before_beta(x))))


def merged(variables):
    """Linen's variables without their collections, as NNX has them."""
    statistics = variables["batch_stats"]
    return {name: own | statistics.get(name, {}) for name, own in variables["params"].items()}


def federation_of(module, shape=(5,), **algorithm):
    model = federated.adapt(module, nnx.state(module), shape)
    algorithm = federated.Algorithm(toy.RATE, **algorithm)
    return federated.Federation(model, algorithm, devices=jax.devices()[:2])


def test_the_trained_variables_update_the_module_and_equal_a_plain_linen_loop():
    module = Twin()
    federation = federation_of(module)
    trained, *_ = toy.train(federation, 2, nnx.state(module), batch_size=4, cohort_size=3)
    expected = toy.fedavg(toy.Net(), toy.initial(), 2, 3, 4, 1)[0]
    toy.assert_close(trained, merged(expected))
    assert federation.model.layers == toy.model().layers
    # Training has worked on a copy.
    toy.assert_close(nnx.to_pure_dict(nnx.state(module)), merged(toy.initial()), atol=0)

    nnx.update(module, trained)
    module.eval()
    toy.assert_close(nnx.jit(Twin.__call__)(module, toy.X), toy.Net().apply(expected, toy.X, False))


_ALGORITHMS = {
    **{name: {"policy": POLICIES[name]()} for name in ("local", "fedbn", "sync", "shared")},
    **{name: {"policy": POLICIES[name]()} for name in ("pooled", "recompute", "hybrid")},
    "freeze": {"policy": policies.freeze(2)},
    "fine-tuning": {"trainable": "norms,head", "private": "head"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", _ALGORITHMS)
def test_the_same_network_gives_the_same_rounds_in_linen_and_nnx(name):
    module = Twin(normfed_nnx.BatchNorm if name == "sync" else nnx.BatchNorm)
    options = {"batch_size": 7, "cohort_size": 4, "diagnose": name == "freeze"}
    linen, linen_state, _, linen_report = toy.train(
        toy.federation(**_ALGORITHMS[name]), 2, **options
    )
    trained, state, _, report = toy.train(
        federation_of(module, **_ALGORITHMS[name]), 2, module, **options
    )
    toy.assert_close(trained, merged(linen))
    toy.assert_close(state.clients, linen_state.clients)
    toy.assert_close(report.diagnostics, linen_report.diagnostics, atol=1e-4)


class Shifted(nnx.BatchNorm):
    def __call__(self, x):
        return super().__call__(x + 1)


class Block(nnx.Module):
    def __init__(self, rngs):
        self.dense, self.norm = nnx.Linear(5, 5, rngs=rngs), Shifted(5, momentum=0.8, rngs=rngs)

    def __call__(self, x):
        return x + jnp.tanh(self.norm(self.dense(x)))


class Odd(nnx.Module):
    """A list, a scan, a remat, a jit, a shared layer, an axis name and a constant."""

    def __init__(self, axis_name=None):
        rngs = nnx.Rngs(0)
        self.blocks = nnx.List([Block(rngs), Block(rngs)])
        self.stack = nnx.vmap(lambda key: Block(nnx.Rngs(key)))(jax.random.split(rngs(), 2))
        self.first = self.second = nnx.BatchNorm(5, axis_name=axis_name, rngs=rngs)
        self.order = nnx.Variable(jnp.array([4, 2, 0, 1, 3]))
        self.head = nnx.Linear(5, 3, rngs=rngs)

    def __call__(self, x):
        x = nnx.remat(lambda block, x: block(x))(self.blocks[0], x[:, self.order[...]])
        x = nnx.jit(lambda block, x: block(x))(self.blocks[1], x)
        axes = {"in_axes": (nnx.Carry, 0), "out_axes": nnx.Carry}
        x = nnx.scan(lambda x, block: block(x), **axes)(x, self.stack)
        return self.head(self.second(jnp.tanh(self.first(x))))


@pytest.mark.slow
def test_a_model_with_transforms_and_shared_layers_equals_a_plain_nnx_loop():
    module, plain = Odd("batch"), Odd()
    options = {"clients": toy.CLIENTS[:2], "batch_size": 5, "diagnose": True}
    trained, *_, report = toy.train(federation_of(module), 1, module, **options)

    @nnx.jit
    def step(model, x, y):
        gradient = nnx.grad(lambda model: toy.cross_entropy(model(x), y).mean())(model)
        params = nnx.state(model, nnx.Param)
        nnx.update(model, jax.tree.map(lambda p, g: p - toy.RATE * g, params, gradient))

    results = []
    for client in range(2):
        own = nnx.clone(plain)
        for rows in toy.batches(1, client, 5, 1):
            step(own, toy.X[rows], toy.Y[rows])
        results.append(nnx.to_pure_dict(nnx.state(own)))
    toy.assert_close(trained, toy.mean(results, [3 / 16, 13 / 16]))
    gaps = report.diagnostics["statistics_mean_gap"]
    assert set(gaps) == {"blocks/0/norm", "blocks/1/norm", "stack/norm", "first"}
    assert {"blocks/0/dense", "blocks/1/dense"} <= set(report.diagnostics["probe_mean_shift"])


class Dropping(nnx.Module):
    def __init__(self, rngs=None):
        self.a, self.b = nnx.Dropout(0.5, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return jnp.stack([self.a(x), self.b(x), self.b(x)], 1)


class DroppingWithArgument(Dropping):
    def __call__(self, x, rngs):
        return jnp.stack([layer(x, rngs=rngs) for layer in (self.a, self.b, self.b)], 1)


@pytest.mark.parametrize(
    "make", [lambda: Dropping(nnx.Rngs(0)), DroppingWithArgument], ids=["own", "argument"]
)
def test_dropout_has_a_mask_for_each_key_and_call_and_none_in_evaluation(make):
    module, x, mask = make(), np.ones((1, 256), "f4"), np.ones(1, bool)
    model = federated.adapt(module, module, (256,), check_padding=False)
    run = jax.jit(lambda s: model.apply({}, x, mask, train=True, key=jax.random.key(s)).logits[0])
    first, *others = np.concatenate([run(0), run(1)])
    assert set(first) == {0, 2}
    np.testing.assert_array_equal(run(0)[0], first)
    for other in others:
        assert np.mean(other == first) == pytest.approx(0.5, abs=0.15)  # Five standard errors.
    assert np.all(model.apply({}, x, mask).logits == 1)


@pytest.mark.parametrize("fast", [True, False])
def test_a_stock_convolution_gets_the_fast_form_and_the_compute_dtype(fast):
    module = nnx.eval_shape(lambda: nnx.Sequential(nnx.Conv(2, 4, (3, 3), rngs=nnx.Rngs(0))))
    options = {"fast_convolutions": fast, "check_padding": False, "dtype": jnp.bfloat16}
    model = federated.adapt(module, module, (6, 6, 2), **options)
    x, mask = np.ones((2, 6, 6, 2), "f4"), np.ones(2, bool)
    program = str(jax.make_jaxpr(lambda v: model.apply(v, x, mask))(model.shapes))
    assert ("conv_general_dilated" in program) != fast
    assert "bf16[2,6,6,4]" in program


class Counting(nnx.Module):
    def __init__(self):
        self.calls = nnx.Variable(np.zeros((), "f4"))

    def __call__(self, x):
        self.calls.set_value(self.calls[...] + 1)
        return x


class Centering(nnx.Module):
    def __call__(self, x):
        return x - x.mean(0, keepdims=True)


class LosingState(nnx.Module):
    def __init__(self):
        self.norm = nnx.BatchNorm(5, rngs=nnx.Rngs(0))

    def __call__(self, x):
        return nnx.clone(self.norm)(x)


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (Counting, "changes 'calls' of its layer layers/0"),
        (Centering, r"layer layers/0 \(Centering\) mixes the examples"),
        (LosingState, "layers/0/norm is a batch norm whose new statistics never reach"),
    ],
)
def test_what_cannot_be_exact_is_refused_by_name(layer, message):
    module = nnx.Sequential(layer())
    with pytest.raises(InputError, match=message):
        federated.adapt(module, module, (5,))


def test_variables_of_another_model_are_refused():
    with pytest.raises(InputError, match="differ at alpha/mean"):
        federated.adapt(Twin(), {}, (5,))
    with pytest.raises(InputError, match="instance of a Linen module or an NNX module"):
        federated.adapt(nn.Dense, {}, (5,))
