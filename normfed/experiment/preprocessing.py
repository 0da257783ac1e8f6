"""What happens to an example between the data set and the model, and what is fitted for that."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from normfed import data, federated, models
from normfed.config.fields import Value
from normfed.config.settings import EARLIER_RUN, Settings
from normfed.data.new_examples import Form
from normfed.data.resizing import resize
from normfed.errors import InputError
from normfed.experiment import weights
from normfed.experiment.data import RunData
from normfed.workdir import files, record

_ENCODINGS = {"columns": "the columns", "vocabulary": "the vocabulary", "offset": "the offsets"}


class Preprocessing(NamedTuple):
    """The content of `preprocessing.json`.

    Attributes:
      form: what the examples are like.
      scaling: what they are scaled by.
      channels: the channels that grey images are repeated to, or 0.
      settings: by dotted name, the fields whose values came from `model.pretrained`.
      label_summary: the fitted task's `summary`, if it has one.
    """

    form: Form
    scaling: data.Scaling
    channels: int
    settings: dict[str, Value]
    label_summary: np.ndarray | None


def fit(settings: Settings, run_data: RunData, network: models.Pretrained | None) -> Preprocessing:
    """Where there are public examples, the clients' decide nothing but the shape."""
    x, name, inputs = run_data.fitted_to.x, settings.data.scaling, run_data.inputs
    if name == "pretrained" and not network:
        raise InputError("data.scaling=pretrained needs model.pretrained. Leave it out.")
    scaling = weights.network_scaling(settings, network, x) if network else None
    scaling = scaling or _of_initial_variables(settings, x)
    shape = run_data.train.x.shape[1:]
    form = Form(inputs, shape, x.dtype.name, run_data.class_names, run_data.encoding)
    if (name, inputs, x.ndim) == ("none", "pixels", 2) and settings.rules.judge_arrays:
        # Unscaled rows are used alike, so nothing need tell what their values were taken for.
        form = form._replace(inputs="table", dtype="float32")
    return Preprocessing(
        form,
        scaling or data.fit_scaling(x, name, inputs, settings.rules),
        len(network.mean) if network else 0,
        weights.unset_fields(settings, network),
        run_data.task.summary,
    )


def learned_from_clients(settings: Settings, run_data: RunData) -> list[str]:
    """Names what in `fit`'s result, or in the model's shape, would tell of the clients' data."""
    encoding, task, found = run_data.encoding or {}, run_data.task, []
    if encoding and not encoding.get("public"):
        found += [what for key, what in _ENCODINGS.items() if key in encoding]
    if not run_data.classes_listed and _counts_outputs_of_clients(run_data):
        found.append("the vocabulary" if task.labels == "tokens" else "the classes")
    if run_data.public is None:
        if _fits_scaling(settings, run_data):
            found.append("the scaling")
        if task.fit:
            found.append("the scale of the targets")
        if "task.kind" in settings.origins.derived and not found:
            found.append("task.kind, unless it is set,")
    return found


def _counts_outputs_of_clients(run_data: RunData) -> bool:
    """Classes that are numbered without a gap tell only how many there are.

    No one client decides even that, if each class has two holders.
    """
    train, test, names = run_data.train, run_data.held_out["test"], run_data.class_names
    if run_data.task.labels != "classes":
        return run_data.task.labels != "flags" and train.y.dtype.kind != "f"
    if not any(names == tuple(map(str, range(first, first + len(names)))) for first in (0, 1)):
        return True
    owners = train.client
    if owners is None:
        owners = np.full(len(train.y), -1)
        for position, client in enumerate(run_data.clients):
            owners[client] = position
    owners, y = owners[run_data.seen], train.y[run_data.seen]
    # Test examples without an owner are no client's, and count as one holder.
    owners = np.r_[owners, np.full(len(test.y), -1) if test.client is None else test.client]
    holdings = np.unique(owners.astype(np.int64) * len(names) + np.r_[y, test.y])
    return bool(np.bincount(holdings % len(names), minlength=len(names)).min() < 2)


def _fits_scaling(settings: Settings, run_data: RunData) -> bool:
    x, name, inputs = run_data.fitted_to.x, settings.data.scaling, run_data.inputs
    if inputs == "tokens" or name == "pretrained" or _of_initial_variables(settings, x):
        return False
    if name == "none":  # Images of whole numbers are stored as floats if one is beyond 0..255.
        return x.ndim >= 4 and x.dtype.kind == "f" and bool((x[:1] == x[:1].round()).all())
    if inputs == "table" or name == "standard" or (name == "unit" and x.dtype.kind == "f"):
        return True
    by_type = dataclasses.replace(settings.rules, judge_arrays=False)
    fixed, judged = (
        data.fit_scaling(x, name, inputs, rules) for rules in (by_type, settings.rules)
    )
    return not np.array_equal(fixed, judged)


def _of_initial_variables(settings: Settings, x: np.ndarray) -> data.Scaling | None:
    """The very offsets and factors that the initial weights were trained with."""
    if settings.origins.derived.get("data.scaling") != EARLIER_RUN:
        return None
    saved = record.read_preprocessing(files.as_path(settings.initial_variables).parent)
    earlier = from_json(saved) if saved else None
    fits = earlier and (earlier.form.dtype, earlier.form.shape[-1]) == (x.dtype.name, x.shape[-1])
    return earlier.scaling if earlier and fits else None


def to_json(fitted: Preprocessing) -> dict[str, object]:
    summary = fitted.label_summary
    return fitted._asdict() | {
        "form": fitted.form._asdict(),
        "scaling": [np.asarray(each).tolist() for each in fitted.scaling],
        "label_summary": None if summary is None else summary.tolist(),
    }


def from_json(content: Mapping[str, Any]) -> Preprocessing:
    summary = content["label_summary"]
    return Preprocessing(
        Form(**content["form"]),
        data.Scaling(*(np.array(each, np.float32) for each in content["scaling"])),
        content["channels"],
        content["settings"],
        None if summary is None else np.array(summary),
    )


def training_inputs(settings: Settings, run_data: RunData) -> np.ndarray | dict[str, np.ndarray]:
    """Where clients with feature shifts are joined, each example says whose shift it keeps."""
    x, sizes = run_data.train.x, run_data.roster.sizes
    if not settings.partition.centralized or settings.partition.feature_shift == "none":
        return x
    owners = np.zeros(len(x), np.int32)
    owners[run_data.clients[0]] = np.repeat(np.arange(len(sizes)), sizes)
    return {"x": x, "owners": owners}


def make_transform(settings: Settings, scaling: data.Scaling, channels: int = 0) -> Callable:
    """The `transform` of a run's algorithm. With `channels`, grey images are repeated to those."""
    shift = functools.partial(
        data.feature_shift,
        kind=settings.partition.feature_shift,
        strength=settings.partition.shift_strength,
    )
    augment = functools.partial(
        data.crop_and_flip, padding=settings.data.crop_padding, flip=settings.data.flip
    )
    shifted, side = settings.partition.feature_shift != "none", settings.data.resize

    def transform(x: jax.Array | dict[str, jax.Array], context: federated.Context) -> jax.Array:
        x, owners = (x["x"], x["owners"]) if isinstance(x, dict) else (x, None)
        crop_key, shift_key = jax.random.split(context.key)
        # Images are resized first, so that the augmentation's pixels are those of the model.
        if side and x.shape[1:-1] != (side, side):
            x = resize(x, side)
        if channels:
            x = jnp.broadcast_to(x, (*x.shape[:-1], channels))
        x = data.scale(augment(x, crop_key) if context.train else x, scaling)
        if shifted:  # Data that belongs to no client, such as the global test set, is not shifted.
            seen_by = functools.partial(shift, seed=context.seed)
            if owners is None:
                own = seen_by(x, context.client, shift_key)
            else:
                keys = jax.random.split(shift_key, len(x))
                own = jax.vmap(seen_by)(x[:, None], owners, keys)[:, 0]
            x = jax.lax.select(context.client >= 0, own, x)
        return x

    return transform


def model_input(transform: Callable, shape: Sequence[int], dtype: str) -> jax.ShapeDtypeStruct:
    """The shape and type of one input of the model. Augmentation that does not fit raises here."""

    def one_input(x: jax.Array) -> jax.Array:
        context = federated.Context(True, jnp.uint32(0), jnp.int32(0), jax.random.key(0))
        return transform(x, context)[0]

    return jax.eval_shape(one_input, jax.ShapeDtypeStruct((2, *shape), jnp.dtype(dtype)))
