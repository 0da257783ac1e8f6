"""Methods from outside the package."""

import functools
import json
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest

from normfed import experiment, federated, models, report, user_code
from normfed.config import methods
from normfed.config.choices import all_fields, with_changes
from normfed.errors import InputError
from normfed.federated import policies
from tests.experiment import tiny
from tests.federated import toy

pytestmark = pytest.mark.usefixtures("registry")

EXAMPLES = Path(__file__).parents[2] / "examples"


def run(folder, changes):
    """Unlike `tiny.run`, this builds the programs anew, as a plug-in may have been edited."""
    return experiment.run(tiny.config(changes), folder, report=False)


@pytest.mark.slow
def test_the_example_policy_in_a_sweep_a_checkpoint_and_a_report(tmp_path):
    source = (EXAMPLES / "own_policy.py").read_text()
    (tmp_path / "mine.py").write_text(source)
    user_code.namespace(f"{tmp_path}/mine.py")
    changes = {"rounds": 1, "statistics.slow_momentum": 0.75}
    values = {"statistics.policy": ["average", "slow"]}
    folders = experiment.sweep(tiny.config(changes), tmp_path / "runs", values, report=False)

    # The statistics start at mean 0 and variance 1, and move a quarter of the way to the average.
    average, slow = (experiment.load(f).variables["batch_stats"]["BatchNorm_0"] for f in folders)
    np.testing.assert_allclose(slow["mean"], 0.25 * average["mean"], rtol=1e-5)
    np.testing.assert_allclose(slow["var"], 0.75 + 0.25 * average["var"], rtol=1e-5)

    changes |= {"rounds": 2, "statistics.policy": "slow"}
    with pytest.raises(InputError, match=r"statistics.slow_momentum=0.75, not 0.5"):
        run(folders[1], changes | {"statistics.slow_momentum": 0.5})
    (tmp_path / "mine.py").write_text(source.replace("], slow_momentum)", "], slow_momentum**2)"))
    user_code.namespace(f"{tmp_path}/mine.py")
    with pytest.raises(InputError, match=r"statistics\.policy=slow has been edited"):
        run(folders[1], changes)
    (tmp_path / "mine.py").write_text(f"# A new comment.\n{source}")
    user_code.namespace(f"{tmp_path}/mine.py")
    assert len(run(folders[1], changes).metrics) == 2

    assert len(run(folders[0], {"rounds": 1}).metrics) == 1  # It does not use the plug-in's field.

    del methods.REGISTRY["statistics.policy"]["slow"]  # Reading the runs does not need the plug-in.
    assert experiment.load(folders[1]).config.statistics.slow_momentum == 0.75
    assert "own model + slow, rounds 2" in report.format_table(tmp_path / "runs")


@pytest.mark.slow
def test_the_example_norm_is_placed_kept_by_fedbn_and_reported(tmp_path):
    user_code.namespace(f"{EXAMPLES}/own_norm.py")
    changes = {"model.name": "mlp", "model.norm": "l1", "statistics.policy": "fedbn"}
    result = run(tmp_path, changes | {"model.l1_epsilon": 0.5})
    assert result.metrics[-1]["clients/accuracy_mean"] > 0.5
    assert {name for own in result.client_variables.values() for name in own["params"]} == {
        "norm1",
        "norm2",
    }
    applies = report.load_diagnostics(tmp_path).groupby("layer", observed=True).lemma_applies.all()
    assert applies.to_dict() == {"dense1": True, "dense2": True, "classifier": False}
    report.build(tmp_path, tmp_path)
    (row,) = pd.read_csv(tmp_path / "table.csv").itertuples()
    assert (row.norm, row.has_global_model) == ("l1", False)


class Placed(nn.Module):
    norm: models.Norm

    @nn.compact
    def __call__(self, x, train):
        return self.norm(x, train, groups=1, name="norm")


def test_the_example_norm_gets_its_field():
    user_code.namespace(f"{EXAMPLES}/own_norm.py")
    module = Placed(models.Norm("l1", options=(("l1_epsilon", 2.0),)))
    y, _ = module.init_with_output(jax.random.key(0), np.float32([[1, 5]]), True)
    np.testing.assert_allclose(y, [[-0.5, 0.5]])  # The values lie 2 from their mean.


@pytest.mark.parametrize(
    "factory",
    [
        nn.BatchNorm,
        functools.partial(nn.BatchNorm, momentum=0.5),
        lambda: nn.BatchNorm(),
        lambda: models.NormMethod(lambda site: nn.BatchNorm(not site.train, name=site.name)),
    ],
)
def test_a_norm_may_be_a_class_a_function_or_a_norm_method(factory):
    experiment.register("model.norm", "mine", factory)
    module, x = Placed(models.Norm("mine")), np.float32([[1], [5]])
    variables = module.init(jax.random.key(0), x, True)
    np.testing.assert_allclose(module.apply(variables, x, True, mutable=True)[0], [[-1], [1]], 1e-4)
    np.testing.assert_allclose(module.apply(variables, x, False), x, 1e-4)


@pytest.mark.slow
def test_a_correction_with_its_field_equals_the_built_in_weight_decay(tmp_path):
    def decay(decay_strength: float = 0):
        def correct(gradient, drift):
            return {key: g + decay_strength * drift.params[key] for key, g in gradient.items()}

        return federated.Correction(correct)

    experiment.register("client.correction", "decay", decay)
    ours = run(tmp_path / "a", {"client.correction": "decay", "client.decay_strength": 0.5})
    built_in = tiny.run(tmp_path / "b", {"client.weight_decay": 0.5})
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours.variables, built_in.variables
    )
    unused = json.loads((tmp_path / "b/config.json").read_text())["config"]["client"]
    assert "decay_strength" not in unused


def test_a_registered_model_takes_the_norm_and_its_own_fields(tmp_path):
    class Net(nn.Module):
        num_classes: int
        norm: models.Norm
        width: int = 8

        @nn.compact
        def __call__(self, x, train):
            x = self.norm.dense(self.width, name="dense")(x.reshape(len(x), -1))
            return nn.Dense(self.num_classes)(self.norm(x, train, groups=1, name="norm"))

    experiment.register("model.name", "net", Net)
    config = tiny.config({"rounds": 0, "model.name": "net", "model.width": 6})
    folders = experiment.sweep(config, tmp_path, {"model.norm": ["batch", "none"]}, report=False)
    batch, none = (experiment.load(folder).variables for folder in folders)
    assert batch["batch_stats"]["norm"]["mean"].shape == (6,)
    assert set(none["params"]) == {"dense", "Dense_0"}


def test_a_plugins_field_that_no_run_uses_is_refused(tmp_path):
    user_code.namespace(f"{EXAMPLES}/own_policy.py")
    with pytest.raises(InputError, match=r"slow_momentum is set.*statistics.policy=slow"):
        run(tmp_path, {"statistics.slow_momentum": 0.5})


def test_fields_take_their_types_from_defaults_and_annotations():
    def mine(count=3, shift: "float" = 0, name_of: str | None = None, on=True, act=nn.relu):
        return policies.Policy()

    experiment.register("statistics.policy", "mine", mine)
    changes = {"statistics.shift": -0.5, "statistics.name_of": "a", "statistics.on": False}
    assert with_changes({}, changes).statistics.shift == -0.5
    assert "statistics.act" not in all_fields()
    with pytest.raises(InputError, match=r"statistics.count=1.5 is not an integer\.$"):
        with_changes({}, {"statistics.count": 1.5})


@pytest.mark.parametrize(
    ("field", "name", "factory", "message"),
    [
        ("policy", "mine", lambda: 0, "not one of: statistics.policy, model.norm"),
        ("statistics.policy", "a,b", lambda: 0, "cannot name a method"),
        ("statistics.policy", "average", lambda: 0, "is taken by normfed"),
        ("statistics.policy", "mine", policies.Policy(), "not an instance of Policy"),
        ("model.norm", "mine", nn.LayerNorm(), "not an instance of LayerNorm"),
        ("statistics.policy", "mine", lambda rate: 0, "rate .* needs a default"),
        ("client.correction", "mine", lambda momentum=0.5: 0, "client.momentum, which exists"),
    ],
)
def test_a_mistake_in_registering_is_refused(field, name, factory, message):
    with pytest.raises(InputError, match=message):
        experiment.register(field, name, factory)


@pytest.mark.parametrize("field", methods.REGISTRY)
def test_a_factory_that_gives_the_wrong_thing_is_refused(field, tmp_path):
    experiment.register(field, "mine", lambda: "text")
    with pytest.raises(InputError, match=r"mine.* a str"):
        run(tmp_path / "run", {"model.name": "mlp", field: "mine"})
    assert not (tmp_path / "run").exists()


def test_a_subclass_of_a_flax_norm_gets_the_settings_of_the_built_in_norms():
    class Mine(nn.BatchNorm):
        epsilon: float = 5.0

    before = all_fields()
    experiment.register("model.norm", "mine", Mine)
    assert all_fields().keys() - before.keys() == {"model.epsilon"}
    module, x = Placed(models.Norm("mine", momentum=0.5)), np.float32([[1], [5]])
    y, new = module.apply(module.init(jax.random.key(0), x, True), x, True, mutable=True)
    np.testing.assert_allclose(new["batch_stats"]["norm"]["mean"], [1.5])  # Half-way to 3.
    np.testing.assert_allclose(y, [[-2 / 3], [2 / 3]], 1e-5)  # The root of 4 + 5 is 3.


@pytest.mark.parametrize("train", [True, False])
def test_a_norm_gets_the_mode_under_any_usual_name(train):
    class Mine(nn.Module):
        def __call__(self, x, training=None, deterministic=None):
            return x + 10 * training + deterministic

    experiment.register("model.norm", "mine", Mine)
    assert Placed(models.Norm("mine")).apply({}, np.zeros((1, 1)), train) == (10 if train else 1)


def norm(call, **attributes):
    call.__name__ = "__call__"  # Flax tells methods apart by their names.
    return type("Mine", (nn.Module,), {"__call__": call, **attributes})


def policy(**parts):
    return lambda: policies.Policy(**parts)


POLICY, NORM = "statistics.policy", "model.norm"
MISTAKES = [
    (
        POLICY,
        policy(aggregate=lambda c, s: (c.clients, s)),
        r"aggregate gives moments of shape \(1, 12\)",
    ),
    (POLICY, policy(aggregate=lambda c, s: c.previous), r"the pair \(statistics, state\)"),
    (POLICY, policy(aggregate=lambda c, s: (c.previous, c.round)), "Set `init`"),
    (POLICY, policy(normalize=lambda step, s: step.batch), r"the pair \(moments, running\)"),
    (
        POLICY,
        policy(normalize=lambda step, s: step.round > 1 and s),
        r"test_plugins.py, line \d+: .*policies.where",
    ),
    (POLICY, policy(private=lambda v, _: {(policies.LEARNED, "a"): 0.0}), "path of a batch norm"),
    (NORM, norm(lambda self, x: x[:, :1]), r"input's shape \(2, 200\).* returns shape \(2, 1\)"),
    (
        NORM,
        norm(lambda self, x: x if x.sum() > 0 else -x),
        r"test_plugins.py, line \d+: .*jnp.where",
    ),
    (NORM, norm(lambda self, x: x, mixes_examples=True), "must take `mask=None`"),
    (
        NORM,
        norm(lambda self, x, mask=None: x - x[-1:], mixes_examples=True),
        "whose `mask` is false",
    ),
    ("compression.kind", lambda: federated.Transform(lambda u, s, _: (u.update, s)), "an Upload"),
    (
        "server.aggregator",
        lambda: federated.Aggregator(lambda r, s: (r.uploads, s), needs_every_upload=True),
        "the shapes of one client's",
    ),
]


@pytest.mark.parametrize(("field", "factory", "message"), MISTAKES)
def test_a_mistake_in_a_method_gets_one_line_before_any_training(field, factory, message, tmp_path):
    experiment.register(field, "mine", factory)
    with pytest.raises(InputError, match=message) as caught:
        run(tmp_path, {field: "mine"} | ({"model.name": "mlp"} if field == NORM else {}))
    assert "\n" not in str(caught.value)
    assert not (tmp_path / "config.json").exists()


def test_one_value_for_all_channels_is_refused():
    def aggregate(cohort, state):
        return jax.tree.map(jnp.mean, cohort.clients), state

    federation = toy.federation(policy=policies.Policy(aggregate=aggregate))
    population = federation.populate(toy.X, toy.Y, toy.CLIENTS, probe_size=0)
    with pytest.raises(InputError, match=r"shape \(\) for alpha"):
        federation.lower(federation.init(toy.initial()), population)
