"""Runs of each task, from the files that a user has to the scores."""

import json
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pandas as pd
import pytest
from sklearn import datasets, metrics

from normfed import data, experiment, federated, models, report, tasks, user_code
from normfed.config import methods
from normfed.config.choices import choices_of, with_changes
from normfed.errors import InputError
from normfed.experiment import resolution, unused
from tests.experiment import tiny

EXAMPLE = Path(__file__).parents[2] / "examples/own_task.py"
RNG = np.random.default_rng(0)
# Rows of two to six ids, in which each id is followed by the next.
ROWS = (1 + (RNG.integers(7, size=(40, 1)) + np.arange(6)) % 7) * (
    np.arange(6) < RNG.integers(2, 7, (40, 1))
)
TEXT = {"task.kind": "next_token", "model.name": "transformer", "partition.kind": "natural"}


def config(changes):
    fields = {"rounds": 3, "model.name": "mlp", "model.norm": "none", "diagnostics.every": 0}
    return with_changes(experiment.default_config(), fields | changes)


def set_up(changes, **given):
    return tiny.set_up(config(changes), **given)


def mlp_outputs(params, x):
    for name in "dense1", "dense2":
        x = np.maximum(x @ params[name]["kernel"] + params[name]["bias"], 0)
    return x @ params["classifier"]["kernel"] + params["classifier"]["bias"]


@pytest.fixture
def tokens(tmp_path):
    np.savez(tmp_path / "ids.npz", x_train=ROWS.astype(np.uint8), client_train=np.arange(40) % 3)
    return TEXT | {"data.name": f"{tmp_path}/ids.npz"}


@pytest.fixture
def diabetes(tmp_path):
    """Its target is a whole number, with 214 different values."""
    table = datasets.load_diabetes(as_frame=True, scaled=False).frame.astype({"target": int})
    table.assign(clinic=np.digitize(table.age, [40, 55])).to_csv(tmp_path / "d.csv", index=False)
    return {
        "data.name": f"{tmp_path}/d.csv",
        "data.target": "target",
        "data.client_feature": "clinic",
        "partition.kind": "natural",
    }


def test_small_token_ids_reach_the_model_as_they_are(tokens):
    setup = set_up(tokens)
    context = federated.Context(True, np.uint32(0), np.int32(0), jax.random.key(0))
    x = setup.programs.federation.algorithm.transform(setup.data.train.x, context)
    assert x.dtype == np.int32
    np.testing.assert_array_equal(x[:, 0], ROWS[: len(x), 0])


def test_a_text_column_is_cut_into_rows_of_the_sequence_length(tmp_path):
    (tmp_path / "t.csv").write_text("who,line\n" + "a,to be or not\nb,that is it\n" * 9)
    names = {"data.target": "line", "data.client_feature": "who", "data.sequence_length": 12}
    setup = set_up(TEXT | names | {"data.name": f"{tmp_path}/t.csv"})
    assert setup.data.client_names == ("a", "b")
    assert "".join(setup.data.class_names[i] for i in setup.data.train.x[0]) == "to be or not"


def test_a_whole_number_target_is_one_output_unless_the_task_says_otherwise(diabetes):
    assert set_up(diabetes).programs.federation.model.output_shape == (1,)
    setup = set_up(diabetes | {"task.kind": "classification"})
    assert setup.programs.federation.model.output_shape == (214,)


def test_validation_rows_have_no_part_in_filling_gaps_or_in_any_scale(tmp_path):
    a, y = RNG.normal(5, 3, (2, 60))
    pd.DataFrame({"a": np.where(np.arange(60) % 4, a, np.nan), "y": y}).to_csv(
        tmp_path / "t.csv", index=False
    )
    changes = {"data.name": f"{tmp_path}/t.csv", "data.target": "y", "task.kind": "regression"}
    setup = set_up(changes | {"partition.kind": "iid", "data.validation_fraction": 0.4})
    train = setup.data.train
    median = np.median(train.x[train.x[:, 1] == 0, 0])
    for split in train, *setup.data.held_out.values():
        assert split.x[split.x[:, 1] == 1, 0] == pytest.approx(median)
    context = federated.Context(False, np.uint32(0), np.int32(0), jax.random.key(0))
    scaled = np.asarray(setup.programs.federation.algorithm.transform(train.x, context))
    np.testing.assert_allclose([scaled.mean(0), scaled.std(0)], [[0, 0], [1, 1]], atol=1e-5)
    assert setup.data.task.predict(np.zeros((1, 1))).item() == pytest.approx(train.y.mean())


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data.scaling": "standard"}, "cannot apply to token ids"),
        ({"partition.feature_shift": "noise"}, "Token ids cannot be shifted"),
        ({"data.flip": True}, "not images"),
        ({"partition.kind": "dirichlet"}, "natural, iid or quantity"),
        ({"model.name": "mlp"}, "model.name=transformer"),
        ({"data.sequence_length": 3}, "brings its own rows"),
        ({"data.target": "text"}, "data.target is for tables"),
        ({"data.name": "digits"}, "task.kind=classification"),
    ],
)
def test_what_does_not_fit_token_ids_is_refused(tokens, changes, message):
    with pytest.raises(InputError, match=message):
        set_up(tokens | changes)


@pytest.mark.parametrize(
    ("kind", "y", "options", "message"),
    [
        ("regression", np.arange(40) % 4, {"labels": "classes"}, "labels='numbers'"),
        ("classification", np.arange(40), {"labels": "numbers"}, "labels='classes'"),
        ("multilabel", ROWS, {"labels": "numbers"}, "values from 0 to 7.*labels='flags'"),
        ("classification", np.arange(40) % 4, {"inputs": "tokens"}, "your own that embeds"),
    ],
)
def test_a_given_data_set_of_another_kind_is_refused(kind, y, options, message):
    with pytest.raises(InputError, match=message):
        changes = {"task.kind": kind, "partition.kind": "iid"}
        set_up(changes, dataset=data.from_arrays(ROWS, y, **options))


@pytest.mark.parametrize(
    ("changes", "given_dataset", "message"),
    [
        ({"data.sequence_length": 20}, False, "task.kind=classification reads no text"),
        (TEXT | {"data.sequence_length": 20}, True, "data.sequence_length is set.*dataset="),
        ({"data.target": "price"}, True, "data.target is set.*dataset="),
    ],
)
def test_a_field_that_reads_nothing_is_refused(changes, given_dataset, message):
    chosen = choices_of(config(changes))
    with pytest.raises(InputError, match=message):
        runs = [(chosen, resolution.resolve(chosen, None))]
        unused.check_settings(runs, given=["dataset"] * given_dataset)


def test_a_sweep_over_tasks_with_different_headlines_is_refused(diabetes, tmp_path):
    with pytest.raises(InputError, match=r"by accuracy and task\.kind=regression by rmse"):
        kinds = {"task.kind": ["classification", "regression"]}
        experiment.sweep(config(diabetes), tmp_path / "runs", kinds)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ({"labels": "masks"}, "not one of: classes"),
        ({"loss": lambda output, y: output.mean()}, "one value for each example"),
        ({"tally": lambda output, y: {"hits": y.sum()}}, "examples on their first axis"),
        ({"score": lambda totals: {"top_1": 1.0}}, "one number under 'accuracy'"),
        ({"score": lambda totals: totals["misses"]}, r"KeyError"),
        ({"metrics": (tasks.Metric("loss", "loss"),)}, "cannot call a metric 'loss'"),
        ({"valid": lambda y: y > 0}, r"shape \(batch, time\)"),
    ],
)
def test_a_mistake_in_a_users_task_shows_before_training(registry, mistake, message):
    experiment.register("task.kind", "mine", lambda: tasks.classification()._replace(**mistake))
    with pytest.raises(InputError, match=message):
        set_up({"task.kind": "mine"})


@pytest.mark.slow
def test_regression_is_scored_in_the_targets_units_and_the_worst_client_has_most_error(
    diabetes, tmp_path, capsys
):
    changes = diabetes | {"task.kind": "regression", "rounds": 6}
    result = experiment.run(config(changes), tmp_path / "run", report=False)
    train, test, _ = data.load(
        changes["data.name"], target="target", client_feature="clinic", labels="numbers"
    )
    x, y = train.x.astype(float), train.y.astype(float)
    outputs = mlp_outputs(result.variables["params"], (test.x - x.mean(0)) / x.std(0))
    errors = y.mean() + y.std() * outputs - test.y
    by_client = [np.sqrt(np.mean(errors[test.client == i] ** 2)) for i in range(3)]
    expected = {
        "test/rmse": np.sqrt(np.mean(errors**2)),
        "test/mae": np.abs(errors).mean(),
        "clients/rmse_mean": np.mean(by_client),
        "clients/rmse_worst_tenth": max(by_client),
    }
    last = result.metrics[-1]
    assert {name: last[name] for name in expected} == pytest.approx(expected, rel=1e-4)
    assert last["test/rmse"] < 0.85 * test.y.std()
    assert not [name for name in last if "accuracy" in name]
    assert f"rmse={last['test/rmse']:.4g}" in capsys.readouterr().err
    assert "For RMSE and MAE, lower is better" in " ".join(report.format_table(tmp_path).split())


@pytest.mark.slow
def test_multilabel_learns_each_flag_of_a_table(tmp_path):
    x = RNG.normal(size=(400, 2))
    table = pd.DataFrame({"a": 1000 * x[:, 0], "b": x[:, 1], "up": x[:, 0] > 0, "far": x[:, 1] > 1})
    table.to_csv(tmp_path / "t.csv", index=False)
    changes = {"data.name": f"{tmp_path}/t.csv", "data.target": "up,far", "task.kind": "multilabel"}
    changes |= {"rounds": 20, "client.learning_rate": 0.3, "partition.kind": "dirichlet"}
    last = experiment.run(config(changes), tmp_path / "run", report=False).metrics[-1]
    by_label = [last["test/f1_by_label/up"], last["test/f1_by_label/far"]]
    assert min(by_label) > 0.8 and last["test/macro_f1"] == pytest.approx(np.mean(by_label))
    assert json.loads((tmp_path / "run/partition.json").read_text())["class_names"][-1] == "(none)"


class Unmasked(nn.Module):
    """It knows nothing of padding, whose embedding would swamp any statistic that included it."""

    @nn.compact
    def __call__(self, ids, train):
        x = nn.Embed(8, 6)(ids) + 100.0 * (ids == 0)[..., None]
        return nn.Dense(8)(nn.relu(nn.BatchNorm(not train, momentum=0.5)(x)))


SMALL_TRANSFORMER = {"model.transformer_layers": 1, "model.transformer_width": 8}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model", "changes"),
    [
        (Unmasked(), {"statistics.policy": "sync", "model.name": "small_cnn"}),
        (None, SMALL_TRANSFORMER | {"statistics.policy": "recompute"}),
    ],
    ids=["own model", "transformer"],
)
def test_more_padding_changes_no_weight_statistic_score_or_diagnostic(model, changes, tmp_path):
    fields = TEXT | {"model.norm": "batch", "diagnostics.every": 1, "client.batch_size": 4}
    fields |= changes | {"diagnostics.probe_size": 8, "client.learning_rate": 0.5}

    def run(padding):
        """The further rows have no token to predict."""
        rows = np.pad(ROWS, [(0, padding), (0, padding)])
        owners = np.arange(len(rows)) % 3
        dataset = data.from_arrays(rows, client_train=owners, labels="tokens")
        folder = tmp_path / str(padding)
        result = experiment.run(config(fields), folder, model=model, dataset=dataset, report=False)
        scores = pd.DataFrame(result.metrics).drop(columns="seconds")
        return result.variables, scores, report.load_diagnostics(folder).drop(columns="run")

    (variables, *tables), (padded_variables, *padded_tables) = run(0), run(7)
    jax.tree.map(
        lambda a, b: np.testing.assert_allclose(a, b, 1e-3, 1e-4), variables, padded_variables
    )
    for table, padded in zip(tables, padded_tables, strict=True):
        pd.testing.assert_frame_equal(table, padded, rtol=1e-3, atol=1e-4)
    scores, diagnostics = tables
    assert scores["test/perplexity"].iloc[-1] < 7  # That of guessing among the seven ids.
    assert diagnostics.own_mean_shift.max() > 0.01
    gap = diagnostics.statistics_mean_gap.max()  # `recompute` sets the true statistics.
    assert gap < 1e-4 if changes["statistics.policy"] == "recompute" else gap > 0.01


@pytest.mark.slow
def test_the_example_task_gives_scikit_learns_mean_iou(registry, tmp_path):
    example = user_code.namespace(str(EXAMPLE))
    example["write_masks"](tmp_path / "masks.npz")
    changes = {"task.kind": "segmentation", "model.name": "pixel_net", "model.norm": "group"}
    changes |= {"data.name": f"{tmp_path}/masks.npz", "partition.kind": "iid", "rounds": 6}
    result = experiment.run(config(changes), tmp_path / "run", report=False)

    arrays = np.load(tmp_path / "masks.npz")
    model = example["PixelNet"](3, models.Norm("group"))
    logits = jax.jit(model.apply, static_argnums=2)(
        result.variables, arrays["x_test"][..., None], False
    )
    y, last = arrays["y_test"], result.metrics[-1]
    iou = metrics.jaccard_score(y[y >= 0], np.argmax(logits, -1)[y >= 0], average=None)
    assert [last[f"test/iou/{i}"] for i in range(3)] == pytest.approx(iou, abs=1e-3)
    assert last["test/mean_iou"] == pytest.approx(iou.mean(), abs=1e-3)
    assert last["test/mean_iou"] > 0.5 and last["clients/mean_iou_worst_tenth"] > 0.4

    del methods.REGISTRY["task.kind"]["segmentation"]  # The report needs no plug-in.
    assert "test mean IoU" in report.format_table(tmp_path / "run")
