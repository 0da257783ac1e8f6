"""Chooses the score that ranks the runs where accuracy would hide a rare class."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from normfed import data
from normfed.config.draft import Derived
from normfed.config.settings import Settings
from normfed.config.stored import Stored
from normfed.experiment.data import divide
from normfed.tasks.probabilities import can_be_ranked

_FIELD = "evaluation.headline"
_RARE = 1 / 5  # A class is rare if it has fewer examples than this share of the commonest one's.


def from_stored_sweep(settings: Settings, earlier: Stored) -> Derived:
    """A run that joins a sweep is ranked as the others are."""
    for other in earlier.others:
        if other.task.kind == settings.task.kind:
            yield _FIELD, other.evaluation.headline, "the stored runs of the sweep"


def from_classes(settings: Settings, dataset: data.Dataset) -> Derived:
    if settings.task.kind != "classification":
        return
    y = dataset.train.y
    if settings.partition.kind == "file" and settings.partition.unseen and not dataset.unseen:
        run_data = divide(settings, dataset)  # The file's unseen clients are still in the data set.
        y = run_data.train.y[run_data.seen]
    if (rare := _rare_class(y)) is None:
        return
    names, splits = dataset.class_names, divide(settings, dataset).held_out.values()
    is_binary, reason = len(names) == 2, f"the rare class {names[rare]}"
    has_auroc = is_binary and all(can_be_ranked(split.y) for split in splits)
    yield _FIELD, "auroc" if has_auroc else "macro_f1", reason
    if is_binary and rare == 0:
        yield "evaluation.positive_class", names[0], reason


def shared(runs: Mapping[str, Settings]) -> dict[str, Settings]:
    """The runs of a launch, all ranked alike if a class is rare in the data of only some."""
    is_open = {
        name: run.task.kind == "classification" and _FIELD not in {*run.origins.chosen, *run.stored}
        for name, run in runs.items()
    }
    found = {run.evaluation.headline for name, run in runs.items() if is_open[name]}
    if len(found) < 2:
        return dict(runs)
    # Macro-F1 is defined for any data, and AUROC is not.
    headline = "macro_f1" if "macro_f1" in found else max(found)

    def ranked_alike(run: Settings) -> Settings:
        derived = {**run.origins.derived, _FIELD: "a rare class in the data of the sweep"}
        origins = run.origins._replace(derived=derived)
        return dataclasses.replace(run | {_FIELD: headline}, origins=origins)

    return {name: ranked_alike(run) if is_open[name] else run for name, run in runs.items()}


def _rare_class(y: np.ndarray) -> int | None:
    classes, counts = np.unique(y, return_counts=True)
    return int(classes[counts.argmin()]) if counts.min() < _RARE * counts.max() else None
