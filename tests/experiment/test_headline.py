"""Which score ranks the runs, and tuning by it."""

import shutil
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from sklearn import metrics

from normfed import data, experiment, report
from normfed.config.choices import choices_of, with_changes
from normfed.errors import InputError
from normfed.experiment import plan
from normfed.experiment.build import Materials
from normfed.workdir.files import as_path
from tests.experiment import tiny
from tests.experiment.stored import cases

IID = {"partition.kind": "iid"}


def dataset(counts, test=None):
    rng = np.random.default_rng(0)
    y, y_test = (np.repeat(np.arange(len(counts)), each) for each in (counts, test or counts))
    x, x_test = (rng.normal(size=(len(each), 3)) + each[:, None] for each in (y, y_test))
    return data.from_arrays(x, y, x_test, y_test)


def planned(folder, changes, **design):
    chosen = choices_of(tiny.config(IID | changes))
    return plan.plan(chosen, plan.Design(**design), Materials(), as_path(folder))


@pytest.fixture
def table(tmp_path):
    """The target `rare` has 4% of its first class, and `even` half."""
    rng, path = np.random.default_rng(0), tmp_path / "patients.csv"
    ill = np.arange(1000) % 25 == 0
    columns = {"a": rng.normal(size=1000) + ill, "b": rng.normal(size=1000)}
    columns |= {"rare": np.where(ill, "ill", "well"), "even": rng.choice(["x", "y"], 1000)}
    pd.DataFrame(columns).to_csv(path, index=False)
    return {"data.name": str(path), "data.target": "rare"}


@pytest.mark.parametrize(
    ("counts", "test", "headline", "positive"),
    [
        ((96, 4), None, "auroc", 1),
        ((4, 96), None, "auroc", 0),
        ((30, 70), None, "accuracy", 1),
        ((48, 48, 4), None, "macro_f1", 1),
        ((3,) * 40, None, "accuracy", 1),
        ((96, 4), (20, 0), "macro_f1", 1),
    ],
)
def test_a_rare_class_changes_the_default(counts, test, headline, positive):
    given = dataset(counts, test)
    task = experiment.data.divide(tiny.settings(tiny.config(IID), dataset=given), given).task
    assert (task.headline.name, task.positive) == (headline, positive)


@pytest.mark.parametrize(
    ("changes", "counts", "message"),
    [
        ({"evaluation.headline": "auc"}, (9, 9), "evaluation.headline.*auroc"),
        ({"evaluation.headline": "accuracy_by_class"}, (9, 9), "evaluation.headline"),
        ({"evaluation.headline": "auroc"}, (9, 0), "All 9 test examples have the same label"),
        ({"evaluation.positive_class": "ill"}, (9, 9), "evaluation.positive_class"),
        ({"evaluation.positive_class": "1"}, (9, 9, 9), "for two classes"),
    ],
)
def test_what_cannot_rank_is_refused(changes, counts, message):
    with pytest.raises(InputError, match=message):
        tiny.set_up(tiny.config(IID | changes), dataset=dataset((20,) * len(counts), counts))


def test_the_runs_of_a_launch_share_one_headline(tmp_path, table):
    runs = planned(tmp_path, table, sweep={"data.target": ["even", "rare"]})
    assert [run.settings.evaluation.headline for run in runs] == ["auroc", "auroc"]
    with pytest.raises(InputError, match=r"Set one evaluation\.headline"):
        planned(tmp_path, table, variants={"a": {}, "b": {"evaluation.headline": "auprc"}})
    with pytest.raises(InputError, match="cannot be tuned"):
        planned(tmp_path, table, tune={"evaluation.headline": ["auroc", "auprc"]})


def test_a_stored_run_and_those_that_join_it_keep_accuracy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(Path(__file__).parent / "stored", tmp_path / "stored"))
    monkeypatch.setattr(experiment.headline, "_RARE", 2)  # Now every class is rare.
    chosen = choices_of(with_changes({}, cases.COMMON | cases.CASES["table"]))
    design = (
        plan.Design(sweep={"seed": [0, 5]}),
        plan.Design(variants={"new": {"client.epochs": 3}}),
    )
    for each in design:
        for run in plan.plan(chosen, each, Materials(), as_path("table")):
            assert run.settings.evaluation.headline == ""
    assert planned("new", {})[0].settings.evaluation.headline == "macro_f1"


@pytest.mark.slow
def test_tuning_chooses_by_it_and_every_reader_gives_scikit_learns_numbers(tmp_path, table):
    changes = {"data.validation_fraction": 0.3, "model.name": "mlp", "model.norm": "batch"}
    config = tiny.config(IID | table | changes | {"evaluation.headline": "calibration_error"})
    tune = {"client.learning_rate": [1e-5, 0.3]}
    (folder,) = experiment.compare(config, tmp_path / "runs", {}, tune=tune, report=False)
    last = report.load_metrics(tmp_path / "runs").query("round == 4").set_index("run")
    assert last["validation/calibration_error"].idxmin() == folder.name
    assert last[["clients/accuracy_mean", "test/calibration_error_batch_statistics"]].all(axis=None)
    assert "test calibration error" in report.format_table(tmp_path / "runs")

    result, rows = experiment.load(folder), pd.read_csv(table["data.name"])
    margins, scores = result.predict(rows) @ [1, -1], result.evaluate(rows)
    ill = rows.rare == "ill"
    assert scores["auroc"] == pytest.approx(metrics.roc_auc_score(ill, margins), abs=1e-4)
    assert scores["auprc"] == pytest.approx(metrics.average_precision_score(ill, margins), abs=1e-4)
