"""What a run has learned from its data besides the weights, which a prediction needs too."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from normfed import data, models
from normfed.data.new_examples import Form
from normfed.errors import InputError
from normfed.experiment import initial_variables, pretrained
from normfed.experiment.data import RunData
from normfed.settings import Settings
from normfed.workdir import files, record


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
    settings: dict[str, Any]
    label_summary: np.ndarray | None


def fit(settings: Settings, run_data: RunData, network: models.Pretrained | None) -> Preprocessing:
    x, name = run_data.train.x, settings.data.scaling
    if name == "pretrained" and not network:
        raise InputError("data.scaling=pretrained needs model.pretrained. Leave it out.")
    scaling = pretrained.scaling(settings, network, x) if network else None
    return Preprocessing(
        Form(run_data.inputs, x.shape[1:], x.dtype.name, run_data.class_names, run_data.encoding),
        scaling or _of_initial_variables(settings, x) or data.fit_scaling(x, name, run_data.inputs),
        len(network.mean) if network else 0,
        pretrained.unset_fields(settings, network),
        run_data.task.summary,
    )


def _of_initial_variables(settings: Settings, x: np.ndarray) -> data.Scaling | None:
    """The very offsets and factors that the initial weights were trained with."""
    if settings.origins.derived.get("data.scaling") != initial_variables.EARLIER_RUN:
        return None
    saved = record.read_preprocessing(files.as_path(settings.initial_variables).parent)
    earlier = from_json(saved) if saved else None
    fits = earlier and (earlier.form.dtype, earlier.form.shape[-1]) == (x.dtype.name, x.shape[-1])
    return earlier.scaling if earlier and fits else None


def to_json(fitted: Preprocessing) -> dict[str, Any]:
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
