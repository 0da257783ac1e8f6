"""Every client's scores after the last round, against the saved model applied by hand."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from normfed import data, experiment, report
from normfed.errors import InputError
from tests.experiment import tiny


def test_every_client_is_scored_also_beyond_the_sample(tmp_path, original):
    result, digits = tiny.run(tmp_path, {"evaluation.clients": 2}), data.load("digits")
    table = report.load_clients(tmp_path)
    assert table.client.tolist() == list(range(6)) and set(table["round"]) == {4}
    assert table.train_examples.sum() == len(digits.train.y) and set(table.examples) == {100}

    clients = data.partition(digits.train, "quantity", num_clients=6, alpha=5.0, seed=0)
    test_sets = data.client_test_sets(digits.train, clients, digits.test, size=100, seed=0)
    x = data.scale(digits.test.x, data.fit_scaling(digits.train.x))
    hits = np.asarray(tiny.Tiny().apply(result.variables, x, False).argmax(-1) == digits.test.y)
    np.testing.assert_allclose(table.accuracy, [hits[own].mean() for own in test_sets])
    logged = experiment.load(original).metrics[-1]["clients/accuracy_mean"]
    assert table.accuracy.mean() == pytest.approx(logged)


@pytest.mark.slow
def test_unseen_clients_are_marked_and_score_as_in_the_log(tmp_path):
    changes = {"partition.unseen": "0.3", "evaluation.headline": "auroc"}
    last = tiny.run(tmp_path, changes).metrics[-1]
    table = report.load_clients(tmp_path)
    assert table.client[table.unseen].tolist() == [4, 5] and len(table) == 6
    means = table.groupby("unseen").auroc.mean().tolist()
    assert means == pytest.approx([last["clients/auroc_mean"], last["unseen/auroc"]])


def test_a_damaged_file_is_named_and_then_rebuilt(finished):
    path = finished / "client_scores.json"
    whole = path.read_text()
    path.write_text(json.dumps({"round": 4}))
    with pytest.raises(InputError, match=r"client_scores\.json is damaged.*Launch"):
        report.load_clients(finished)
    tiny.run(finished)
    assert path.read_text() == whole


def test_a_run_of_an_earlier_release_has_no_rows_and_is_named(finished, tmp_path, caplog):
    old = shutil.copytree(Path(__file__).parent / "stored/private-fedbn/seed=0", tmp_path / "old")
    table = report.load_clients(old)
    assert table.empty and {"client", "examples", "accuracy"} <= set(table)
    assert "no scores by client, such as old" in caplog.text
    assert report.load_clients(tmp_path).run.tolist() == [finished.name] * 6


@pytest.mark.slow
def test_clients_keep_their_ids_and_their_examples_when_they_are_joined(tmp_path):
    rng = np.random.default_rng(0)
    x, owner = rng.normal(size=(300, 4)), np.resize(["007", "7", "north", "untested"], 300)
    y, owner[243::4] = (x[:, 0] > 0).astype(int), "north"
    dataset = data.from_arrays(x[:240], y[:240], x[240:], y[240:], owner[:240], owner[240:])
    config = tiny.config({"partition.kind": "natural", "server.clients_per_round": 0})
    variants = {"fedbn": {"statistics.policy": "fedbn"}, "joined": {"partition.centralized": True}}
    folders = experiment.compare(config, tmp_path, variants, dataset=dataset, report=False)
    table = report.load_clients(tmp_path)
    for variant, folder in zip(variants, folders, strict=True):
        rows, result = table[table.variant == variant].set_index("client"), experiment.load(folder)
        assert rows.examples.to_dict() == {"007": 15, 7: 15, "north": 30, "untested": 0}
        assert np.isnan(rows.accuracy["untested"])
        for client in "007", 7, "north":
            own = 240 + np.flatnonzero(owner[240:] == str(client))
            scores = result.evaluate(x[own], y[own], client=client if variant == "fedbn" else None)
            assert rows.loss[client] == pytest.approx(scores["loss"], rel=1e-4)
