"""Settings that have no effect, and runs that finish without having learned."""

import pytest

from normfed import experiment
from normfed.experiment import unused
from normfed.experiment.config import resolve
from tests.experiment import tiny


@pytest.mark.parametrize(
    ("name", "value", "matters_with"),
    [
        ("partition.alpha", 0.1, {"partition.kind": "dirichlet"}),
        ("partition.shift_strength", 1.0, {"partition.feature_shift": "noise"}),
        ("client.decay_rate", 0.1, {"client.schedule": "step"}),
        ("client.proximal_mu", 1.0, {"client.correction": "fedprox"}),
        ("server.momentum", 0.5, {"server.optimizer": "adam"}),
        ("statistics.hybrid_rate", 0.1, {"statistics.policy": "hybrid"}),
        ("model.num_groups", 2, {"model.norm": "fedws"}),
    ],
)
def test_a_setting_without_effect_is_warned_of_unless_some_run_uses_it(
    name, value, matters_with, caplog
):
    idle = resolve(experiment.default_config(), **{name: value})
    unused.check_settings(
        [idle, resolve(idle, **matters_with)], given_model=False, given_dataset=False
    )
    assert not caplog.messages
    unused.check_settings([idle], given_model=False, given_dataset=False)
    (message,) = caplog.messages
    assert message.startswith(f"{name} has no effect")


def test_a_norm_that_an_own_model_ignores_is_warned_of(tmp_path, caplog):
    tiny.run(tmp_path, {"rounds": 0, "model.norm": "layer"})
    assert "model.norm has no effect: your own model" in caplog.text


def test_extending_a_cosine_schedule_past_its_end_is_warned_of(tmp_path, caplog):
    tiny.run(tmp_path, {"client.schedule": "cosine", "rounds": 2})
    assert "cosine" not in caplog.text
    tiny.run(tmp_path, {"client.schedule": "cosine", "rounds": 6})
    assert "rounds 3 to 6 do not change the weights" in caplog.text
    assert "client.decay_rounds=6" in caplog.text


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"statistics.policy": "freeze", "statistics.freeze_round": 3}, "before its statistics"),
        ({"client.schedule": "step", "client.decay_rounds": 2}, "learning rate in round 3"),
        ({"client.schedule": "step"}, "learning rate in round 3"),
    ],
)
def test_a_change_in_round_3_is_warned_of_until_the_run_reaches_it(
    changes, warning, tmp_path, caplog
):
    tiny.run(tmp_path, changes | {"rounds": 2})
    assert warning in caplog.text
    caplog.clear()
    tiny.run(tmp_path, changes | {"rounds": 3})
    assert warning not in caplog.text


def test_a_huge_finite_loss_is_warned_of_once(original, tmp_path, caplog):
    variables = experiment.load(original).variables
    variables["params"]["Dense_1"]["kernel"] = -1e8 * variables["params"]["Dense_1"]["kernel"]
    tiny.run(tmp_path, {"rounds": 2}, variables=variables)
    (message,) = (line for line in caplog.messages if "blown up" in line)
    assert "in round 1" in message and "client.learning_rate" in message
