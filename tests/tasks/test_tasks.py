"""Each task's scores, taken through the evaluator in padded batches, against scikit-learn."""

import flax.linen as nn
import jax
import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from normfed import federated, tasks

RNG = np.random.default_rng(0)


class Echo(nn.Module):
    """Its output is its input, so that a test chooses the predictions."""

    @nn.compact
    def __call__(self, x, train):
        return x * self.param("one", nn.initializers.ones, ())


def evaluator_of(task, outputs, knows_task=True):
    variables = {"params": {"one": np.ones((), "f4")}}
    model = federated.adapt(Echo(), variables, outputs.shape[1:], check_padding=False)
    algorithm = federated.Algorithm(0.1, loss=task.loss, valid=task.valid)
    federation = federated.Federation(model, algorithm, devices=jax.devices()[:2])
    evaluator = federated.Evaluator(federation, 7, task if knows_task else None)
    return evaluator, variables, federation


def scores_of(task, outputs, y, knows_task=True):
    evaluator, variables, _ = evaluator_of(task, outputs, knows_task)
    return evaluator.metrics(variables, evaluator.place(outputs.astype("f4"), y))


def test_classification_leaves_out_only_the_class_that_neither_occurs_nor_is_predicted():
    y, logits = RNG.integers(3, size=130), RNG.normal(size=(130, 5)) - [0, 0, 0, 0, 99]
    logits[np.arange(130), y] += 1
    found, predicted = scores_of(tasks.classification(), logits, y), logits.argmax(1)
    assert set(predicted) == {0, 1, 2, 3}
    assert found["accuracy"] == pytest.approx(metrics.accuracy_score(y, predicted))
    assert found["macro_f1"] == pytest.approx(metrics.f1_score(y, predicted, average="macro"))
    recalls = metrics.recall_score(y, predicted, labels=[0, 1, 2], average=None)
    np.testing.assert_allclose(found["accuracy_by_class"], [*recalls, np.nan, np.nan])


def test_multilabel():
    y = (RNG.random((60, 4)) < [0.1, 0.3, 0.5, 0.8]).astype("u1")
    logits = RNG.normal(size=y.shape) + 2.0 * y - 1
    found, predicted = scores_of(tasks.multilabel(), logits, y), logits > 0
    for name, average in {"macro_f1": "macro", "micro_f1": "micro", "f1_by_label": None}.items():
        np.testing.assert_allclose(found[name], metrics.f1_score(y, predicted, average=average))
    assert found["exact_match"] == pytest.approx(metrics.accuracy_score(y, predicted))
    expected = metrics.log_loss(y.ravel(), special.expit(logits).ravel())
    assert found["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("scale", [[3e4], [1e-3, 1e20]])
def test_regression_reports_errors_in_the_targets_units(scale):
    train, y = ((RNG.normal(5, 1, (n, len(scale))) * scale).astype("f4") for n in (40, 30))
    exact, (mean, deviation) = y.astype("f8"), (f(train.astype("f8"), 0) for f in (np.mean, np.std))
    predicted = exact + RNG.normal(0, 0.5, y.shape) * scale
    task = tasks.regression().fit(train.squeeze())
    found = scores_of(task, (predicted - mean) / deviation, y.squeeze())
    expected = {
        "loss": np.mean(((predicted - exact) / deviation) ** 2),
        "rmse": np.sqrt(metrics.mean_squared_error(exact, predicted)),
        "mae": metrics.mean_absolute_error(exact, predicted),
        "r2": metrics.r2_score(exact, predicted),
    }
    if len(scale) > 1:
        by_target = metrics.mean_squared_error(exact, predicted, multioutput="raw_values")
        np.testing.assert_allclose(found.pop("rmse_by_target"), np.sqrt(by_target), rtol=1e-4)
    assert found == pytest.approx(expected, rel=1e-4)
    np.testing.assert_allclose(task.predict((predicted - mean) / deviation), predicted)


def test_a_constant_target_has_an_error_but_no_r2():
    y = np.full(20, 3.3, "f4")
    found = scores_of(tasks.regression().fit(y - 1), np.full((20, 1), 0.5), y)
    assert found["rmse"] == pytest.approx(0.5)
    assert np.isnan(found["r2"])


def test_padded_tokens_count_for_nothing():
    y = RNG.integers(1, 6, (20, 9)) * (np.arange(9) < RNG.integers(1, 10, (20, 1)))
    logits = RNG.normal(size=(20, 9, 6))
    logits[y == 0] = [1e3, 0, 0, 0, 0, 0]  # Padding is predicted perfectly, which must not help.
    real = y > 0
    loss = -special.log_softmax(logits[real], -1)[np.arange(real.sum()), y[real]].mean()
    expected = {"loss": loss, "accuracy": np.mean(logits[real].argmax(-1) == y[real])}
    assert scores_of(tasks.next_token(), logits, y, False) == pytest.approx(expected, rel=1e-5)
    expected["perplexity"] = np.exp(loss)
    assert scores_of(tasks.next_token(), logits, y) == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("shape", [(12,), (12, 1), (12, 3)])
def test_an_evaluator_without_a_task_gives_a_regression_its_loss_and_no_accuracy(shape):
    outputs, y = RNG.normal(size=(2, *shape)).astype("f4")
    evaluator, variables, federation = evaluator_of(tasks.regression(), outputs, knows_task=False)
    test_sets = {3: np.arange(9), 0: np.arange(0), 1: np.array([11])}
    scores = evaluator.client_metrics(
        variables, federation.init(variables), evaluator.place(outputs, y), test_sets
    )
    squares = (outputs - y) ** 2
    losses = [squares[:9].mean(), np.nan, squares[11].mean()]
    assert scores == [{"loss": pytest.approx(loss, rel=1e-5, nan_ok=True)} for loss in losses]


def test_regression_is_stratified_by_the_deciles_of_the_training_targets():
    strata = tasks.regression().strata(np.arange(100.0), ["y"])
    assert np.bincount(strata.assign(np.arange(100.0))).tolist() == [10] * 10
    assert strata.assign(np.array([-5.0, 500])).tolist() == [0, 9]
    assert strata.names[:3] == ("0", "10", "20")
    assert tasks.regression().strata(np.repeat([1.0, 2], 50), ["y"]).names == ("1", "2")


def test_multilabel_is_stratified_by_the_rarest_label():
    y = np.array([[1, 0, 0], [1, 1, 0], [1, 1, 1], [0, 0, 0], [1, 0, 0]])
    strata = tasks.multilabel().strata(y, "abc")
    assert [strata.names[i] for i in strata.assign(y)] == ["a", "b", "c", "(none)", "a"]


@pytest.mark.parametrize(
    ("unit", "value", "deviation", "text"),
    [
        ("%", 0.5, 0.012, "50.00 ± 1.20"),
        ("", 54321.9, 12.3, "54322 ± 12"),
        ("", -0.0123456, np.nan, "-0.01235"),
        ("", 0.0, np.nan, "0"),
        ("", 3.21e20, 1e18, "3.21e+20 ± 1e+18"),
    ],
)
def test_a_score_is_written_with_as_many_digits_as_its_size_needs(unit, value, deviation, text):
    assert tasks.Metric("a", "a", unit=unit).format(value, deviation) == text
