"""AUROC, average precision and calibration error, against scikit-learn and a plain loop."""

import functools
import itertools
import tracemalloc

import jax
import numpy as np
import pytest
from scipy import special
from sklearn import metrics

from normfed import tasks
from normfed.tasks.trivial import trivial_score
from tests.tasks.test_tasks import evaluator_of

NAMES = "auroc", "auprc", "calibration_error"
SIZE = 150
# They make the logits: plain, tied in many places, all tied, and far beyond what float32's or even
# float64's probabilities can tell apart.
FORMS = {
    "plain": lambda logits: logits,
    "tied": lambda logits: logits[np.arange(SIZE) % 9],
    "constant": lambda logits: 0 * logits,
    "saturated": lambda logits: 90 * logits,
}


@functools.cache
def evaluating(kind, outputs):
    evaluator, variables, federation = evaluator_of(getattr(tasks, kind)(), np.zeros((1, outputs)))
    return evaluator, variables, federation.init(variables)


def examples(kind, outputs, form="plain"):
    rng = np.random.default_rng(outputs)
    if kind == "multilabel":
        y = true = (rng.random((SIZE, outputs)) < np.linspace(0, 0.9, outputs)).astype("u1")
    else:
        y = rng.integers(min(outputs, 4), size=SIZE, dtype="i4")  # A fifth class never occurs.
        true = np.eye(outputs)[y]
    return FORMS[form](rng.normal(size=true.shape) + true).astype("f4"), y


def calibration_error(probability, true):
    error = 0.0
    for low, high in itertools.pairwise(np.arange(16) / 15):
        inside = ((probability > low) | (low == 0)) & (probability <= high)
        if inside.any():
            error += inside.mean() * abs(true[inside].mean() - probability[inside].mean())
    return error


def expected(logits, y):
    logits = logits.astype("f8")
    if y.ndim == 2:
        odds, true = logits.T, y.T
    else:
        classes = [1] if logits.shape[1] == 2 else range(logits.shape[1])
        odds = [logits[:, c] - special.logsumexp(np.delete(logits, c, 1), 1) for c in classes]
        true = [y == c for c in classes]
    if y.ndim == 2 or len(odds) == 1:
        error = np.mean(list(map(calibration_error, special.expit(odds), true)))
    else:
        error = calibration_error(special.softmax(logits, 1).max(1), logits.argmax(1) == y)
    both = [(t, o) for t, o in zip(true, odds, strict=True) if 0 < t.mean() < 1]
    areas = metrics.roc_auc_score, metrics.average_precision_score
    return [*(np.mean([f(*each) for each in both]) if both else np.nan for f in areas), error]


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(
    "task", [("classification", 2), ("classification", 5), ("multilabel", 4)], ids=str
)
def test_the_test_set_and_each_client_get_the_exact_scores(task, form):
    (evaluator, variables, state), (logits, y) = evaluating(*task), examples(*task, form)
    placed = evaluator.place(logits, y)
    one_label = np.flatnonzero((y == y[0]).reshape(SIZE, -1).all(1))
    # The first has examples twice and more batches than one call takes; the last has no example.
    sets = [np.arange(1000) % 140, np.arange(5, 12), one_label, np.arange(40, 70), np.arange(0)]
    *found, empty = evaluator.client_metrics(variables, state, placed, dict(enumerate(sets)))
    found.append(evaluator.metrics(variables, placed))
    for scores, own in zip(found, [*sets[:-1], np.arange(SIZE)], strict=True):
        values = [scores[name] for name in NAMES]
        np.testing.assert_allclose(values, expected(logits[own], y[own]), atol=1e-6)
    assert np.isnan([found[2]["auroc"], *(empty[name] for name in NAMES)]).all()


def test_many_classes_are_scikit_learns_one_against_the_rest():
    (evaluator, variables, _), (logits, y) = evaluating("classification", 5), examples("", 5)
    y[:9] = 4
    probabilities = special.softmax(logits.astype("f8"), 1)
    found = evaluator.metrics(variables, evaluator.place(logits, y))
    assert found["auroc"] == pytest.approx(
        metrics.roc_auc_score(y, probabilities, multi_class="ovr")
    )
    assert found["auprc"] == pytest.approx(metrics.average_precision_score(y, probabilities))


@pytest.mark.parametrize("outputs", [2, 5])
def test_a_logit_that_is_nan_leaves_no_score(outputs):
    (evaluator, variables, _), (logits, y) = (
        evaluating("classification", outputs),
        examples("", outputs),
    )
    logits[17, 1] = np.nan
    found = evaluator.metrics(variables, evaluator.place(logits, y))
    assert np.isnan([found[name] for name in NAMES]).all()


def test_a_task_made_of_a_built_in_ones_parts_keeps_its_scores_and_may_choose_the_positive_class():
    base, (logits, y) = tasks.classification(), examples("", 2)
    task = tasks.Task("classes", base.loss, base.tally, base.score, base.metrics, positive=0)
    evaluator, variables, _ = evaluator_of(task, logits)
    found = evaluator.metrics(variables, evaluator.place(logits, y, stream=True))
    np.testing.assert_allclose([found[n] for n in NAMES], expected(-logits, 1 - y), atol=1e-6)


def test_a_task_of_other_labels_may_keep_a_built_in_ones_metrics():
    task, (logits, y) = tasks.classification()._replace(labels="arrays"), examples("", 2)
    evaluator, variables, _ = evaluator_of(task, logits)
    found = evaluator.metrics(variables, evaluator.place(logits, y))
    assert np.isnan(found["auroc"])
    assert found["accuracy"] == pytest.approx(np.mean(logits.argmax(1) == y))


def test_the_loss_of_whole_labels_and_its_gradient_are_optaxs_to_the_bit():
    logits, y = examples("multilabel", 4)
    logits[:2] = [[0], [200]]
    loss = jax.jit(jax.value_and_grad(lambda x, y: tasks.multilabel().loss(x, y).sum()))
    jax.tree.map(np.testing.assert_array_equal, loss(logits, y), loss(logits, y.astype("f4")))


@pytest.mark.parametrize("name", ["auroc", "auprc", "macro_f1"])
@pytest.mark.parametrize("kind", [("classification", 2), ("classification", 5), ("multilabel", 4)])
def test_the_trivial_score_is_that_of_the_best_constant(kind, name):
    (evaluator, variables, _), (_, y) = evaluating(*kind), examples(*kind)
    constant = y.any(0) if y.ndim == 2 else np.eye(kind[1])[np.bincount(y).argmax()]
    found = evaluator.metrics(
        variables, evaluator.place(np.tile(constant, (SIZE, 1)).astype("f4"), y)
    )
    task = getattr(tasks, kind[0])()
    task = task._replace(metrics=[metric for metric in task.metrics if metric.name == name])
    assert trivial_score(task, y, kind[1]) == {name: pytest.approx(found[name])}


def test_memory_does_not_grow_with_the_number_of_clients():
    (evaluator, variables, state), (logits, y) = evaluating("classification", 5), examples("", 5)
    placed, own = evaluator.place(logits, y), np.arange(SIZE)

    def working_memory(clients):
        tracemalloc.start()
        scores = evaluator.client_metrics(
            variables, state, placed, dict.fromkeys(range(clients), own)
        )
        kept, peak = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        return peak - kept if len(scores) == clients else None

    working_memory(1)
    assert working_memory(120) < 1.5 * working_memory(12)
