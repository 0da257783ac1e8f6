"""A swap keeps a trained batch norm's statistics, as constants before the new norm."""

import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx

from normfed import data, experiment, federated, models
from normfed.adapters.variables import flatten
from normfed.config.stored import Stored
from normfed.errors import InputError
from normfed.experiment import build, resolution, weights
from normfed.federated import policies
from normfed.workdir import migrations, record
from tests.experiment import tiny
from tests.federated import toy

RNG = np.random.default_rng(0)
ROWS = RNG.normal(1, 2, (6, 8)).astype("f4")
MEAN, VAR, SCALE, BIAS = RNG.uniform(0.5, 2, (4, 8)).astype("f4")
EPSILON = 0.1
FORMAT_4 = Path(__file__).parent / "formats/4-private"


def trained_norm():
    norm = nnx.BatchNorm(8, epsilon=EPSILON, rngs=nnx.Rngs(0))
    nnx.update(norm, {"mean": MEAN, "var": VAR, "scale": SCALE, "bias": BIAS})
    return norm


def by_hand(kind, x, keeps=True):
    z = (x - MEAN.astype(float)) / np.sqrt(VAR + EPSILON) if keeps else x
    z = z - z.mean(1, keepdims=True) if kind == "layer" else z
    z = z if kind == "none" else z / np.sqrt((z**2).mean(1, keepdims=True) + EPSILON)
    return SCALE * z + BIAS


@pytest.mark.parametrize("kind", ["layer", "rms", "none"])
def test_a_trained_nnx_model_keeps_its_statistics_scale_and_bias(kind):
    new = experiment.replace_norms(nnx.Sequential(trained_norm()), models.Norm(kind), (8,))
    toy.assert_close(new(ROWS), by_hand(kind, ROWS))


def test_a_dead_channel_cannot_drown_the_others():
    old, awake, asleep = trained_norm(), ROWS.copy(), ROWS.copy()
    nnx.update(old, {"var": np.where(np.arange(8) == 3, 0, VAR)})
    awake[:, 3], asleep[:, 3] = 1000, MEAN[3]
    new = experiment.replace_norms(nnx.Sequential(old), models.Norm("layer"), (8,))
    toy.assert_close(new(awake), by_hand("layer", asleep))


@pytest.mark.slow
def test_an_unstable_step_is_shortened_as_under_freeze():
    new = experiment.replace_norms(nnx.Sequential(trained_norm()), models.Norm("layer"), (8,))
    model = federated.adapt(new, new, (8,), check_padding=False)
    federation = federated.Federation(model, federated.Algorithm(1000.0))
    population = federation.populate(ROWS, np.arange(6), [np.arange(6)], batch_size=6)
    state, _ = federation.round(federation.init(nnx.state(new)), population)
    own = federation.variables(state, population)["layers"][0]
    step = np.linalg.norm([own["scale"] - SCALE, own["bias"] - BIAS])
    toy.assert_close(step, 0.04 * np.linalg.norm([SCALE, BIAS]))


def test_they_can_be_dropped_but_not_unnoticed():
    old, norm = nnx.Sequential(trained_norm()), models.Norm("layer")
    dropped = experiment.replace_norms(old, norm, (8,), keep_statistics=False)
    toy.assert_close(dropped(ROWS), by_hand("layer", ROWS, keeps=False))
    new = experiment.replace_norms(old, norm, (8,))
    model = federated.adapt(new, new, (8,), check_padding=False)
    with pytest.raises(ValueError, match="with_layer_and_kept_statistics"):
        nnx.update(dropped, model.unflatten(model.flatten(new)))


@pytest.mark.parametrize("policy", [policies.local, policies.fedbn, policies.average])
def test_the_constants_are_frozen_under_any_policy(policy):
    old = nnx.Sequential(trained_norm(), trained_norm())
    new = experiment.replace_norms(old, None, (8,), overrides="layers/0:rms")
    model = federated.adapt(new, new, (8,), check_padding=False)
    roles = federated.Federation(model, federated.Algorithm(0.1, policy=policy())).roles
    assert {key[-1] for key in roles.frozen} == {"kept_mean", "kept_var", "kept_bias"}
    assert list(model.layers.momentum) == [("layers", "1")]


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        return nn.BatchNorm(False, epsilon=EPSILON, name="norm")(x), None


class Scanned(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        axes = {"params": 0, "batch_stats": 0}
        stack = nn.scan(Block, axes, split_rngs={"params": True}, length=2)
        return stack(name="stack")(x, None)[0]


class Takes(nn.Module):
    norm: models.Norm

    @nn.compact
    def __call__(self, x, train):
        return self.norm(x, train, groups=1, name="norm")


def test_a_linen_stack_takes_them_from_the_initial_variables():
    def stacked(**values):
        return {"stack": {"norm": {name: np.stack([x, x]) for name, x in values.items()}}}

    given = {"params": stacked(scale=SCALE, bias=BIAS), "batch_stats": stacked(mean=MEAN, var=VAR)}
    new = experiment.replace_norms(Scanned(), models.Norm("rms"), (8,), keep_statistics=True)
    shapes = jax.eval_shape(new.init, jax.random.key(0), ROWS)
    model = federated.adapt(new, shapes, (8,), check_padding=False)
    loaded = weights.load(tiny.settings(tiny.config()), given, None, model, chooses_norms=True)
    toy.assert_close(new.apply(loaded, ROWS), by_hand("rms", by_hand("rms", ROWS)))


@pytest.mark.parametrize("kind", ["layer", "none"])
def test_a_model_that_takes_the_norm_uses_the_constants_that_it_is_given(kind):
    """Fresh ones change nothing, and a module that was made without them does not ignore them."""
    plain, keeping = (Takes(models.Norm(kind, epsilon=EPSILON, keeps_statistics=k)) for k in (0, 1))
    fresh, without = (each.init(jax.random.key(0), ROWS, True) for each in (keeping, plain))
    toy.assert_close(keeping.apply(fresh, ROWS, False), plain.apply(without, ROWS, False))
    values = {"mean": MEAN, "var": VAR, "scale": SCALE, "bias": BIAS}
    given = jax.tree.map_with_path(lambda k, _: values[k[-1].key.removeprefix("kept_")], fresh)
    toy.assert_close(plain.apply(given, ROWS, False), by_hand(kind, ROWS))


def net(num_classes, rngs, trained=True):
    norm = trained_norm() if trained else nnx.BatchNorm(8, epsilon=EPSILON, rngs=rngs)
    layers = nnx.Linear(64, 8, rngs=rngs), norm, nnx.relu, nnx.Linear(8, num_classes, rngs=rngs)
    return nnx.Sequential(lambda x: x.reshape(len(x), -1), *layers)


def fresh_net(num_classes, rngs):
    return net(num_classes, rngs, trained=False)


@pytest.mark.parametrize(
    ("name", "changes", "keeps"),
    [
        ("net", {"model.norm_overrides": "dense:layer"}, True),
        ("net", {"model.norm_overrides": "dense:fedwon"}, False),
        ("net", {"model.replace_norms": True}, False),
        ("fresh_net", {"model.norm_overrides": "dense:layer"}, False),
    ],
)
def test_only_a_swap_of_trained_weights_keeps_statistics(name, changes, keeps):
    settings = tiny.settings(tiny.config(changes | {"model.name": f"{__name__}:{name}"}))
    assert settings.model.keep_statistics is keeps


@pytest.mark.parametrize("form", [lambda module: module, nnx.state])
@pytest.mark.parametrize("is_trained", [True, False])
def test_given_variables_keep_statistics_only_if_they_have_moved(form, is_trained):
    """A fresh scale of zero would stay zero for ever, as a constant behind the norm `none`."""
    norm = trained_norm() if is_trained else nnx.BatchNorm(8, rngs=nnx.Rngs(0))
    materials = build.Materials(variables=form(norm))
    assert materials.has_statistics(tiny.settings(tiny.config())) is is_trained


def test_keeping_is_refused_where_there_is_nothing_to_keep(tmp_path):
    changes = {"model.name": "mlp", "model.keep_statistics": True}
    with pytest.raises(InputError, match="no effect: no batch norm is swapped"):
        tiny.run(tmp_path, changes)
    with pytest.raises(InputError, match="no effect: the model starts from random weights"):
        tiny.run(tmp_path, changes | {"model.norm": "layer"})


@pytest.mark.slow
def test_they_survive_training_and_loading_with_a_fresh_model(tmp_path):
    changes = {"model.norm_overrides": "dense:layer", "client.weight_decay": 0.1, "rounds": 1}
    result = tiny.run(tmp_path, changes, model=net(10, nnx.Rngs(0)))
    own = result.variables["layers"][2]
    toy.assert_close((own["kept_mean"], own["kept_var"]), (MEAN, VAR), atol=0)
    assert not np.allclose(own["scale"], SCALE)
    digits = data.load("digits")
    x = data.scale(digits.test.x[:9], data.fit_scaling(digits.train.x))
    loaded = experiment.load(tmp_path, model=fresh_net(10, nnx.Rngs(1)))
    toy.assert_close(loaded.module(x), result.predict(digits.test.x[:9]))


def logits(setup):
    model, x = setup.programs.federation.model, np.random.default_rng(1).normal(size=(3, 8, 8, 3))
    apply = jax.jit(lambda v: model.apply(v, x[..., : model.example.shape[-1]], jnp.ones(3, bool)))
    return apply(model.flatten(setup.first_variables())).logits


@pytest.mark.slow
def test_a_batch_norm_run_starts_one_with_other_norms(original, tmp_path):
    """Removing the norms leaves the function as it was. Dropping the statistics is a choice."""
    start = {"initial_variables": str(original / "model.msgpack")}
    swap = start | {"model.replace_norms": True, "model.norm": "none"}
    expected = logits(tiny.set_up(tiny.config(start)))
    toy.assert_close(logits(tiny.set_up(tiny.config(swap))), expected, atol=1e-4)
    dropped = tiny.set_up(tiny.config(swap | {"model.keep_statistics": False}))
    assert "batch_stats" not in dropped.first_variables()

    experiment.run(tiny.config(swap | {"rounds": 0}), tmp_path, report=False)
    again = tiny.config({"initial_variables": str(tmp_path / "model.msgpack")})
    toy.assert_close(logits(tiny.set_up(again)), expected, atol=1e-4)


@pytest.mark.slow
def test_a_pretrained_network_keeps_them_unless_its_run_began_without(monkeypatch, tmp_path):
    module, x = models.ResNet18(10, models.Norm("batch")), jnp.zeros((1, 8, 8, 3))
    shapes = jax.eval_shape(lambda: module.init(jax.random.key(0), x, False))
    variables = jax.tree.map(lambda like: RNG.random(like.shape, "f4"), shapes)
    network = models.Pretrained("resnet18", module.norm, {}, variables, np.zeros(3), np.ones(3))
    monkeypatch.setattr(build.Materials, "network", lambda *_: network)
    changes = {"model.name": "resnet18", "model.pretrained": "made up", "model.norm": "group"}
    changes |= {"model.norm_overrides": "norm0:batch,norm8_*:none"}
    images = data.from_arrays(np.zeros((60, 8, 8, 3), np.uint8), np.arange(60) % 10)
    setup = tiny.set_up(tiny.config(changes), dataset=images)
    loaded, given = flatten(setup.variables), flatten(variables)
    for ours, theirs in [
        (("batch_stats", "norm0", "var"), ("batch_stats", "norm0", "var")),
        (("batch_stats", "norm3_1", "kept_var"), ("batch_stats", "norm3_1", "var")),
        (("params", "norm3_1", "bias"), ("params", "norm3_1", "bias")),
        (("batch_stats", "norm8_2", "kept_bias"), ("params", "norm8_2", "bias")),
    ]:
        np.testing.assert_array_equal(loaded[ours], given[theirs])
    assert {key[1] for key in setup.programs.federation.model.shapes.keys() - loaded} == {
        "classifier"
    }

    stored = json.loads((FORMAT_4 / "config.json").read_text())
    stored["config"]["model"] |= {"name": "resnet18", "pretrained": "made up", "norm": "group"}
    earlier = record.settings_of(migrations.upgrade_record(stored))
    resumed = resolution.resolve({}, build.Materials(dataset=images), Stored(earlier, True))
    assert (resumed.model.norm, resumed.model.keep_statistics) == ("group", False)
