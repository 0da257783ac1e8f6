"""Whole runs with `partition.unseen`, and `Result.adapt`."""

import pickle

import numpy as np
import pandas as pd
import pytest

from normfed import data, experiment
from normfed.errors import InputError
from tests.experiment import tiny

pytestmark = pytest.mark.slow

FIELDS = {
    "rounds": 6,
    "partition.kind": "natural",
    "partition.unseen": "c",
    "server.clients_per_round": None,
    "data.validation_fraction": 0.1,
    "diagnostics.every": 3,
    "client.learning_rate": 0.2,
}


def sites(offset):
    """Site c measures with an offset. Every third example is for testing."""
    rng = np.random.default_rng(0)
    y, owners = rng.integers(0, 3, 450), np.repeat(list("abc"), 150)
    x = (
        rng.normal(size=(450, 5))
        + 3 * np.eye(5)[y]
        + offset * np.outer(owners == "c", np.eye(5)[0])
    )
    train, test = ([a[rows] for a in (x, y, owners)] for rows in np.arange(450) % 3 == [[1], [0]])
    return *train[:2], *test[:2], train[2], test[2]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unseen")
    tiny.run(folder, FIELDS, dataset=data.from_arrays(*sites(8)))
    return folder


def test_their_data_changes_only_their_scores(folder, tmp_path):
    tiny.run(tmp_path, FIELDS, dataset=data.from_arrays(*sites(-3)))
    for name in "model.msgpack", "preprocessing.json", "diagnostics/00000001.parquet":
        assert (folder / name).read_bytes() == (tmp_path / name).read_bytes()
    ours, theirs = tiny.rows(folder)[-1], tiny.rows(tmp_path)[-1]
    assert {name.partition("/")[0] for name in ours if ours[name] != theirs[name]} == {"unseen"}


def test_a_loaded_result_adapts_to_the_logged_scores(folder):
    x, y, x_test, y_test = (array[100:] for array in sites(8)[:4])
    result = experiment.load(folder)
    before, last = result.predict(x_test), result.metrics[-1]
    forms = {"": result, "_adapted": result.adapt(x), "_tuned": result.adapt(x, y)}
    for suffix, each in forms.items():
        loss = each.evaluate(x_test, y_test)["loss"]
        assert last[f"unseen/loss{suffix}"] == pytest.approx(loss, rel=1e-4)
    assert last["unseen/accuracy_adapted"] > last["unseen/accuracy"] + 0.2
    assert last["unseen/loss_tuned"] < last["unseen/loss_adapted"]
    np.testing.assert_array_equal(result.predict(x_test), before)
    copy = pickle.loads(pickle.dumps(forms["_tuned"]))
    np.testing.assert_array_equal(copy.predict(x_test), forms["_tuned"].predict(x_test))
    with pytest.raises(InputError, match="Local steps need labels"):
        result.adapt(x, steps=3)


def test_a_model_without_statistics_adapts_only_with_labels(tmp_path):
    x, _, _, _, owners, _ = sites(0)
    table = pd.DataFrame({"a": x[:, 0], "b": x[:, 1], "dose": x[:, 0] + 5 * (owners == "c")})
    table.assign(site=owners).to_csv(tmp_path / "t.csv", index=False)
    fields = {"data.name": str(tmp_path / "t.csv"), "data.target": "dose", "diagnostics.every": 0}
    fields |= {"data.client_feature": "site", "model.name": "mlp", "model.norm": "layer"}
    result = tiny.run(tmp_path / "run", FIELDS | fields | {"client.learning_rate": 0.01})
    last, theirs = result.metrics[-1], table[owners == "c"]
    assert "unseen/rmse_adapted" not in last and last["unseen/rmse_tuned"] < last["unseen/rmse"] / 2
    with pytest.raises(InputError, match="nothing to adapt without labels"):
        result.adapt(theirs)
    tuned = result.adapt(theirs[:25], True).evaluate(theirs[25:])["rmse"]
    assert tuned < result.evaluate(theirs[25:])["rmse"] / 2
