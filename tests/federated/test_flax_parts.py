"""Weight norms, shared variables and loops in bfloat16, against plain Flax."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from normfed import federated
from normfed.adapters import nnx as adapter
from normfed.errors import InputError
from normfed.federated import policies
from tests.federated import toy

KEY = jax.random.key(0)
CLIENTS, WEIGHTS = toy.CLIENTS[:2], [3 / 16, 13 / 16]


def one_round(module, variables):
    model = federated.adapt(module, variables, (5,))
    federation = federated.Federation(
        model, federated.Algorithm(toy.RATE), devices=jax.devices()[:1]
    )
    return toy.train(
        federation, 1, variables, clients=CLIENTS, batch_size=13, epochs=2, diagnose=True
    )[0]


def plain_round(start, step):
    """Each client takes two steps on all its examples."""
    ends = [step(step(start, toy.X[c], toy.Y[c]), toy.X[c], toy.Y[c]) for c in CLIENTS]
    return toy.mean(ends, WEIGHTS)


def descend(params, gradient):
    return jax.tree.map(lambda p, g: p - toy.RATE * g, params, gradient)


class Wrapped(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        x = jnp.tanh(nn.SpectralNorm(nn.Dense(4))(x, update_stats=train))
        return nn.WeightNorm(nn.Dense(3))(x)


def test_linens_weight_norm_and_spectral_norm_train_as_in_flax():
    def step(variables, x, y):
        def loss(params):
            logits, state = Wrapped().apply(
                variables | {"params": params}, x, True, mutable=["batch_stats"]
            )
            return toy.cross_entropy(logits, y).mean(), state

        gradient, state = jax.grad(loss, has_aux=True)(variables["params"])
        return {"params": descend(variables["params"], gradient)} | state

    start = Wrapped().init(KEY, toy.X, False)
    toy.assert_close(one_round(Wrapped(), start), plain_round(start, jax.jit(step)))
    head = federated.adapt(Wrapped(), start, (5,), check_padding=False).layers.head
    assert head == (("Dense_1",), ("WeightNorm_0",))


def test_nnxs_weight_norm_and_spectral_norm_train_their_raw_kernels():
    rngs = nnx.Rngs(0)
    module = nnx.Sequential(
        nnx.SpectralNorm(nnx.Linear(5, 4, rngs=rngs), rngs=rngs),
        jnp.tanh,
        nnx.WeightNorm(nnx.Linear(4, 3, rngs=rngs), rngs=rngs),
    )
    graph, params, statistics, rest = nnx.split(module, nnx.Param, nnx.BatchStat, ...)

    def step(state, x, y):
        def loss(params):
            copy = nnx.merge(graph, params, state[1], rest, copy=True)
            return toy.cross_entropy(copy(x), y).mean(), nnx.state(copy, nnx.BatchStat)

        gradient, statistics = jax.grad(loss, has_aux=True)(state[0])
        return descend(state[0], gradient), statistics

    expected = nnx.merge_state(*plain_round((params, statistics), jax.jit(step)))
    trained = one_round(module, module)
    toy.assert_close(trained, nnx.to_pure_dict(expected))
    # The spectral norm's keys are tuples, which a file holds as text.
    nnx.update(module, adapter.with_index_keys(adapter.with_text_keys(trained)))
    toy.assert_close(nnx.state(module, nnx.BatchStat), nnx.filter_state(expected, nnx.BatchStat))


class Tied(nnx.Module):
    """The last layer has the first one's kernel, and the norm's scale is first found elsewhere."""

    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.hidden, self.last = (
            nnx.Linear(5, 5, use_bias=False, rngs=rngs) for _ in range(3)
        )
        self.norm = self.same_norm = nnx.LayerNorm(5, rngs=rngs)
        self.last.kernel, self.gain = self.first.kernel, self.norm.scale

    def __call__(self, x):
        return self.last(self.hidden(self.norm(self.first(x))))


@pytest.mark.parametrize(
    ("options", "private"),
    [
        ({"policy": policies.fedbn()}, {"gain", "norm/bias"}),
        ({"private": "norms"}, {"gain", "norm/bias"}),
        ({"private": "same_norm"}, {"gain", "norm/bias"}),
        ({"private": "head"}, {"first/kernel"}),
        ({"private": "last"}, {"first/kernel"}),
    ],
)
def test_a_shared_variable_is_found_by_each_of_its_paths(options, private):
    model = federated.adapt(Tied(), Tied(), (5,), check_padding=False)
    roles = federated.Federation(model, federated.Algorithm(0.1, **options)).roles
    assert {"/".join(key[1:]) for key in roles.private} == private
    assert not model.layers.normalized_by  # Scaling the first kernel also scales the output.


def test_an_embedding_that_also_gives_the_logits_is_the_head():
    class Net(nn.Module):
        @nn.compact
        def __call__(self, x):
            embed = nn.Embed(7, 4, name="embed")
            return embed.attend(nn.Dense(4)(embed(x)))

    variables = jax.eval_shape(Net().init, KEY, np.ones((2, 3), int))
    model = federated.adapt(Net(), variables, (3,), input_dtype=jnp.int32, check_padding=False)
    assert model.layers.head == (("embed",),)


def test_two_batch_norms_with_one_running_mean_are_refused():
    module = nnx.Sequential(*(nnx.BatchNorm(5, rngs=nnx.Rngs(0)) for _ in range(2)))
    module.layers[1].mean = module.layers[0].mean
    with pytest.raises(InputError, match="layers/1 shares its running statistics"):
        federated.adapt(module, module, (5,))


class EndsInNorm(nn.Module):
    dtype: type | None = None

    @nn.compact
    def __call__(self, x, _):
        return nn.LayerNorm(dtype=self.dtype)(x + nn.Dense(5, dtype=self.dtype)(x)), None


class EndsWide(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return x + self.param("gain", nn.initializers.ones, (1, 5)) * nn.Dense(5)(x), None


class Scanned(nn.Module):
    block: type

    @nn.compact
    def __call__(self, x):
        x = nn.Dense(5)(x) if self.block is EndsWide else x
        return nn.scan(self.block, {"params": 0}, split_rngs={"params": True}, length=2)()(x, None)[
            0
        ]


class Recurrent(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.RNN(nn.GRUCell(4))(x[..., None])[:, -1]


class ScannedNNX(nnx.Module):
    def __init__(self):
        def block(key):
            rngs = nnx.Rngs(key)
            return nnx.Sequential(nnx.Linear(5, 5, rngs=rngs), nnx.LayerNorm(5, rngs=rngs))

        self.blocks = nnx.vmap(block)(jax.random.split(KEY, 2))

    def __call__(self, x):
        axes = {"in_axes": (nnx.Carry, 0), "out_axes": nnx.Carry}
        return nnx.scan(lambda x, block: block(x), **axes)(x, self.blocks)


@pytest.mark.parametrize(
    "make", [lambda: Scanned(EndsInNorm), lambda: Scanned(EndsWide), Recurrent, ScannedNNX]
)
def test_a_loop_computes_in_bfloat16_whatever_its_carry(make):
    module = make()
    variables = module if make is ScannedNNX else module.init(KEY, toy.X)
    expected = module(toy.X) if make is ScannedNNX else module.apply(variables, toy.X)
    model = federated.adapt(module, variables, (5,), dtype=jnp.bfloat16, check_padding=False)
    found = model.apply(model.flatten(variables), toy.X, np.ones(len(toy.X), bool), train=True)
    # bfloat16 has 8 bits, and float32 would agree to 1e-6.
    assert 1e-4 < abs(found.logits - expected).max() / abs(expected).max() < 0.05
