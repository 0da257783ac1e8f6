"""Makes the task that the settings choose, and checks it against the labels and the outputs."""

import re
from collections.abc import Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from normfed import user_code
from normfed.config import methods
from normfed.config.settings import Settings
from normfed.errors import InputError, look_up
from normfed.metric import Metric
from normfed.tasks import probabilities
from normfed.tasks.base import Task

# For each way to read labels, the kinds of NumPy type and the numbers of axes that it gives.
_LABELS = {
    "classes": ("iu", (1,)),
    "flags": ("biuf", (2,)),
    "numbers": ("f", (1, 2)),
    "tokens": ("iu", (2,)),
    "arrays": ("biuf", range(1, 64)),
}
# `metrics.jsonl` and `table.csv` use these names for something else.
_TAKEN = {"loss", "norm", "target", "seeds", "runs", "evaluations", "finished", "diverged"}
_BATCH = 3


def make_task(settings: Settings) -> Task:
    """The task that a config chooses, before it has seen any data."""
    task, name = methods.make("task.kind", settings), _name(settings)
    if not isinstance(task, Task):
        raise InputError(f"The factory of {name} must give a Task, not a {type(task).__name__}.")
    if task.labels not in _LABELS:
        raise InputError(f"{name} has labels={task.labels!r}, not one of: {', '.join(_LABELS)}.")
    metrics = task.metrics
    if not metrics or not all(isinstance(each, Metric) for each in metrics) or metrics[0].by_class:
        raise InputError(
            f"The metrics of {name} must be a tuple of tasks.Metric. The first is the headline, "
            "and must be one number."
        )
    for metric in metrics:
        if metric.name in _TAKEN or not re.fullmatch(r"\w+", metric.name):
            raise InputError(
                f"{name} cannot call a metric {metric.name!r}. Use letters, digits and "
                f"underscores, and none of: {', '.join(sorted(_TAKEN))}."
            )
    return task


def fit_task(settings: Settings, y: np.ndarray, public: np.ndarray | None = None) -> Task:
    """The config's task for these training labels, fitted to the `public` ones if there are any."""
    task = make_task(settings)
    kinds, axes = _LABELS[task.labels]
    fits = y.dtype.kind in kinds and y.ndim in axes
    if not fits or (task.labels == "flags" and not np.isin(y, (0, 1)).all()):
        raise InputError(
            f"{_name(settings)} needs {task.labels} as labels, but the data set's have type "
            f"{y.dtype}, shape {y.shape} and values from {y.min():g} to {y.max():g}. Set task.kind "
            f"to fit the data, or make the data set with labels={task.labels!r}."
        )
    if public is not None:  # A public example may be of a class that the data does not have.
        y = public[public >= 0] if task.labels == "classes" else public
    return task.fit(y) if task.fit else task


def as_scored(settings: Settings, task: Task, class_names: Sequence[str]) -> Task:
    """The task with the config's headline as its first metric, and with its positive class."""
    first = _headline(settings, task)
    task = task._replace(metrics=(first, *(each for each in task.metrics if each != first)))
    if not (positive := settings.evaluation.positive_class) or task.labels != "classes":
        return task
    if len(class_names) != 2:
        raise InputError(
            f"evaluation.positive_class is for two classes, but the data has {len(class_names)}, "
            "whose scores are averaged. Leave it out."
        )
    places = {name: place for place, name in enumerate(class_names)}
    return task._replace(positive=look_up("evaluation.positive_class", positive, places))


def _headline(settings: Settings, task: Task) -> Metric:
    choices = {metric.name: metric for metric in task.metrics if not metric.by_class}
    name = settings.evaluation.headline or task.headline.name
    return look_up("evaluation.headline", name, choices)


def check_headline_is_defined(task: Task, labels: Mapping[str, np.ndarray]) -> None:
    """`labels` are those of each held-out split, by its name."""
    is_ranked = task.headline in probabilities.RANKED and probabilities.metrics_of(task)
    for split, y in labels.items():
        if is_ranked and not probabilities.can_be_ranked(y):
            raise InputError(
                f"All {len(y)} {split} examples have the same label, so they have no "
                f"{task.headline.label}. Hold out more, or set evaluation.headline=macro_f1."
            )


def check_same_headline(runs: Sequence[Settings]) -> None:
    """The runs of a sweep end in one table, which ranks them by one metric."""
    headlines = {_headline(run, make_task(run)).name: _name(run) for run in runs}
    if len(headlines) > len(set(headlines.values())):
        raise InputError(
            f"A sweep cannot rank some runs by {' and others by '.join(headlines)}. Set one "
            "evaluation.headline for all of them."
        )
    if len(headlines) > 1:
        scored = " and ".join(f"{task} by {metric}" for metric, task in headlines.items())
        raise InputError(f"A sweep cannot compare {scored}. Give each task its own workdir.")


def check_outputs(
    settings: Settings, task: Task, shape: tuple[int, ...], y: np.ndarray, classes: int
) -> None:
    """Raises unless the task can train and score an output of this shape, with labels like `y`."""
    name = _name(settings)
    if task.labels == "classes" and (len(shape) != 1 or shape[0] < classes):
        raise InputError(f"The model gives logits of shape {shape} for {classes} classes.")
    if task.labels == "tokens" and (shape[:-1] != y.shape[1:] or shape[-1] < classes):
        raise InputError(
            f"{name} needs logits of shape {(*y.shape[1:], classes)} for each row, but the model "
            f"gives {shape}. Use a model of sequences, such as model.name=transformer."
        )
    if task.labels in ("flags", "numbers") and (shape or (1,)) != (y.shape[1:] or (1,)):
        raise InputError(
            f"{name} needs {y[0].size} output(s) for each example, but the model gives shape "
            f"{shape}."
        )
    if not methods.is_built_in("task.kind", settings.task.kind):
        failure = f"{name} fails on outputs of shape {shape} and labels of shape {y.shape[1:]}"
        with user_code.explaining_errors(failure):
            _check_functions(name, task, shape, y, classes)


def _check_functions(
    name: str, task: Task, shape: tuple[int, ...], y: np.ndarray, classes: int
) -> None:
    """Tries a user's task, so that a mistake shows before the first round and not after it."""
    output = jax.ShapeDtypeStruct((_BATCH, *shape), jnp.float32)
    labels = jax.ShapeDtypeStruct((_BATCH, *y.shape[1:]), jax.dtypes.canonicalize_dtype(y.dtype))
    for part in jax.tree.leaves(jax.eval_shape(task.loss, output, labels)):
        if part.shape != (_BATCH,):
            raise InputError(
                f"The loss of {name} must give one value for each example, but a batch of "
                f"{_BATCH} gives shape {part.shape}."
            )
    if task.valid:
        mask = jax.eval_shape(task.valid, labels)
        if mask.dtype != bool or mask.ndim != 2 or mask.shape[0] != _BATCH:
            raise InputError(
                f"valid of {name} must give booleans of shape (batch, time), but a batch of "
                f"{_BATCH} gives {mask.dtype} of shape {mask.shape}."
            )
    tallies = jax.eval_shape(task.tally, output, labels)
    if not isinstance(tallies, dict) or any(c.shape[:1] != (_BATCH,) for c in tallies.values()):
        raise InputError(
            f"The tally of {name} must give a dict of arrays that have the examples on their "
            "first axis. Leave the sum over that axis to normfed, which knows what is padding."
        )
    with np.errstate(all="ignore"):
        scores = task.score({key: np.ones(each.shape[1:])[()] for key, each in tallies.items()})
    scores = {
        metric.name: 0.0 for metric in task.metrics if metric in probabilities.METRICS
    } | dict(scores)
    for metric in task.metrics:
        found = np.shape(scores[metric.name]) if metric.name in scores else None
        if found is None or len(found) != metric.by_class or (found and found[0] < classes):
            wanted = f"a value for each of {classes} classes" if metric.by_class else "one number"
            raise InputError(f"The score of {name} must give {wanted} under {metric.name!r}.")


def _name(settings: Settings) -> str:
    return f"task.kind={settings.task.kind}"
