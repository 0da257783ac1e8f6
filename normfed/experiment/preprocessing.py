"""What a run has learned from its data besides the weights, which a prediction needs too."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from normfed import data, models
from normfed.data.new_examples import Form
from normfed.experiment import pretrained
from normfed.experiment.data import RunData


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


def fit(
    values: Mapping[str, Any], run_data: RunData, network: models.Pretrained | None
) -> Preprocessing:
    x = run_data.train.x
    settings = pretrained.with_settings(values, network)
    scaling = network and pretrained.scaling(settings, network, x)
    return Preprocessing(
        Form(run_data.inputs, x.shape[1:], x.dtype.name, run_data.class_names, run_data.encoding),
        scaling or data.fit_scaling(x, values["data.scaling"], run_data.inputs),
        len(network.mean) if network else 0,
        {name: value for name, value in settings.items() if value != values[name]},
        run_data.task.summary,
    )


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
