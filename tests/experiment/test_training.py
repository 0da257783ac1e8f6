"""Training that is right under the default settings, and when it counts as diverged."""

import json

import numpy as np
import pytest

from normfed import data, experiment, tasks
from normfed.errors import InputError
from normfed.experiment.config import with_changes
from tests.experiment import tiny


def accuracy(folder, changes):
    quick = {"model.name": "mlp", "eval_every": 0, "diagnostics.every": 0, "evaluation.clients": 0}
    result = experiment.run(with_changes({}, quick | changes), folder, report=False)
    return result.metrics[-1]["test/accuracy"]


@pytest.mark.slow
def test_clients_of_18_examples_lose_nothing_to_their_last_batch(tmp_path):
    clients = {"partition.num_clients": 40, "partition.examples_per_class": 9}
    changes = clients | {"server.clients_per_round": 4}
    even = accuracy(tmp_path / "even", changes)
    assert even > accuracy(tmp_path / "short", changes | {"client.last_batch": "short"}) + 0.05


@pytest.mark.slow
@pytest.mark.parametrize("policy", ["freeze", "shared"])
@pytest.mark.parametrize("rate", [0.1, 1.0])
def test_constant_statistics_train_at_the_rates_of_average(policy, rate, tmp_path):
    assert accuracy(tmp_path, {"statistics.policy": policy, "client.learning_rate": rate}) > 0.88


def test_batches_of_one_are_refused_before_anything_is_written(tmp_path):
    with pytest.raises(InputError, match=r"batch size of 1.*client\.batch_size"):
        tiny.run(tmp_path / "run", {"client.batch_size": 1})
    assert not (tmp_path / "run").exists()


def wrong_by(original, factor):
    variables = experiment.load(original).variables
    variables["params"]["Dense_1"]["kernel"] = -factor * variables["params"]["Dense_1"]["kernel"]
    return variables


@pytest.mark.parametrize(("factor", "round"), [(1e14, 1), (1e8, 3)])
def test_a_huge_finite_loss_counts_as_diverged(factor, round, original, tmp_path):
    changes = {"rounds": 3, "client.learning_rate": 1e-20}
    with pytest.raises(experiment.DivergedError, match=f"round {round}: client .* has exploded"):
        tiny.run(tmp_path, changes, variables=wrong_by(original, factor))
    assert json.loads((tmp_path / "status.json").read_text())["state"] == "diverged"


def test_no_loss_stops_a_private_run(original, tmp_path):
    changes = {"rounds": 1, "privacy.clip_norm": 0.5, "privacy.noise_multiplier": 0.4}
    result = tiny.run(tmp_path, changes, variables=wrong_by(original, 1e14))
    assert result.metrics[-1]["train/loss"] > 1e13


def test_a_plug_ins_loss_is_judged_on_its_own_scale(registry, tmp_path):
    task = tasks.classification()
    scaled = task._replace(loss=lambda output, y: 1e14 * task.loss(output, y))
    experiment.register("task.kind", "scaled", lambda: scaled)
    result = tiny.run(tmp_path, {"task.kind": "scaled", "client.learning_rate": 1e-15})
    assert result.metrics[-1]["train/loss"] > 1e13


def test_one_clients_wild_examples_do_not_end_a_run_whose_model_is_sound(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.normal(size=(6000, 4)).astype("f4")
    y = 1e9 * x[:, 0]
    y[0] = 1e13  # Its standardized error is about the root of the number of examples.
    dataset = data.from_arrays(x, y, x[1:99], y[1:99], client_train=np.arange(6000).clip(max=2))
    changes = {"task.kind": "regression", "partition.kind": "natural", "rounds": 1}
    result = tiny.run(tmp_path, changes | {"client.learning_rate": 1e-3}, dataset=dataset)
    assert result.metrics[-1]["test/loss"] < 10
