"""Swapped norms, against the same networks written out with the new norm."""

import logging
import textwrap

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from normfed import data, experiment, federated, models, report
from normfed.errors import InputError
from tests.experiment import tiny
from tests.federated import toy

KEY = jax.random.key(0)
IMAGES = np.random.default_rng(0).normal(size=(6, 4, 4, 8)).astype("f4")
STEPS = IMAGES[:, 0]
WRITTEN_OUT = {
    "batch": lambda train, **options: nn.BatchNorm(not train, momentum=0.9, **options),
    "group": lambda train, **options: nn.GroupNorm(2, epsilon=1e-5, **options),
    "layer": lambda train, **options: nn.LayerNorm(1e-5, reduction_axes=(1, 2, 3), **options),
    "none": lambda train, **options: lambda x: x,
}


class Block(nn.Module):
    kind: str
    train: bool

    @nn.compact
    def __call__(self, x, _=None):
        start = nn.initializers.constant(0.5)
        norm = WRITTEN_OUT[self.kind](self.train, name="norm", scale_init=start)
        return x + norm(nn.Dense(8, name="dense")(x)), None


Jitted = nn.jit(Block)


class Net(nn.Module):
    kind: str

    @nn.compact
    def __call__(self, x, train):
        axes = {"params": 0, "batch_stats": 0}
        stack = nn.scan(Block, axes, split_rngs={"params": True}, length=2)
        twice = Block(self.kind, train, name="twice")
        x = twice(twice(x)[0])[0]
        x = Jitted(self.kind, train, name="jitted")(x)[0]
        return stack(self.kind, train, name="stack")(x)[0].mean((1, 2))


@pytest.mark.parametrize(
    ("old", "new"), [("batch", "group"), ("batch", "none"), ("group", "batch"), ("batch", "layer")]
)
@pytest.mark.slow
def test_a_linen_model_becomes_the_one_that_is_written_with_the_new_norm(old, new):
    replaced = experiment.replace_norms(Net(old), models.Norm(new), IMAGES.shape[1:])

    @jax.jit
    def both():
        own = replaced.init(KEY, IMAGES, True)
        variables = Net(new).init(KEY, IMAGES, True)
        results = [
            (
                m.apply(variables, IMAGES, True, mutable=["batch_stats"]),
                m.apply(variables, IMAGES, False),
            )
            for m in (replaced, Net(new))
        ]
        return own, variables, results

    own, variables, results = both()
    toy.assert_close(*results, atol=1e-4)
    assert jax.tree.map(np.shape, own) == jax.tree.map(np.shape, variables)
    toy.assert_close(own["params"]["twice"], variables["params"]["twice"])
    layers = federated.adapt(replaced, own, IMAGES.shape[1:], check_padding=False).layers
    assert layers == federated.adapt(Net(new), own, IMAGES.shape[1:], check_padding=False).layers


class One(nn.Module):
    make: object

    @nn.compact
    def __call__(self, x):
        return self.make()(x)


def swapped_output(make, kind, x):
    replaced = experiment.replace_norms(One(make), models.Norm(kind), x.shape[1:])
    return jax.jit(lambda: replaced.apply(replaced.init(KEY, x, False), x, False))()


def standardized(x, axes):
    x = x.astype(float)
    return (x - x.mean(axes, keepdims=True)) / np.sqrt(x.var(axes, keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("make", "x", "axes"),
    [
        (lambda: nn.BatchNorm(False), STEPS, 2),
        (nn.RMSNorm, IMAGES, 3),  # As on attention's (batch, time, heads, features).
        (lambda: nn.BatchNorm(False, axis=1), STEPS, 1),
        (lambda: nn.BatchNorm(False), IMAGES, (1, 2, 3)),
    ],
    ids=["sequence", "by position", "channels first", "image"],
)
def test_layer_norm_keeps_steps_apart_and_takes_all_of_an_image(make, x, axes):
    toy.assert_close(swapped_output(make, "layer", x), standardized(x, axes))


def test_group_norm_keeps_the_steps_apart_and_the_models_own_groups():
    found = swapped_output(lambda: nn.GroupNorm(4, epsilon=1e-5), "group", STEPS)
    toy.assert_close(
        found, standardized(STEPS.reshape(6, 4, 4, 2), 3).reshape(STEPS.shape), atol=1e-3
    )


def test_batch_norm_in_attention_leaves_out_the_padded_steps():
    replaced = experiment.replace_norms(One(nn.RMSNorm), models.Norm("batch"), IMAGES.shape[1:])
    variables = replaced.init(KEY, IMAGES, True)
    model = federated.adapt(replaced, variables, IMAGES.shape[1:], check_padding=False)
    real = np.broadcast_to(np.arange(4) < 3, (6, 4))
    found = model.apply(model.flatten(variables), IMAGES, real, train=True).logits
    toy.assert_close(found[:, :3], standardized(IMAGES[:, :3], (0, 1, 2)))


class OwnNorm(nn.Module):
    is_norm = True

    def setup(self):
        self.gain = self.param("gain", nn.initializers.ones, ())

    def __call__(self, x, style=None):
        return x * self.gain


def test_a_norm_of_the_users_own_leaves_no_variable_behind():
    replaced = experiment.replace_norms(One(OwnNorm), models.Norm("rms"), (8,))
    shapes = jax.eval_shape(lambda: replaced.init(KEY, STEPS[0], True))
    assert jax.tree.map(np.shape, shapes) == {"params": {"OwnNorm_0": {"scale": (8,)}}}


def without_statistics():
    stack = nn.scan(Block, {"params": 0}, split_rngs={"params": True}, length=2)("group", True)
    return lambda x: stack(x)[0]


@pytest.mark.parametrize(
    ("make", "kind", "message"),
    [
        (lambda: nn.Dense(3), "layer", "calls no norm layer"),
        (nn.LayerNorm, "fedwon", "at LayerNorm_0.*no convolution or dense layer"),
        (nn.LayerNorm, "feature", "does not come from one plain"),
        (lambda: lambda x: OwnNorm()(x, style=x), "layer", "OwnNorm_0, whose argument 'style'"),
        (without_statistics, "batch", "at ScanBlock_0/norm.*leaves out batch_stats"),
    ],
)
def test_what_cannot_be_swapped_is_refused(make, kind, message):
    with pytest.raises(InputError, match=message):
        experiment.replace_norms(One(make), models.Norm(kind), (8,))


class Stack(nnx.Module):
    """A stack of layers, and one that has two names."""

    def __init__(self, norm):
        self.stack = nnx.vmap(lambda key: norm(8, rngs=nnx.Rngs(key)))(jax.random.split(KEY, 2))
        self.first = self.second = norm(8, rngs=nnx.Rngs(0))
        self.stack.scale[...] = jnp.arange(16.0).reshape(2, 8)

    def __call__(self, x):
        axes = {"in_axes": (nnx.Carry, 0), "out_axes": nnx.Carry}
        x = nnx.scan(lambda x, norm: jnp.tanh(norm(x)), **axes)(x, self.stack)
        return self.second(jnp.tanh(self.first(x)))


@pytest.mark.slow
def test_an_nnx_model_keeps_its_scales_and_follows_its_mode():
    old = Stack(nnx.LayerNorm)
    replaced = experiment.replace_norms(old, models.Norm("batch"), STEPS.shape[1:])
    plain = Stack(lambda *args, **kwargs: nnx.BatchNorm(*args, momentum=0.9, **kwargs))
    assert isinstance(old.first, nnx.LayerNorm) and replaced.first is replaced.second
    run = nnx.jit(Stack.__call__)
    for mode in nnx.Module.train, nnx.Module.eval:
        mode(replaced), mode(plain)
        toy.assert_close(run(replaced, STEPS), run(plain, STEPS), atol=1e-4)
        toy.assert_close(*(nnx.to_pure_dict(nnx.state(m)) for m in (replaced, plain)))
    ours, theirs = (federated.adapt(m, m, STEPS.shape[1:]).layers for m in (replaced, plain))
    assert ours == theirs


def test_an_nnx_subclass_that_adds_to_a_norm_is_refused():
    class Doubled(nnx.LayerNorm):
        def __call__(self, x):
            return 2 * super().__call__(x)

    with pytest.raises(InputError, match="layers/0, because Doubled adds"):
        experiment.replace_norms(nnx.Sequential(Doubled(8, rngs=nnx.Rngs(0))), models.Norm(), (8,))


@pytest.mark.slow
def test_a_sweep_swaps_logs_and_reports_each_norm(tmp_path, caplog):
    changes = {"rounds": 0, "model.replace_norms": True}
    config = tiny.config(changes)
    with caplog.at_level(logging.INFO, "absl"):
        folders = experiment.sweep(config, tmp_path, {"model.norm": ["none", "rms"]}, report=False)
    assert "swapped BatchNorm for RMSNorm at BatchNorm_0" in caplog.text
    assert "removed BatchNorm at BatchNorm_0" in caplog.text and "no effect" not in caplog.text
    assert set(experiment.load(folders[1]).variables["params"]["BatchNorm_0"]) == {"scale"}
    rows = [line.split()[0] for line in report.format_table(tmp_path).splitlines() if line.strip()]
    assert {"none", "rms"} <= set(rows)
    with pytest.raises(InputError, match=r"holds a run with model\.norm='none', not 'batch'"):
        experiment.run(tiny.config(changes | {"model.norm": "batch"}), folders[0])


FACTORIES = """
    import flax.linen as nn
    from normfed import models

    def required(num_classes, norm):
        return models.MLP(num_classes, norm)

    def by_name(num_classes, norm="none"):
        return models.MLP(num_classes, models.Norm(norm))
"""


@pytest.mark.parametrize(
    ("factory", "changes", "variables"),
    [
        ("required", {}, {"scale", "bias"}),
        ("by_name", {}, set()),
        ("by_name", {"model.norm": "rms"}, {"scale"}),
        ("by_name", {"model.replace_norms": True}, {"scale", "bias"}),
    ],
)
@pytest.mark.slow
def test_a_factory_that_takes_the_norm_gets_it(factory, changes, variables, tmp_path):
    (tmp_path / "mine.py").write_text(textwrap.dedent(FACTORIES))
    name = f"{tmp_path}/mine.py:{factory}"
    result = tiny.run(tmp_path / "run", changes | {"rounds": 0, "model.name": name})
    assert set(result.variables["params"].get("norm1", ())) == variables


def test_a_built_in_model_and_a_norm_that_sees_the_future_are_refused(tmp_path):
    with pytest.raises(InputError, match="for a model of your own"):
        tiny.run(tmp_path, {"model.name": "mlp", "model.replace_norms": True})
    text = data.from_arrays(np.arange(400).reshape(40, 10) % 7 + 1, None, labels="tokens")
    changes = {"task.kind": "next_token", "model.replace_norms": True, "model.norm": "instance"}
    with pytest.raises(InputError, match="see the token that it has to predict"):
        tiny.run(tmp_path, changes, dataset=text)


def test_a_norm_that_cannot_be_given_the_padding_is_refused_before_a_sweep_trains(tmp_path):
    def pairs_of_steps(x):
        x = nn.Embed(8, 8)(x)
        return nn.LayerNorm()(x.reshape(len(x), -1, 16)).reshape(x.shape)

    text = data.from_arrays(np.arange(440).reshape(40, 11) % 7 + 1, None, labels="tokens")
    config = tiny.config({"task.kind": "next_token", "model.replace_norms": True})
    options = {"model": One(lambda: pairs_of_steps), "dataset": text}
    with pytest.raises(InputError, match=r"model\.norm=batch.*LayerNorm_0.*10 time steps"):
        experiment.sweep(config, tmp_path, {"model.norm": ["layer", "batch"]}, **options)
    assert not tiny.files(tmp_path)
