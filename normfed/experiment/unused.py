"""Finds the settings that would have no effect, so that none of them is silently ignored."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any

from absl import logging
from ml_collections import ConfigDict

from normfed import data, methods
from normfed.errors import InputError
from normfed.experiment import model as model_building
from normfed.experiment.config import all_fields, values_of
from normfed.experiment.data import SOURCE_FIELDS
from normfed.experiment.modules import make_norm
from normfed.experiment.task import make_task
from normfed.fields import FIELDS

# Each field that matters only for some values of another field: that field, and those values.
_NEEDS: dict[str, tuple[str, Collection[str]]] = {
    "partition.num_clients": ("partition.kind", set(data.PARTITIONS) - {"natural"}),
    "partition.classes_per_client": ("partition.kind", ("classes", "shards")),
    "partition.alpha": ("partition.kind", ("dirichlet", "quantity")),
    "partition.shift_strength": ("partition.feature_shift", set(data.FEATURE_SHIFTS) - {"none"}),
    "client.momentum": ("client.optimizer", ("sgd",)),
    "client.decay_rounds": ("client.schedule", ("step", "exponential", "cosine")),
    "client.decay_rate": ("client.schedule", ("step", "exponential")),
    "server.momentum": ("server.optimizer", ("momentum", "adam", "yogi")),
    "server.beta2": ("server.optimizer", ("adam", "yogi")),
    "server.epsilon": ("server.optimizer", ("adam", "yogi", "adagrad")),
}
_NORM_SETTINGS = {
    "model.norm_epsilon": "epsilon",
    "model.norm_momentum": "momentum",
    "model.num_groups": "num_groups",
}
# No release has accepted these without effect, so they are refused and not just warned of.
_REFUSED = (
    "data.target",
    "data.sequence_length",
    "server.faulty",
    "privacy.",
    "attack.",
    "compression.",
)
_OWN_MODEL = "your own model brings its own layers"


def check_settings(
    configs: Sequence[ConfigDict], *, given_model: bool, given_dataset: bool
) -> None:
    """Warns of each setting that has no effect on any of a launch's runs, or refuses it.

    It is refused if it is a plug-in's field or in `_REFUSED`, or if it would compare a model with
    itself.
    """
    runs = [values_of(config) for config in configs]
    reasons = [unused_fields(run, given_model, given_dataset) for run in runs]
    fields, built_in = all_fields(), FIELDS | methods.method_fields(built_in_only=True)
    for name, reason in reasons[0].items():
        values = {run[name] for run in runs}
        if any(name not in other for other in reasons) or values == {fields[name].default}:
            continue
        if reason == _OWN_MODEL and len(values) > 1:
            raise InputError(
                f"Sweeping {name} would train the same model each time, because {reason}. Set "
                "model.replace_norms=true to swap them."
            )
        if name not in built_in or name.startswith(_REFUSED):
            raise InputError(f"{name} is set, but would have no effect: {reason}.")
        logging.warning("%s has no effect: %s.", name, reason)
    named = not given_dataset and all(run["data.client_feature"] for run in runs)
    if named and not any(run["partition.kind"] == "natural" for run in runs):
        logging.warning(
            "data.client_feature names clients, but partition.kind=%s deals the examples out anew. "
            "To keep those clients, set partition.kind=natural.",
            runs[0]["partition.kind"],
        )


def unused_fields(
    values: Mapping[str, Any], given_model: bool = False, given_dataset: bool = False
) -> dict[str, str]:
    """For each field that does not affect the run of this config, the reason."""
    unused = {
        name: f"{other}={values[other]} does not use it"
        for name, (other, needed) in _NEEDS.items()
        if values[other] not in needed
    }
    if not values["diagnostics.every"]:
        unused["diagnostics.probe_size"] = "diagnostics.every is 0"
    if not values["privacy.clip_norm"]:
        of_privacy = [name for name in FIELDS if name.startswith("privacy.")]
        unused |= dict.fromkeys(of_privacy[1:], "privacy needs privacy.clip_norm, which is 0")
    if values["attack.kind"] == "none":
        unused["attack.fraction"] = "attack.kind is none"
    if "attack.target" not in methods.arguments("attack.kind", values["attack.kind"]):
        unused["attack.target"] = f"attack.kind={values['attack.kind']} does not use it"
    if not values["client.weight_decay"]:
        unused["client.decay_norms"] = "client.weight_decay is 0"
    if make_task(values).labels != "tokens":
        unused["data.sequence_length"] = f"task.kind={values['task.kind']} reads no text"
    if given_dataset:
        unused |= dict.fromkeys(SOURCE_FIELDS, "the data set is passed as dataset=")

    chosen = model_building.chosen_methods(values, given_model)
    used = {key for field in chosen for key in methods.arguments(field, values[field])}
    for field, factories in methods.REGISTRY.items():
        for name in factories:
            for key in methods.arguments(field, name).keys() & values.keys() - FIELDS.keys() - used:
                unused[key] = f"it belongs to {field}={name}, which no run uses"
    if "model.norm" in chosen:
        settings = make_norm(values).method.settings
        for name, setting in _NORM_SETTINGS.items():
            if setting not in settings and name not in used:
                unused[name] = f"model.norm={values['model.norm']} does not use it"
        if "momentum" not in settings and methods.is_built_in("model.norm", values["model.norm"]):
            reason = f"model.norm={values['model.norm']} has no running statistics"
            unused |= dict.fromkeys(
                ["privacy.statistics_clip_norm", "privacy.statistics_share"], reason
            )
    else:
        ignored = ["model.norm", *_NORM_SETTINGS, *(["model.name"] if given_model else [])]
        unused |= {name: _OWN_MODEL for name in ignored if name not in used}
    return unused
