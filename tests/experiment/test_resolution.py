"""What a field is when the user does not set it."""

import copy
import json
import pickle
import re

import flax.linen as nn
import numpy as np
import pandas as pd
import pytest
from etils import epath
from ml_collections import ConfigDict

from normfed import data, experiment, federated, report
from normfed.config.choices import choices_of, with_changes
from normfed.config.fields import FIELDS, nested
from normfed.errors import InputError
from normfed.experiment import plan
from normfed.experiment.build import Materials
from normfed.federated import attacks, optimizers
from normfed.workdir import comparison, record
from tests.experiment import tiny

ROBUST = {"server.aggregator": "trimmed_mean", "attack.kind": "variance"}


@pytest.mark.parametrize(
    ("chosen", "name", "value"),
    [
        ({}, "client.last_batch", "even"),
        ({"server.optimizer": "adam"}, "server.learning_rate", 0.01),
        ({"server.optimizer": "yogi"}, "server.learning_rate", 0.01),
        ({"server.optimizer": "adagrad"}, "server.learning_rate", 0.01),
        ({"server.optimizer": "momentum"}, "server.learning_rate", 1.0),
        ({"server.optimizer": "adam", "server.learning_rate": 1.0}, "server.learning_rate", 1.0),
        ({"client.optimizer": "adam"}, "client.learning_rate", 0.001),
        ({"client.optimizer": "adamw"}, "client.learning_rate", 0.001),
        ({"model.name": "vit"}, "model.norm", "layer"),
        ({"model.name": "transformer"}, "model.norm", "layer"),
        ({"model.name": "vit", "model.norm": "batch"}, "model.norm", "batch"),
        ({"statistics.policy": "hybrid"}, "statistics.hybrid_rate", 0.1),
        ({"statistics.policy": "hbn"}, "statistics.hybrid_rate", 0.002),
        ({"client.schedule": "step", "rounds": 30}, "client.decay_rounds", 10),
        ({"client.schedule": "step", "client.decay_rounds": 0}, "client.decay_rounds", 14),
        (ROBUST | {"partition.num_clients": 30}, "server.faulty", 3),
        (ROBUST | {"partition.num_clients": 30, "attack.fraction": 0.2}, "server.faulty", 6),
        # All three can be in a cohort of ten, but a cohort of five can be trimmed by only two.
        (
            ROBUST | {"partition.num_clients": 30, "server.clients_per_round": 10},
            "server.faulty",
            3,
        ),
        (ROBUST | {"partition.num_clients": 30, "server.clients_per_round": 5}, "server.faulty", 2),
        ({"privacy.clip_norm": 1.0}, "privacy.delta", 1e-5),
        (
            {"privacy.clip_norm": 1.0, "partition.kind": "iid", "partition.num_clients": 1200},
            "privacy.delta",
            1e-6,
        ),
    ],
)
def test_a_method_calls_for_its_own_value_unless_one_is_set(chosen, name, value):
    assert tiny.settings(with_changes({}, chosen))[name] == value


def test_the_data_decides_the_task_the_clients_the_model_and_the_scaling(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"x": rng.normal(size=90), "site": list("abc") * 30})
    table.assign(y=rng.normal(50, 5, 90).round(1)).to_csv(tmp_path / "t.csv", index=False)
    chosen = {"data.name": tmp_path / "t.csv", "data.target": "y", "data.client_feature": "site"}
    found = tiny.settings(with_changes({}, chosen))
    assert (found.task.kind, found.partition.kind) == ("regression", "natural")
    assert (found.model.name, found.data.scaling) == ("mlp", "standard")
    assert tiny.settings(
        with_changes({}, chosen | {"partition.kind": "classes"})
    ).partition.kind == ("classes")
    with pytest.raises(InputError, match=r"num_clients is set.*natural, which follows from the cl"):
        experiment.run(with_changes({}, chosen | {"partition.num_clients": 5}), tmp_path / "run")


def test_arrays_with_owners_keep_their_clients(tmp_path):
    x, y = data.load("digits").train[:2]
    np.savez(tmp_path / "d.npz", x_train=x, y_train=y, client_train=np.arange(len(y)) % 3)
    assert len(tiny.set_up(with_changes({}, {"data.name": tmp_path / "d.npz"})).data.clients) == 3


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, ConfigDict, lambda config: pickle.loads(pickle.dumps(config))]
)
def test_a_copy_of_a_config_knows_what_was_set(duplicate):
    config = experiment.default_config()
    config.model.norm, config.server.optimizer = "batch", "adam"
    assert config.server.learning_rate == 1.0  # A field that is unset reads as its general default.
    assert choices_of(duplicate(config)).keys() == {"model.norm", "server.optimizer"}
    config.model.norm = None
    assert choices_of(duplicate(config)).keys() == {"server.optimizer"}


def test_the_log_and_the_record_say_what_was_derived(tmp_path, caplog):
    caplog.set_level("INFO", "absl")
    result = tiny.run(tmp_path, {"rounds": 0, "server.optimizer": "adam"})
    assert "server.learning_rate=0.01 follows from server.optimizer=adam." in caplog.messages
    record = json.loads((tmp_path / "config.json").read_text())
    assert record["config"]["server"]["learning_rate"] == result.config.server.learning_rate == 0.01
    assert record["origins"]["derived"] == {"server.learning_rate": "server.optimizer=adam"}
    result.config.server.optimizer = "sgd"
    assert tiny.settings(result.config).server.learning_rate == 1.0


def test_a_run_goes_on_with_its_stored_values_unless_they_are_contradicted(original, finished):
    config = experiment.default_config()
    with tiny.shared_programs():
        assert experiment.run(config, finished, report=False).config.client.batch_size == 32
    tiny.assert_same_run(finished, original)
    config.client.batch_size = 16  # This is the general default, but now it is set.
    with pytest.raises(InputError, match=r"holds a run with client\.batch_size=32, not 16"):
        experiment.run(config, finished, report=False)


@pytest.mark.slow
def test_later_seeds_and_values_of_a_sweep_get_what_its_first_launch_set(tmp_path):
    first = tiny.config({"rounds": 0, "client.epochs": 3})
    experiment.sweep(first, tmp_path, {"client.momentum": [0.5], "seed": [0]}, report=False)
    values = {"client.momentum": [0.5, 0.9], "seed": [0, 1]}
    folders = experiment.sweep(tiny.config({"rounds": 0}), tmp_path, values, report=False)
    assert [experiment.load(folder).config.client.epochs for folder in folders] == [3] * 4


def resolved(root, chosen, **design):
    runs = plan.plan(choices_of(chosen), plan.Design(**design), Materials(), epath.Path(root))
    return {run.name: run.settings for run in runs}


def store(root, chosen, **design):
    """Writes the records of a launch, and trains nothing."""
    for run in plan.plan(choices_of(chosen), plan.Design(**design), Materials(), epath.Path(root)):
        settings, folder = run.settings, epath.Path(root) / run.name
        content = {"config": nested(settings), "origins": settings.origins._asdict()}
        record.write_record(folder, content | {"rules_off": [], "planned_rounds": settings.rounds})
        comparison.write(folder, run.part)


@pytest.mark.parametrize("folder", ["sweep", "sweep[1]"])
def test_a_seed_follows_the_first_launchs_rounds_only_beside_the_stored_one(folder, tmp_path):
    root = tmp_path / folder
    store(root, {"rounds": 10}, sweep={"seed": [0]})
    both = resolved(root, {"rounds": 100}, sweep={"seed": [0, 1]})
    assert [run.planned_rounds for run in both.values()] == [10, 10]
    assert resolved(root, {"rounds": 100}, sweep={"seed": [1]})["seed=1"].planned_rounds == 100


def test_a_seed_with_another_target_takes_nothing_from_the_stored_one(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({name: rng.choice(["a", "b"], 60) for name in "yz"})
    table.assign(x=rng.normal(size=60)).to_csv(tmp_path / "t.csv", index=False)
    chosen = {"data.name": tmp_path / "t.csv", "partition.kind": "iid", "rounds": 0}
    experiment.sweep(chosen | {"data.target": "y"}, tmp_path, {"seed": [0]}, report=False)
    (other,) = resolved(tmp_path, chosen | {"data.target": "z"}, sweep={"seed": [1]}).values()
    columns = Materials().dataset(other).encoding["columns"]
    assert [column["name"] for column in columns] == ["x", "y"]


def test_a_value_that_is_taken_out_of_a_variant_is_refused(tmp_path):
    group = {"model.norm": "group"}
    store(tmp_path, {}, variants={"x": group | {"client.learning_rate": 0.3}})
    with pytest.raises(InputError, match=r"stored variant x sets client\.learning_rate=0\.3"):
        resolved(tmp_path, {}, variants={"x": group, "y": {"model.norm": "layer"}})


def test_a_new_variant_and_its_field_leave_a_stored_run_as_it_began_and_share_its_seed(tmp_path):
    variants = {"a": {"statistics.policy": "freeze"}}
    store(tmp_path, {"rounds": 10, "seed": 5}, variants=variants)
    variants |= {"b": {"statistics.policy": "hybrid"}}
    runs = resolved(tmp_path, {"rounds": 20, "statistics.hybrid_rate": 0.05}, variants=variants)
    assert [(run.planned_rounds, run.seed) for run in runs.values()] == [(10, 5), (20, 5)]


@pytest.mark.slow
def test_derived_rates_do_not_split_a_comparison_into_settings(tmp_path):
    variants = {name: {"server.optimizer": name} for name in ("sgd", "adam", "yogi")}
    with tiny.shared_programs():
        experiment.compare(tiny.config({"rounds": 0}), tmp_path, variants)
    assert pd.read_csv(tmp_path / "table.csv").method.tolist() == ["sgd", "adam", "yogi"]
    assert "learning rate" not in report.format_summary(tmp_path)


@pytest.mark.slow
def test_initial_variables_bring_their_model_their_norm_and_their_fitted_scaling(tmp_path):
    digits = data.load("digits")
    chosen = {"rounds": 0, "model.name": "mlp", "model.norm": "group", "data.scaling": "standard"}
    first = experiment.run(with_changes({}, chosen), tmp_path / "a", report=False)
    darker = data.from_arrays(digits.train.x // 2, digits.train.y, digits.test.x, digits.test.y)
    config = with_changes({}, {"rounds": 0, "initial_variables": tmp_path / "a/model.msgpack"})
    second = experiment.run(config, tmp_path / "b", dataset=darker, report=False)
    assert (second.config.model.name, second.config.model.norm) == ("mlp", "group")
    np.testing.assert_array_equal(second.predict(digits.test.x), first.predict(digits.test.x))


def test_a_plugin_brings_its_own_defaults(registry):
    def wide(num_classes, norm):
        return nn.Dense(num_classes)

    def slow(hybrid_rate=0.5):
        return federated.policies.Policy()

    experiment.register("model.name", "wide", wide, defaults={"model.norm": "rms"})
    experiment.register("statistics.policy", "slow", slow)
    found = tiny.settings(with_changes({}, {"model.name": "wide", "statistics.policy": "slow"}))
    assert (found.model.norm, found["statistics.hybrid_rate"]) == ("rms", 0.5)
    with pytest.raises(InputError, match=re.escape("'model.nrom', which is no general field")):
        experiment.register("model.name", "other", wide, defaults={"model.nrom": "rms"})


def test_a_swept_field_that_no_run_uses_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"server\.beta2 is swept, but would have no effect"):
        experiment.sweep(tiny.config(), tmp_path, {"server.beta2": [0.99, 0.9]})
    assert not tiny.files(tmp_path)


def test_too_many_runs_are_refused_before_any_is_planned(tmp_path):
    thousand = [i / 1000 for i in range(1000)]
    tune, sweep = (
        {"client.momentum": thousand},
        {"client.weight_decay": thousand[:100], "seed": [0, 1]},
    )
    with pytest.raises(InputError, match="more than 100,000 runs"):
        experiment.compare(tiny.config(), tmp_path, tune=tune, sweep=sweep)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("chosen", "least"),
    [
        ({"server.optimizer": "adam"}, 0.8),
        ({"client.optimizer": "adam"}, 0.8),
        (ROBUST | {"partition.num_clients": 30, "partition.kind": "iid"}, 0.85),
    ],
)
def test_it_learns_at_what_was_derived(chosen, least, tmp_path):
    config = with_changes({}, chosen | {"model.name": "mlp", "diagnostics.every": 0})
    assert experiment.run(config, tmp_path, report=False).metrics[-1]["test/accuracy"] > least


def test_the_listed_choices_are_those_that_are_implemented():
    implemented = {
        "data.scaling": (*data.SCALINGS, "pretrained"),
        "partition.kind": (*data.PARTITIONS, "file"),
        "partition.feature_shift": data.FEATURE_SHIFTS,
        "client.optimizer": optimizers.CLIENT_OPTIMIZERS,
        "server.optimizer": optimizers.SERVER_OPTIMIZERS,
        "attack.target": attacks.base.TARGETS,
    }
    for name, choices in implemented.items():
        assert FIELDS[name].choices == tuple(choices)
