import json
import struct

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from tensorboardX.proto import event_pb2

from normfed import data, experiment, report
from normfed.errors import InputError
from normfed.experiment.algorithm import make_algorithm
from normfed.experiment.preprocessing import make_transform
from normfed.federated import Context
from tests.experiment import tiny


def test_the_workdir_holds_what_was_trained(original):
    result, test = experiment.load(original), data.load("digits").test
    assert [row["round"] for row in result.metrics] == [1, 2, 3, 4]
    assert ["test/accuracy" in row for row in result.metrics] == [False, True, False, True]

    x = data.scale(test.x, data.fit_scaling(data.load("digits").train.x))
    accuracy = np.mean(tiny.Tiny().apply(result.variables, x, False).argmax(-1) == test.y)
    last = result.metrics[-1]
    assert last["test/accuracy"] == pytest.approx(accuracy)
    assert min(accuracy, last["test/accuracy_batch_statistics"]) > 0.4
    assert last["clients/accuracy_worst_tenth"] < last["clients/accuracy_mean"]

    counts = json.loads((original / "partition.json").read_text())["class_counts"]
    assert np.sum(counts, 0).tolist() == np.bincount(data.load("digits").train.y).tolist()


def test_every_clients_weight_norm_is_recorded_every_round(original):
    table = report.load_diagnostics(original)
    assert table.groupby(["round", "layer"], observed=True).weight_norm.count().tolist() == [3] * 8
    applies = table.groupby("layer", observed=True).lemma_applies.all()
    assert applies.to_dict() == {"Dense_0": True, "Dense_1": False}


def test_tensorboard_events_read_back_as_the_metrics(original):
    (path,) = (original / "tensorboard").iterdir()
    content, scalars = path.read_bytes(), {}
    while content:  # a record is its length, a checksum, the event and another checksum
        (length,) = struct.unpack_from("<Q", content)
        event = event_pb2.Event.FromString(content[12 : 12 + length])
        scalars |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
        content = content[16 + length :]
    for row in experiment.load(original).metrics:
        for name in row.keys() - {"round"}:
            assert scalars[row["round"], name] == pytest.approx(row[name])


@pytest.mark.slow
def test_a_module_from_python_with_diagnostics_gives_the_same_bytes(original, tmp_path):
    changes = {"model.name": "vgg11", "diagnostics.every": 3}  # config.model is ignored
    experiment.run(tiny.config(changes), tmp_path, model=tiny.Tiny())
    rows = tiny.rows(tmp_path)
    for row in rows:  # The diagnostics add this score to every evaluation, and nothing else.
        if "test/accuracy" in row:
            del row["test/accuracy_true_statistics"]
    assert rows == tiny.rows(original)
    assert (tmp_path / "model.msgpack").read_bytes() == (original / "model.msgpack").read_bytes()
    table = report.load_diagnostics(tmp_path)
    assert set(table["round"][table.statistics_std_gap.notna()]) == {1, 3, 4}
    assert (tmp_path / "report.html").exists()


def test_zero_rounds_saves_the_initial_or_the_pretrained_model(original, tmp_path):
    result = tiny.run(tmp_path / "a", {"rounds": 0})
    expected = tiny.Tiny().init(jax.random.key(0), np.zeros((1, 8, 8, 1)), False)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, rtol=1e-5), result.variables, expected
    )
    assert result.metrics == []

    pretrained = experiment.load(original).variables
    from_file = tiny.run(
        tmp_path / "b", {"rounds": 0, "initial_variables": original / "model.msgpack"}
    )
    for result in from_file, tiny.run(tmp_path / "c", {"rounds": 0}, variables=pretrained):
        jax.tree.map(np.testing.assert_array_equal, result.variables, pretrained)
    with pytest.raises(InputError, match=r"\(12,\) at batch_stats/BatchNorm_0/mean.*\(5,\)"):
        tiny.run(tmp_path / "d", model=tiny.Tiny(width=5), variables=pretrained)


@pytest.mark.slow
def test_the_fine_tuning_fields_reach_the_round(tmp_path):
    """One step of AdamW moves a weight by the learning rate, and then by its decay."""
    fields = {
        "rounds": 1,
        "model.trainable": "norms,head",
        "server.clients_per_round": 1,
        "client.max_steps": 1,
        "client.optimizer": "adamw",
        "client.learning_rate": 0.01,
        "client.weight_decay": 50.0,
        "client.decay_norms": False,
    }
    after = tiny.run(tmp_path, fields).variables["params"]
    before = tiny.Tiny().init(jax.random.key(0), np.zeros((1, 8, 8, 1)), False)["params"]
    np.testing.assert_allclose(after["Dense_0"]["kernel"], before["Dense_0"]["kernel"], rtol=1e-5)
    np.testing.assert_allclose(abs(after["BatchNorm_0"]["scale"] - 1), 0.01, rtol=1e-2)
    decayed = 0.5 * before["Dense_1"]["kernel"]
    np.testing.assert_allclose(abs(after["Dense_1"]["kernel"] - decayed), 0.01, rtol=1e-2)


@pytest.mark.slow
def test_own_arrays_with_natural_clients_and_a_validation_split(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(300, 4))
    y, owner = (x[:, 0] > 0).astype(int), np.arange(300) % 3
    y[240:][owner[240:] == 2] ^= 1  # one client's test labels are all wrong
    dataset = data.from_arrays(x[:240], y[:240], x[240:], y[240:], owner[:240], owner[240:])
    changes = {"partition.kind": "natural", "data.validation_fraction": 0.25, "client.epochs": 10}
    last = tiny.run(tmp_path, changes, dataset=dataset).metrics[-1]
    assert last["train/examples"] == 180
    assert last["validation/accuracy"] > 0.85
    assert last["clients/accuracy_worst_tenth"] < 0.15
    assert last["clients/accuracy_mean"] == pytest.approx(last["test/accuracy"])
    assert last["clients/accuracy_std"] == pytest.approx(2**0.5 / 3, abs=0.12)


class Centering(nn.Module):
    @nn.compact
    def __call__(self, x, train):
        return nn.Dense(10)((x - x.mean(0, keepdims=True)).reshape(len(x), -1))


@pytest.mark.parametrize(
    ("changes", "options", "message"),
    [
        ({"model.name": "cnn"}, {}, "at least 16x16"),
        ({"model.name": "mlp", "model.norm": "none", "statistics.policy": "fedbn"}, {}, "FedAvg"),
        ({"model.name": "mlp", "model.norm": "layer", "statistics.policy": "sync"}, {}, "has none"),
        ({"model.name": "no_such_package:Net"}, {}, "cannot be loaded"),
        ({"server.clients_per_round": 7}, {}, "clients_per_round=7 is more than the 6"),
        ({"initial_variables": "missing.msgpack"}, {}, "no readable msgpack"),
        ({"partition.centralized": True, "partition.local": True}, {}, "a variant of its own"),
        ({}, {"model": tiny.Tiny(num_classes=3)}, r"\(3,\) for 10 classes"),
        ({}, {"model": nn.GRUCell(10)}, "'inputs', which normfed cannot fill"),
        ({}, {"model": tiny.Tiny}, "instance of a Linen module"),
        ({"client.epochs": 10**9}, {}, "at most 10,000"),
        ({"data.crop_padding": 10**9}, {}, "at most 1,000"),
        ({"evaluation.examples_per_client": 10**9}, {}, "at most 100,000"),
    ],
)
def test_what_does_not_fit_is_refused_before_anything_is_written(
    changes, options, message, tmp_path
):
    with pytest.raises(InputError, match=message):
        tiny.run(tmp_path / "run", changes, **options)
    assert not (tmp_path / "run").exists()


def test_a_model_that_padding_would_change_is_refused(tmp_path):
    with pytest.raises(InputError, match="Centering mixes the examples"):
        tiny.run(tmp_path, model=Centering())


def test_a_centralized_baseline_holds_the_same_examples_on_one_client():
    federated, central = (
        tiny.set_up(tiny.config({"partition.centralized": flag})).data for flag in (False, True)
    )
    (everything,) = central.clients
    assert sorted(everything) == sorted(np.concatenate(federated.clients))


@pytest.mark.parametrize(
    ("schedule", "rounds", "factors"),
    [
        ("constant", 0, [1, 1, 1]),
        ("step", 4, [1, 1, 0.5]),
        ("exponential", 2, [1, 0.5, 0.25]),
        ("cosine", 0, [1, 0.5 + 0.5**1.5, 0.5]),
    ],
)
def test_learning_rates_in_rounds_1_3_and_5_of_8(schedule, rounds, factors):
    config = tiny.config({"client.schedule": schedule, "client.decay_rounds": rounds})
    rate = make_algorithm(tiny.settings(config), None, lambda: 8).learning_rate
    np.testing.assert_allclose([rate(0), rate(2), rate(4)], 0.05 * np.array(factors), rtol=1e-5)


def test_only_training_is_augmented_and_only_a_clients_data_is_shifted():
    x = np.random.default_rng(0).normal(size=(16, 4, 4, 1)).astype("f4")
    config = tiny.config({"data.flip": True, "partition.feature_shift": "brightness"})
    transform = make_transform(tiny.settings(config), data.fit_scaling(x))

    def change(train, client):
        return transform(x, Context(train, 0, jax.numpy.array(client), jax.random.key(0))) - x

    assert not change(False, -1).any()
    assert np.ptp(change(False, 3)) < 1e-5 < abs(change(False, 3).mean() - change(False, 4).mean())
    assert np.ptp(change(True, 3)) > 1


class Stateful(nn.Module):
    """It has state outside `params` and `batch_stats`, and parameters in bfloat16."""

    @nn.compact
    def __call__(self, x, train):
        table = self.variable("constants", "table", lambda: jnp.arange(63, 0, -2))
        mask = self.variable("constants", "mask", lambda: jnp.array([[0.0] * 10 + [-jnp.inf]]))
        x = x.reshape(len(x), -1)[:, table.value]
        self.sow("activations", "mean", x.mean())
        x = nn.BatchNorm(not train)(nn.Dense(12, param_dtype=jnp.bfloat16)(x))
        return (nn.Dense(11)(nn.relu(x)) + mask.value)[:, :10]


@pytest.mark.slow
def test_other_collections_and_types_train_resume_and_load(tmp_path):
    changes = {"server.optimizer": "momentum", "client.momentum": 0.5, "statistics.policy": "fedbn"}
    tiny.run(tmp_path / "a", changes | {"rounds": 2}, model=Stateful())
    result = tiny.run(tmp_path / "a", changes, model=Stateful())
    losses = [row["train/loss"] for row in result.metrics]
    assert losses[-1] < 0.8 * min(losses[0], np.log(10))

    start = jax.eval_shape(lambda: Stateful().init(jax.random.key(0), jnp.ones((2, 8, 8, 1)), True))
    same = jax.tree.map(
        lambda a, b: (a.shape, a.dtype) == (b.shape, b.dtype), result.variables, start
    )
    assert jax.tree.all(same)
    assert result.variables["constants"]["table"].tolist() == list(range(63, 0, -2))

    pretrained = {"rounds": 0, "initial_variables": tmp_path / "a/model.msgpack"}
    again = tiny.run(tmp_path / "b", pretrained, model=Stateful())
    jax.tree.map(np.testing.assert_array_equal, again.variables, result.variables)


@pytest.mark.parametrize("owners", [[5, 170, 900], ["Basel", "Bern", "Zug"]])
@pytest.mark.slow
def test_a_client_that_diverges_is_named_as_in_the_users_data(owners, tmp_path):
    x = np.random.default_rng(0).normal(size=(90, 4))
    x[30:60] = np.sign(x[30:60]) * 3e38
    dataset = data.from_arrays(x, np.arange(90) % 2, x[:9], np.arange(9) % 2, np.repeat(owners, 30))
    unscaled = {"partition.kind": "natural", "data.scaling": "none"}
    for _ in range(2):  # The second launch reads the verdict from the workdir.
        with pytest.raises(experiment.DivergedError) as caught:
            tiny.run(tmp_path, unscaled, dataset=dataset)
        assert caught.value.client == owners[1]
        assert f"round 1: client {owners[1]}'s" in str(caught.value)
        assert "checkpoint" not in str(caught.value)
    assert json.loads((tmp_path / "partition.json").read_text())["client_names"][1] == str(
        owners[1]
    )
