"""What can be done with a finished run."""

import io
import pickle
import shutil
from pathlib import Path

import jax
import numpy as np
import pandas as pd
import pytest
from flax import nnx
from flax.traverse_util import flatten_dict
from PIL import Image
from tensorboardX.proto import event_pb2

from normfed import data, experiment, report
from normfed.cli import evaluation
from normfed.data import new_examples
from normfed.errors import InputError
from tests.experiment import tiny

DIGITS = data.load("digits")
X, Y = DIGITS.test.x, DIGITS.test.y


@pytest.fixture(scope="module")
def result(original):
    return experiment.load(original)


def test_predictions_are_flaxs_on_inputs_scaled_by_hand(result):
    expected = tiny.Tiny().apply(result.variables, X / 127.5 - 1, False)
    for x in X, X[..., 0], X.transpose(0, 3, 1, 2), X.astype(float), X[:1].tolist():
        np.testing.assert_allclose(result.predict(x), expected[: len(x)], atol=1e-4)
    assert "".join(result.class_names) == "0123456789"
    np.testing.assert_array_equal(
        result.module.apply(result.variables, X / 127.5 - 1, False), expected
    )
    assert pickle.loads(pickle.dumps(result)).metrics == result.metrics


@pytest.mark.parametrize("labels", [Y, Y.astype(str), Y.astype(float), np.eye(10)[Y]])
def test_evaluating_the_test_set_gives_the_last_row(result, labels):
    scores = {f"test/{name}": value for name, value in result.evaluate(X, labels).items()}
    assert scores == pytest.approx({name: result.metrics[-1][name] for name in scores})
    assert {"test/loss", "test/accuracy", "test/accuracy_by_class/7"} < scores.keys()


@pytest.mark.parametrize(
    ("x", "y", "options", "message"),
    [
        (X / 255, Y, {}, "Give them unscaled"),
        (X[0], Y, {}, "even if there is one"),
        (X[:0], Y, {}, "x is empty"),
        (X, Y[1:], {}, "one label for each"),
        (X, Y + 1, {}, "not trained on the labels 10"),
        (X, None, {}, "Give the labels"),
        (X, Y, {"averaged": True}, "server.average_decay"),
        (X, Y, {"client": 0}, "kept nothing"),
    ],
)
def test_examples_that_do_not_fit_are_refused(result, x, y, options, message):
    with pytest.raises(InputError, match=message):
        result.evaluate(x, y, **options)


def test_a_tables_classes_are_matched_by_name_and_never_by_position():
    images = new_examples.Form("pixels", (2,), "float32", ("no", "yes"), None)
    table = images._replace(inputs="table", encoding={"columns": []})
    assert list(new_examples.as_labels(["Yes", "No", "YES"], table, "classes")) == [1, 0, 1]
    assert list(new_examples.as_labels([1, 0], images, "classes")) == [1, 0]
    with pytest.raises(InputError, match=r"Row 1 has '1'.*not trained on it"):
        new_examples.as_labels([1, 0], table, "classes")


def launched(run, folder, name, **changes):
    evaluation.evaluate([str(run)], {"data.name": str(name)} | changes, str(folder))
    return pd.read_csv(folder / "evaluation.csv").iloc[0]


def test_the_launcher_scores_all_of_other_data_by_the_names_of_its_classes(result, tmp_path):
    x, y = X[Y > 6], Y[Y > 6]  # Its own numbering of the classes would start at 7.
    expected = len(y), np.mean(result.predict(x).argmax(1) == y)
    np.savez(tmp_path / "plain.npz", x=x, y=y)
    np.savez(tmp_path / "test.npz", x_test=x, y_test=y)
    np.savez(tmp_path / "both.npz", x_train=X, y_train=Y, x_test=x, y_test=y)
    for i, (image, label) in enumerate(zip(x, y, strict=True)):
        (tmp_path / f"images/{label}").mkdir(parents=True, exist_ok=True)
        Image.fromarray(image[..., 0]).save(tmp_path / f"images/{label}/{i}.png")
    for name in "plain.npz", "test.npz", "both.npz", "images":
        row = launched(result.workdir, tmp_path, tmp_path / name)
        assert (row.examples, row.accuracy) == pytest.approx(expected)
    with pytest.raises(InputError, match="takes rounds from each run"):
        launched(result.workdir, tmp_path, "digits", rounds=3)


@pytest.mark.slow
def test_a_regression_predicts_rows_in_their_own_units_without_its_training_data(tmp_path):
    rng = np.random.default_rng(0)
    table = pd.DataFrame({"size": rng.normal(5e3, 1e3, 400), "town": rng.choice(["a", "b"], 400)})
    table["price"] = 3 * table["size"] + 4e3 * (table.town == "b") + 1e5
    table.to_csv(tmp_path / "t.csv", index=False)
    changes = {"data.name": f"{tmp_path}/t.csv", "data.target": "price", "task.kind": "regression"}
    tiny.run(tmp_path / "run", changes | {"model.name": "mlp", "model.norm": "none", "rounds": 40})
    (tmp_path / "t.csv").unlink()

    result, rows = experiment.load(tmp_path / "run"), table[table.town == "b"].iloc[:, ::-1]
    errors = result.predict(rows)[:, 0] - rows.price
    rmse = np.sqrt(np.mean(errors**2))
    np.testing.assert_allclose(result.predict(rows.iloc[0]), result.predict(rows)[:1], rtol=1e-5)
    assert rmse < 0.2 * table.price.std()
    rows.to_csv(tmp_path / "new.csv", sep=";", decimal=",", index=False)
    assert [
        result.evaluate(rows)["rmse"],
        result.evaluate(rows.drop(columns="price"), rows.price)["rmse"],
        launched(result.workdir, tmp_path, tmp_path / "new.csv").rmse,
    ] == pytest.approx([rmse] * 3, rel=1e-3)


@pytest.mark.slow
def test_a_language_model_reads_text_with_its_own_vocabulary(tmp_path):
    table = pd.DataFrame({"who": list("abcd"), "text": ["abcdefg" * 60] * 4})
    table.to_csv(tmp_path / "t.csv", index=False)
    changes = {"data.name": f"{tmp_path}/t.csv", "data.target": "text", "task.kind": "next_token"}
    changes |= {"model.name": "transformer", "model.norm": "layer", "data.sequence_length": 12}
    changes |= {"model.transformer_layers": 1, "model.transformer_width": 16, "rounds": 20}
    result = tiny.run(tmp_path / "run", changes | {"client.learning_rate": 0.3})
    assert result.class_names[result.predict("cdef")[0, 3].argmax()] == "g"
    assert result.evaluate("defg")["accuracy"] == 1
    pd.DataFrame({"text": ["efg"]}).to_csv(tmp_path / "new.csv", index=False)
    assert launched(result.workdir, tmp_path, tmp_path / "new.csv").accuracy == 1


@pytest.mark.slow
def test_a_model_that_was_passed_must_be_passed_again(tmp_path):
    named = {"model.name": "small_cnn", "model.private": "head", "rounds": 2}
    trained = tiny.run(tmp_path, named, model=tiny.Tiny())
    loaded = experiment.load(tmp_path, model=tiny.Tiny())
    np.testing.assert_array_equal(loaded.predict(X), trained.predict(X))
    client, own = next(iter(loaded.client_variables.items()))
    variables = loaded.variables | {"params": loaded.variables["params"] | own["params"]}
    expected = tiny.Tiny().apply(variables, X / 127.5 - 1, False)
    np.testing.assert_allclose(loaded.predict(X, client=client), expected, atol=1e-4)
    for model, message in (None, r"model=\)"), (tiny.Tiny(width=3), "not Tiny"):
        with pytest.raises(InputError, match=message):
            experiment.load(tmp_path, model=model).predict(X)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["1", "2-own-model", "3-nnx"])
def test_a_run_of_an_older_format_predicts(name, tmp_path):
    old = experiment.load(shutil.copytree(Path(__file__).parent / "formats" / name, tmp_path / "a"))
    assert old.evaluate(X, Y)["loss"] == pytest.approx(old.metrics[-1]["test/loss"], rel=1e-3)


@pytest.mark.slow
def test_the_average_resumes_changes_no_training_and_is_saved(original, tmp_path):
    changes = {"server.average_decay": 0.5}
    whole = tiny.run(tmp_path / "whole", changes)
    tiny.run(tmp_path / "parts", changes | {"rounds": 2})
    tiny.run(tmp_path / "parts", changes)
    tiny.assert_same_run(tmp_path / "whole", tmp_path / "parts")
    last, plain = whole.metrics[-1], tiny.rows(original)[-1]
    assert last["test/loss"] == plain["test/loss"] and "test/accuracy_averaged" not in plain
    scores = experiment.load(tmp_path / "whole").evaluate(X, Y, averaged=True)
    assert scores["accuracy"] == last["test/accuracy_averaged"]
    assert scores["loss"] != pytest.approx(last["test/loss"], rel=0.01)


@pytest.mark.slow
def test_true_statistics_score_as_recompute_and_tensorboard_has_the_diagnostics(tmp_path):
    lagging = {"client.max_steps": 1}  # After four steps the running statistics are far from true.
    row = tiny.run(tmp_path / "a", lagging | {"diagnostics.every": 3}).metrics[-1]
    recomputed = tiny.run(tmp_path / "b", lagging | {"statistics.policy": "recompute"}).metrics[-1]
    assert (
        row["test/accuracy_true_statistics"] == recomputed["test/accuracy"] != row["test/accuracy"]
    )

    (path,) = (tmp_path / "a/tensorboard").iterdir()
    stream, logged = io.BytesIO(path.read_bytes()), {}
    while header := stream.read(12):  # Each record has a length, and checksums around its content.
        event = event_pb2.Event.FromString(stream.read(int.from_bytes(header[:8], "little")))
        stream.read(4)
        logged |= {(event.step, value.tag): value.simple_value for value in event.summary.value}
    means = report.load_diagnostics(tmp_path / "a").groupby(["round", "layer"])
    for metric, layer in ("probe_mean_shift", "Dense_0"), ("statistics_mean_gap", "BatchNorm_0"):
        assert logged[3, f"{metric}/{layer}"] == pytest.approx(means[metric].mean()[3, layer])


def test_the_callback_gets_each_row_and_cannot_change_it(tmp_path):
    rows = []
    result = tiny.run(tmp_path, callback=lambda row: (rows.append(dict(row)), row.clear()))
    assert rows == result.metrics and len(rows) == 4


class Stateful(nnx.Module):
    def __init__(self, rngs):
        self.norm, self.head = nnx.BatchNorm(64, rngs=rngs), nnx.Linear(64, 10, rngs=rngs)

    def __call__(self, x):
        return self.head(self.norm(x.reshape(len(x), -1)))


@pytest.mark.slow
def test_the_module_of_an_nnx_run_has_its_swapped_norms_and_its_weights(tmp_path):
    changes = {"model.name": None, "model.norm": "layer", "model.replace_norms": True, "rounds": 2}
    result = tiny.run(tmp_path, changes, model=Stateful(nnx.Rngs(0)))
    x, params = X[:5].reshape(5, -1) / 127.5 - 1, jax.tree.map(np.asarray, result.variables)
    own = {path[-1]: leaf for path, leaf in flatten_dict(params["norm"]).items()}
    scale, bias = own["scale"], own["bias"]
    normalized = (x - x.mean(1, keepdims=True)) / x.std(1, keepdims=True) * scale + bias
    expected = normalized @ params["head"]["kernel"] + params["head"]["bias"]
    np.testing.assert_allclose(result.module(X[:5] / 127.5 - 1), expected, atol=1e-3)
    assert pickle.loads(pickle.dumps(result)).metrics == result.metrics
