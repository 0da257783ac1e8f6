"""Training that is right under the default settings, and when it counts as diverged."""

import contextlib
import json

import numpy as np
import pytest

from normfed import experiment, federated, tasks
from normfed.config.choices import with_changes
from normfed.errors import InputError
from normfed.experiment import rounds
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


@pytest.mark.slow
def test_no_loss_stops_a_private_run(original, tmp_path):
    changes = {"rounds": 1, "privacy.clip_norm": 0.5, "privacy.noise_multiplier": 0.4}
    result = tiny.run(tmp_path, changes, variables=wrong_by(original, 1e14))
    assert result.metrics[-1]["train/loss"] > 1e13


@pytest.mark.slow
def test_a_plug_ins_loss_is_judged_on_its_own_scale(registry, tmp_path):
    task = tasks.classification()
    scaled = task._replace(loss=lambda output, y: 1e14 * task.loss(output, y))
    experiment.register("task.kind", "scaled", lambda: scaled)
    result = tiny.run(tmp_path, {"task.kind": "scaled", "client.learning_rate": 1e-15})
    assert result.metrics[-1]["train/loss"] > 1e13


@pytest.mark.parametrize(
    ("aggregator", "round", "losses", "diverged"),
    [
        ("mean", 3, [1, 1e14, 1], True),
        ("mean", 3, [1e7, 1e7, 1e7], False),  # The spike may yet pass.
        ("mean", 4, [1, 1e7, 1], False),  # It is the last round, but the model is sound.
        ("median", 3, [1, 1e14, np.nan], False),
        ("median", 3, [1e14, 1e14, np.nan], True),
    ],
)
def test_a_loss_that_the_model_outlives_is_no_divergence(aggregator, round, losses, diverged):
    with tiny.shared_programs():
        setup = tiny.set_up(tiny.config({"server.aggregator": aggregator}))
    test = setup.data.held_out["test"]
    placed = setup.programs.evaluator.place(test.x, test.y)
    check = rounds.watch_divergence(setup, rounds.populate(setup), placed)
    state = setup.programs.federation.init(setup.first_variables())._replace(round=round)
    report = federated.Report(np.arange(3), np.ones(3), losses, np.isfinite(losses), True, {})
    with pytest.raises(experiment.DivergedError) if diverged else contextlib.nullcontext():
        check(state, report)
