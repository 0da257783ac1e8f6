"""Models in the forms that people publish, each against a plain Flax loop."""

import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest

from normfed import federated
from normfed.federated import policies
from tests.federated import toy

_rng = np.random.default_rng(0)
IMAGES = _rng.normal(size=(len(toy.X), 8, 8, 2)).astype("f4")
STEPS = (toy.X[:, None] + _rng.normal(size=(len(toy.X), 3, 5))).astype("f4")
TOKENS = _rng.integers(0, 9, (len(toy.X), 3)).astype("i4")
slow = functools.partial(pytest.param, marks=pytest.mark.slow)


class ResNet(nn.Module):
    """In the manner of Flax's ImageNet example, whose batch norms name pmap's axis."""

    axis_name: str | None = "batch"

    @nn.compact
    def __call__(self, x, train: bool = True):
        conv = functools.partial(nn.Conv, 4, (3, 3), use_bias=False, dtype=jnp.float32)
        norm = functools.partial(
            nn.BatchNorm, use_running_average=not train, momentum=0.9, axis_name=self.axis_name
        )
        x = nn.relu(norm(name="bn_init")(conv((2, 2), padding=[(1, 1), (1, 1)])(x)))
        x = nn.max_pool(x, (3, 3), (2, 2), "SAME")
        x = nn.relu(x + norm(scale_init=nn.initializers.zeros_init())(conv()(x)))
        return nn.Dense(3)(x.mean((1, 2)))


class Block(nn.Module):
    train: bool

    @nn.compact
    def __call__(self, x, _=None):
        y = nn.BatchNorm(not self.train, momentum=0.8, name="norm")(nn.Dense(5, name="dense")(x))
        return x + jnp.tanh(y), None


class Net(nn.Module):
    body: object

    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(3, name="head")(self.body(x, train))


def stack(x, train):
    axes = {"params": 0, "batch_stats": 0}
    return nn.scan(Block, axes, split_rngs={"params": True}, length=3)(train, name="stack")(x)[0]


def recurrent(x, train):
    block = Block(train, name="cell")
    if block.is_initializing():  # A carried collection must exist before the loop.
        return block(x)[0]
    options = {"variable_broadcast": "params", "variable_carry": "batch_stats", "length": 2}
    return nn.scan(lambda m, x, _: m(x), split_rngs={"params": False}, **options)(block, x, None)[0]


def twice(x, train):
    block = Block(train, name="both")
    return block(block(x)[0])[0]


def siamese(x, train):
    norm = nn.BatchNorm(not train, momentum=0.0, name="both")
    return norm(x) * norm(2 * x + 1)


def jitted(x, train, block=nn.jit(Block)):  # noqa: B008
    return block(train, name="jitted")(x)[0]


def batch_then_time(x, train):
    return Block(train, name="a")(x.reshape(-1, 5))[0].reshape(x.shape).mean(1)


def time_then_batch(x, train):
    return Block(train, name="b")(x.swapaxes(0, 1).reshape(-1, 5))[0].reshape(3, -1, 5).mean(0)


def time_major(x, train):
    return Block(train, name="c")(x.swapaxes(0, 1))[0].mean(0)


def tokens(x, train):
    return Block(train, name="d")(nn.Embed(9, 5)(x))[0].mean(1)


def everything(x, train):
    folded = batch_then_time(x["steps"], train) + time_then_batch(x["steps"], train)
    return twice(stack(folded + tokens(x["tokens"], train), train), train)


def one_round(module, x, policy=None, stream=None, diagnose=False, **options):
    start = jax.device_get(jax.jit(module.init, static_argnums=2)(jax.random.key(0), x, True))
    shape = jax.tree.map(lambda array: array.shape[1:], x)
    model = federated.adapt(module, start, shape, input_dtype=jax.tree.map(lambda a: a.dtype, x))
    algorithm = federated.Algorithm(toy.RATE, policy=policy or policies.average())
    federation = federated.Federation(model, algorithm, devices=jax.devices()[:2])
    population = federation.populate(
        x, toy.Y, toy.CLIENTS, probe_size=8 * diagnose, stream=stream, **options
    )
    state, report = federation.round(federation.init(start), population, diagnose=diagnose)
    return start, federation.variables(state, population), federation, report


@pytest.mark.parametrize(
    ("module", "x"),
    [
        pytest.param(Net(everything), {"steps": STEPS, "tokens": TOKENS}, id="all at once"),
        slow(ResNet(), IMAGES, id="axis_name"),
        slow(Net(recurrent), toy.X, id="carried through scan"),
        slow(Net(jitted), toy.X, id="jit"),
        slow(Net(time_major), STEPS, id="time first"),
        slow(Net(tokens), TOKENS, id="integers"),
    ],
)
def test_a_round_equals_a_plain_flax_loop(module, x):
    is_dict = isinstance(x, dict)
    start, trained, federation, _ = one_round(module, x, None, is_dict, batch_size=7, cohort_size=2)
    plain = ResNet(None) if isinstance(module, ResNet) else module
    toy.assert_close(trained, toy.fedavg(plain, start, 1, 2, 7, 1, x=x)[0])

    evaluator = federated.Evaluator(federation, 16)
    # Flax carries statistics through a scan only if they are mutable.
    logits, _ = jax.jit(lambda: plain.apply(trained, x, False, mutable="batch_stats"))()
    loss = evaluator.metrics(trained, evaluator.place(x, toy.Y))["loss"]
    assert loss == pytest.approx(float(toy.cross_entropy(logits, toy.Y).mean()), rel=1e-4)


@pytest.mark.slow
def test_recompute_settles_every_layer_of_a_stack():
    _, trained, _, report = one_round(Net(stack), toy.X, policies.recompute(), diagnose=True)
    x, params = toy.X.astype(float), trained["params"]["stack"]
    for layer in range(3):
        dense, norm = (toy.tree(lambda a, i=layer: a[i], params[n]) for n in ("dense", "norm"))
        y = x @ dense["kernel"] + dense["bias"]
        found = toy.tree(lambda a, i=layer: a[i], trained["batch_stats"]["stack"]["norm"])
        toy.assert_close(found, {"mean": y.mean(0), "var": y.var(0)})
        x = x + np.tanh((y - y.mean(0)) / np.sqrt(y.var(0) + 1e-5) * norm["scale"] + norm["bias"])
    assert report.diagnostics["statistics_mean_gap"]["stack/norm"] < 1e-4


def unrolled(x, train):
    for layer in range(3):
        x = Block(train, name=str(layer))(x)[0]
    return x


@pytest.mark.slow
def test_each_layer_of_a_stack_has_its_own_part_of_a_policys_values():
    start, stacked, *_ = one_round(Net(stack), toy.X, policies.hybrid(), batch_size=4)

    def unstacked(variables):
        return {
            collection: {name: value for name, value in layers.items() if name != "stack"}
            | {str(i): toy.tree(lambda a, i=i: a[i], layers["stack"]) for i in range(3)}
            for collection, layers in variables.items()
        }

    model = federated.adapt(Net(unrolled), unstacked(start), (5,), check_padding=False)
    federation = federated.Federation(
        model, federated.Algorithm(toy.RATE, policy=policies.hybrid())
    )
    toy.assert_close(
        unstacked(stacked), toy.train(federation, 1, unstacked(start), batch_size=4)[0]
    )


@pytest.mark.slow
@pytest.mark.parametrize("policy", [policies.shared, policies.recompute])
def test_a_batch_norm_that_is_called_twice_pools_both_calls(policy):
    _, trained, *_ = one_round(Net(siamese), toy.X, policy(), batch_size=4)
    both = np.concatenate([toy.X, 2 * toy.X + 1]).astype(float)
    toy.assert_close(trained["batch_stats"]["both"], {"mean": both.mean(0), "var": both.var(0)})
