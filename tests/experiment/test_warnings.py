"""Settings that have no effect, and runs that finish without having learned."""

import pytest

from normfed.config.choices import choices_of
from normfed.errors import InputError
from normfed.experiment import resolution, unused
from tests.experiment import tiny


@pytest.mark.parametrize(
    ("name", "value", "matters_with"),
    [
        ("partition.alpha", 0.1, {"partition.kind": "dirichlet"}),
        ("data.directory", "elsewhere", {"data.name": "cifar10"}),
        ("partition.shift_strength", 1.0, {"partition.feature_shift": "noise"}),
        ("client.decay_rate", 0.1, {"client.schedule": "step"}),
        ("client.proximal_mu", 1.0, {"client.correction": "fedprox"}),
        ("server.momentum", 0.5, {"server.optimizer": "adam"}),
        ("statistics.hybrid_rate", 0.5, {"statistics.policy": "hybrid"}),
        ("model.num_groups", 2, {"model.norm": "fedws"}),
    ],
)
def test_a_setting_without_effect_is_refused_unless_some_run_uses_it(name, value, matters_with):
    idle, used = (choices_of({name: value} | others) for others in ({}, matters_with))
    runs = [(chosen, resolution.resolve(chosen, None)) for chosen in (idle, used)]
    unused.check_settings(runs, given=())
    with pytest.raises(InputError, match=f"^{name} is set, but would have no effect"):
        unused.check_settings(runs[:1], given=())


def test_a_norm_that_an_own_model_ignores_is_refused(tmp_path):
    with pytest.raises(InputError, match=r"model\.norm is set.*your own model.*replace_norms"):
        tiny.run(tmp_path / "run", {"rounds": 0, "model.norm": "layer"})
    assert not (tmp_path / "run").exists()


def test_extending_a_cosine_schedule_past_its_end_is_refused(tmp_path):
    tiny.run(tmp_path, {"client.schedule": "cosine", "rounds": 2})
    before = tiny.files(tmp_path)
    with pytest.raises(InputError, match=r"after round 2.*client\.decay_rounds=6"):
        tiny.run(tmp_path, {"client.schedule": "cosine", "rounds": 6})
    assert tiny.files(tmp_path) == before


@pytest.mark.parametrize(
    ("changes", "warning"),
    [
        ({"statistics.policy": "freeze", "statistics.freeze_round": 3}, "before its statistics"),
        ({"client.schedule": "step", "client.decay_rounds": 2}, "learning rate in round 3"),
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
