"""`partition.local` and `partition.centralized`, as variants of a comparison."""

import dataclasses
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from normfed import data, experiment, federated, report
from normfed.config import bounds
from normfed.config.choices import Source, as_choices, choices_of
from normfed.errors import InputError
from normfed.experiment import plan, preprocessing, unused
from normfed.experiment.build import Materials
from normfed.workdir import files, migrations, record
from tests.experiment import tiny

VARIANTS = {
    "federated": {},
    "alone": {"partition.local": True},
    "pooled": {"partition.centralized": True},
}
OF_A_SERVER = {
    "server.optimizer": "adam",
    "server.average_decay": 0.9,
    "statistics.policy": "freeze",
    "statistics.freeze_round": 2,
    "compression.kind": "top_k",
    "client.correction": "fedprox",
    "privacy.clip_norm": 1.0,
    "privacy.epsilon": 8.0,
    "attack.kind": "label_flip",
    "attack.fraction": 0.2,
}


def planned(folder, changes, **design):
    chosen = choices_of(tiny.config(changes))
    return plan.plan(chosen, plan.Design(VARIANTS, **design), Materials(), files.as_path(folder))


def test_a_bound_is_not_tuned_over_what_only_a_server_has(tmp_path):
    tune = {"server.learning_rate": [0.5, 1.0], "client.learning_rate": [0.1, 0.2]}
    runs = planned(tmp_path, {"data.validation_fraction": 0.1}, tune=tune)
    assert [run.part.variant for run in runs] == ["federated"] * 4 + ["alone"] * 2 + ["pooled"] * 2


@pytest.mark.parametrize("bound", ["partition.local", "partition.centralized"])
@pytest.mark.parametrize("field", ["server.optimizer", "privacy.clip_norm", "statistics.policy"])
def test_a_lone_bound_refuses_a_setting_of_the_server(bound, field, tmp_path):
    with pytest.raises(InputError, match=f"{field} is set.* under {bound}, nothing is sent"):
        tiny.run(tmp_path, {bound: True, field: OF_A_SERVER[field]})


@pytest.mark.parametrize("bound", ["partition.local", "partition.centralized"])
def test_a_flag_cannot_drop_the_privacy_of_a_preset_unasked(bound, tmp_path):
    def launch(flags):
        preset = as_choices({"privacy.clip_norm": 1.0, "privacy.epsilon": 8.0}, Source.FILE)
        chosen = preset | as_choices(flags, Source.FLAG)
        return plan.plan(chosen, plan.Design(), Materials(), files.as_path(tmp_path))

    with pytest.raises(InputError, match="no run would be private"):
        launch({bound: True})
    assert launch({bound: True, "privacy.clip_norm": 0.0})[0].settings[bound]


def test_a_bound_keeps_the_public_examples_of_a_private_comparison():
    settings = tiny.settings(tiny.config(VARIANTS["alone"])) | {"privacy.public_data": "a.npz"}
    assert bounds.in_effect(settings).privacy.public_data == "a.npz"
    assert "privacy.public_data" not in unused.unused_fields(settings)


def test_a_stored_centralized_run_keeps_its_server(tmp_path):
    config = {"partition": {"centralized": True}, "server": {"optimizer": "adam"}}
    stored = migrations.upgrade_record({"format_version": 1, "config": config})
    assert bounds.in_effect(record.settings_of(stored)).server.optimizer == "adam"


def test_joined_examples_keep_the_feature_shift_of_their_client():
    shift = {"partition.feature_shift": "contrast"}
    apart, joined = (tiny.settings(tiny.config(shift | VARIANTS[n])) for n in ("alone", "pooled"))
    dataset = data.load("digits")
    clients = experiment.data.divide(apart, dataset).clients
    inputs = preprocessing.training_inputs(joined, experiment.data.divide(joined, dataset))
    scaling = data.fit_scaling(dataset.train.x, "symmetric")

    def seen(x, client):
        return preprocessing.make_transform(joined, scaling)(
            x, federated.Context(True, jnp.uint32(0), jnp.int32(client), jax.random.key(0))
        )

    rows = np.array([client[0] for client in clients])
    expected = [seen(dataset.train.x[[row]], i)[0] for i, row in enumerate(rows)]
    np.testing.assert_allclose(
        seen({k: v[rows] for k, v in inputs.items()}, 0), expected, atol=1e-6
    )


@pytest.fixture(scope="module")
def alone(tmp_path_factory):
    folder = tmp_path_factory.mktemp("alone")
    return tiny.run(folder, VARIANTS["alone"] | {"data.validation_fraction": 0.1})


@pytest.mark.slow
def test_the_test_score_is_the_mean_of_the_clients_models(alone):
    x, y = data.load("digits").test[:2]
    own = [(alone.predict(x, client=i).argmax(-1) == y).mean() for i in alone.client_variables]
    assert len(set(own)) > 1
    assert alone.metrics[-1]["test/accuracy"] == pytest.approx(np.mean(own))
    assert alone.evaluate(x, y)["accuracy"] == pytest.approx(np.mean(own))
    assert alone.metrics[-1]["validation/accuracy"] == pytest.approx(np.mean(own), abs=0.1)
    assert {row["upload/bytes"] for row in alone.metrics} == {0}
    with pytest.raises(InputError, match=r"predict\(x, client="):
        alone.predict(x)
    with pytest.raises(InputError, match="global model never trained"):
        tiny.settings(tiny.config({"initial_variables": str(alone.workdir / "model.msgpack")}))


@pytest.mark.slow
def test_each_clients_model_is_validated_on_its_own_examples(alone):
    changes = VARIANTS["alone"] | {"data.validation_fraction": 0.1}
    found = experiment.data.divide(tiny.settings(tiny.config(changes)), data.load("digits"))
    x, y = found.held_out["validation"][:2]
    assert 1 not in alone.client_variables  # No round has sampled it, so it has the initial model.
    everyone = dataclasses.replace(alone, client_variables={1: {}, **alone.client_variables})
    own = [
        (everyone.predict(x[rows], client=i).argmax(-1) == y[rows]).mean()
        for i, rows in found.validation_sets.items()
    ]
    assert len(own) == 6
    assert alone.metrics[-1]["validation/accuracy_clients"] == pytest.approx(np.mean(own))


@pytest.mark.slow
def test_clients_that_train_alone_resume(alone, tmp_path):
    changes = VARIANTS["alone"] | {"data.validation_fraction": 0.1}
    tiny.run(tmp_path, changes | {"rounds": 2})
    tiny.run(tmp_path, changes)
    tiny.assert_same_run(tmp_path, alone.workdir)
    assert (tmp_path / "clients.msgpack").read_bytes() == (
        alone.workdir / "clients.msgpack"
    ).read_bytes()


@pytest.mark.slow
def test_the_bounds_go_without_the_server_of_their_comparison(alone, tmp_path):
    config = tiny.config(OF_A_SERVER | {"data.validation_fraction": 0.1})
    for _ in "trains", "finds the runs finished":
        with tiny.shared_programs():
            _, floor, ceiling = experiment.compare(config, tmp_path, VARIANTS, report=False)
    tiny.assert_same_run(floor, alone.workdir)
    last = tiny.rows(ceiling)[-1]
    assert last["test/accuracy"] > 0.8 and "privacy/epsilon" not in last
    for folder in floor, ceiling:
        assert json.loads((folder / "config.json").read_text())["released"] == []
    summary = " ".join(report.format_summary(tmp_path).split())
    assert "With federated, federating paid for" in summary and " of 6 clients" in summary
    assert "trails centralized training" in summary
    assert "go without the others' privacy" in summary


@pytest.mark.slow
def test_an_unseen_client_gets_the_mean_of_the_others_models(tmp_path):
    changes = VARIANTS["alone"] | {"partition.unseen": "0.2"}
    result = tiny.run(tmp_path, changes)
    with tiny.shared_programs():
        new = tiny.set_up(tiny.config(changes)).data.unseen
    x, y = (each[new.tested[0]] for each in new.examples[:2])
    own = [(result.predict(x, client=i).argmax(-1) == y).mean() for i in result.client_variables]
    assert result.metrics[-1]["unseen/accuracy"] == pytest.approx(np.mean(own))
    clients = report.load_clients(tmp_path)
    assert clients.accuracy[clients.unseen].item() == pytest.approx(np.mean(own))
