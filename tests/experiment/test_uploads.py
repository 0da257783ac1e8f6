"""Whole runs with privacy, robust rules, faulty clients and compression."""

import html
import json

import numpy as np
import pandas as pd
import pytest

from normfed import experiment, federated, report
from normfed.errors import InputError
from normfed.federated import accounting
from tests.experiment import tiny

PRIVATE = {"privacy.clip_norm": 0.5, "privacy.noise_multiplier": 0.4}
QUIET = PRIVATE | {"privacy.noise_multiplier": 0.02}
MLP = {"model.name": "mlp"}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"privacy.epsilon": 3.0}, "set privacy.clip_norm"),
        ({"privacy.delta": 1e-3}, "privacy.delta is set, but would have no effect"),
        (PRIVATE | {"privacy.epsilon": 3.0}, "not both"),
        ({"privacy.clip_norm": 1.0, "privacy.epsilon": 0.0}, "must be above 0"),
        (PRIVATE | {"server.aggregator": "median"}, "median cannot be combined with privacy"),
        (PRIVATE | {"data.scaling": "standard"}, "the scaling cannot come from the clients"),
        (PRIVATE | {"statistics.policy": "sync"}, "policy=sync cannot be combined with privacy"),
        (PRIVATE | {"client.correction": "scaffold"}, "scaffold cannot be combined with privacy"),
        (PRIVATE | MLP | {"model.norm": "batch_renorm"}, "renorm cannot be combined with privacy"),
        (PRIVATE | {"attack.kind": "alie"}, "alie cannot be combined with privacy"),
        (PRIVATE | MLP | {"model.norm": "layer", "privacy.statistics_share": 0.5}, "no running"),
        (
            {"server.aggregator": "median", "statistics.policy": "recompute"},
            "recompute cannot be combined with server.aggregator=median",
        ),
        ({"server.aggregator": "krum"}, "at least 5 clients, not 3"),
        ({"server.faulty": 2}, "would have no effect"),
        ({"attack.fraction": 0.5}, "would have no effect"),
        ({"attack.target": "weights"}, "would have no effect"),
        ({"attack.kind": "nan", "attack.fraction": 0.01}, "one of the 6 clients"),
        ({"attack.kind": "label_flip", "attack.target": "statistics"}, "cannot be confined"),
        ({"attack.kind": "variance", "statistics.policy": "local"}, "the server reads none"),
        ({"compression.bits": 4}, "would have no effect"),
        ({"compression.kind": "top_k", "compression.fraction": 1.5}, "at most 1"),
        ({"compression.kind": "quantize", "model.trainable": "norms"}, "would have no effect"),
    ],
)
def test_what_cannot_work_is_refused_by_name(changes, message, tmp_path):
    with pytest.raises(InputError, match=message):
        tiny.run(tmp_path / "run", changes)
    assert not (tmp_path / "run").exists()


def test_every_run_logs_its_bytes(original):
    values = 65 * 12 + 13 * 10 + 4 * 12  # two dense layers, and a norm with its statistics
    assert [row["upload/bytes"] for row in tiny.rows(original)] == [3 * 4 * values] * 4


@pytest.mark.slow
def test_epsilon_noise_and_unsent_updates_carry_across_a_resume(tmp_path):
    changes = PRIVATE | {"compression.kind": "top_k", "server.optimizer": "momentum"}
    changes |= {"server.average_decay": 0.5, "attack.kind": "nan", "client.failure_rate": 0.1}
    whole = tiny.run(tmp_path / "whole", changes)
    tiny.run(tmp_path / "parts", changes | {"rounds": 2})
    tiny.run(tmp_path / "parts", changes)
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "parts")
    expected = [accounting.epsilon(0.4, 0.5, rounds, 1e-5) for rounds in (1, 2, 3, 4)]
    assert [row["privacy/epsilon"] for row in whole.metrics] == expected
    # Measured statistics would bypass the noise, so the averaged model must not have them.
    short = [tiny.run(tmp_path / "short", changes | {"rounds": n}) for n in (1, 2)]
    first, second = (each.variables["batch_stats"]["BatchNorm_0"]["mean"] for each in short)
    averaged = short[1].averaged_variables["batch_stats"]["BatchNorm_0"]["mean"]
    np.testing.assert_allclose(averaged, (first + 2 * second) / 3, atol=1e-6)


@pytest.mark.slow
def test_a_target_epsilon_is_spent_in_the_last_round_and_never_exceeded(tmp_path):
    config = tiny.config({"privacy.clip_norm": 0.5})
    for folder, target in zip(
        experiment.sweep(config, tmp_path, {"privacy.epsilon": [2, 8]}), (2, 8), strict=True
    ):
        assert 0.99 * target < tiny.rows(folder)[-1]["privacy/epsilon"] <= target
    assert list(pd.read_csv(tmp_path / "table.csv").epsilon.round(1)) == [2, 8]
    assert "this is a simulation" in (tmp_path / "report.html").read_text()
    with pytest.raises(InputError, match="rounds=6 would exceed it"):
        tiny.run(folder, {"privacy.clip_norm": 0.5, "privacy.epsilon": 8.0, "rounds": 6})

    # The noise that a sweep's shared program gets is that of each run's own target.
    noise = tiny.rows(folder)[-1]["privacy/noise_multiplier"]
    tiny.run(tmp_path / "by_noise", {"privacy.clip_norm": 0.5, "privacy.noise_multiplier": noise})
    tiny.assert_same_run(folder, tmp_path / "by_noise")


@pytest.mark.slow
def test_nan_stops_the_mean_and_not_the_median(tmp_path):
    changes = {"attack.kind": "nan", "attack.fraction": 0.2, "server.clients_per_round": 0}
    with pytest.raises(experiment.DivergedError, match="round 1"):
        tiny.run(tmp_path / "mean", changes)
    result = tiny.run(tmp_path / "median", changes | {"server.aggregator": "median"})
    assert result.metrics[-1]["test/accuracy"] > 0.5
    assert [row["attack/clients"] for row in result.metrics] == [1] * 4


@pytest.mark.slow
def test_more_faulty_clients_than_a_rule_is_set_for_get_a_warning(tmp_path, caplog):
    changes = {"attack.kind": "nan", "attack.fraction": 0.5, "server.clients_per_round": 0}
    tiny.run(tmp_path, changes | {"server.aggregator": "median", "server.faulty": 1})
    assert caplog.text.count("3 faulty clients, which is more than server.faulty=1") == 1


@pytest.mark.slow
def test_a_robust_run_still_diverges_if_every_client_does(tmp_path):
    with pytest.raises(experiment.DivergedError, match="training is not finite"):
        tiny.run(tmp_path, {"server.aggregator": "median", "client.learning_rate": 1e30})


@pytest.mark.slow
def test_the_report_names_the_faulty_client_and_the_diagnostics_show_it(tmp_path):
    changes = {"attack.kind": "variance", "attack.fraction": 0.2, "server.clients_per_round": 0}
    experiment.run(tiny.config(changes), tmp_path)
    (client,) = json.loads((tmp_path / "partition.json").read_text())["faulty"]
    rows = report.load_diagnostics(tmp_path).dropna(subset="upload_var_distance")
    assert set(rows[rows.upload_var_distance > 100].client) == {client}
    assert set(rows[rows.faulty.eq(True)].client) == {client}
    page = html.unescape((tmp_path / "report.html").read_text())
    assert f"of seed 0 are: {client}." in page and "running variances stand out most" in page
    assert {"bytes.png", "faults.png"} < {path.name for path in (tmp_path / "figures").iterdir()}


@pytest.mark.slow
@pytest.mark.parametrize(
    "changes",
    [
        QUIET | {"statistics.policy": "freeze", "client.correction": "fedprox"},
        QUIET | {"statistics.policy": "shared", "compute.dtype": "bfloat16"},
        QUIET | {"statistics.policy": "fedbn", "diagnostics.every": 2},
        {"server.aggregator": "geometric_median", "client.correction": "scaffold"},
        {"server.aggregator": "trimmed_mean", "attack.kind": "alie", "statistics.policy": "pooled"},
        {"server.aggregator": "median", "model.norm": "batch_renorm", "attack.kind": "sign_flip"}
        | MLP,
        {"compression.kind": "quantize", "statistics.policy": "hybrid"},
        {"compression.kind": "top_k", "statistics.policy": "sync", "attack.kind": "label_flip"},
    ],
    ids=lambda changes: "-".join(map(str, changes.values())),
)
def test_methods_train_together(changes, tmp_path):
    rows = tiny.run(tmp_path, {"rounds": 8} | changes).metrics
    assert rows[-1]["clients/accuracy_mean"] > 0.25  # Chance is 0.1.


def test_a_plug_in_may_share_a_field_of_a_built_in_method_but_not_its_name(registry):
    def mine(faulty=2):
        return federated.aggregators.mean()

    with pytest.raises(InputError, match="top_k is taken"):
        experiment.register("compression.kind", "top_k", lambda: federated.transforms.identity())
    experiment.register("server.aggregator", "mine", mine)
    found = [tiny.settings(tiny.config({"server.aggregator": name})) for name in ("mine", "median")]
    assert [each["server.faulty"] for each in found] == [2, 1]
