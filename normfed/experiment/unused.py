"""Finds the settings that would have no effect, so that none of them is silently ignored."""

from collections.abc import Collection, Sequence

from normfed import data
from normfed.config import bounds, methods
from normfed.config.choices import Choices, Source, all_fields
from normfed.config.fields import FIELDS
from normfed.config.settings import Settings
from normfed.data.sources import is_tfds
from normfed.errors import InputError
from normfed.experiment import model as model_building
from normfed.experiment.data import SOURCE_FIELDS
from normfed.tasks.checks import make_task

# Each field that matters only for some values of another field: that field, and those values.
_NEEDS: dict[str, tuple[str, Collection[str]]] = {
    "partition.num_clients": ("partition.kind", set(data.PARTITIONS) - {"natural"}),
    "partition.file": ("partition.kind", ("file",)),
    "partition.classes_per_client": ("partition.kind", ("classes", "shards")),
    "partition.examples_per_class": ("partition.kind", ("classes", "shards")),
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
_REPLACED = {"model": "model.name", "dataset": "data.name"}
_OWN_MODEL = "your own model brings its own layers"
_NO_PRIVACY = "privacy needs a bound on each update"
_CURES = {
    _OWN_MODEL: "Set model.replace_norms=true to swap them.",
    _NO_PRIVACY: "To have it, set privacy.clip_norm, such as 1.",
}


def check_settings(runs: Sequence[tuple[Choices, Settings]], given: Collection[str]) -> None:
    """Refuses a setting that has no effect on any of a launch's runs, each with what the user set.

    These pass: a value that a stored run has already; the general default, unless a flag or a sweep
    names it; a name that `model=` or `dataset=` takes the place of; and a value of the launcher's
    config file, if flags may have left it idle and it does not ask for privacy.
    """
    fields, reasons = all_fields(), [unused_fields(settings, given) for _, settings in runs]
    for name, reason in reasons[0].items():
        if any(name not in other for other in reasons):
            continue
        for chosen, settings in runs:
            if name not in chosen or name in settings.stored:
                continue
            value, source = chosen[name]
            if source in (Source.PROGRAM, Source.FILE) and value == fields[name].default:
                continue
            if source is not Source.VARIED and name in (_REPLACED.get(each) for each in given):
                continue
            if name == "privacy.clip_norm":  # Only a floor or a ceiling leaves it idle.
                if not value:
                    continue
                raise InputError(
                    f"{name} is set, but no run would be private: {reason}. Add a federated "
                    f"variant, or set {name}=0 to train without privacy."
                )
            if source is Source.FILE and any(c.source is not source for c in chosen.values()):
                continue
            cure = _CURES.get(reason, "Leave it out.")
            if name in _NEEDS and reason.endswith("does not use it"):
                other, needed = _NEEDS[name]
                cure = f"Leave it out, or set {other} to one of: {', '.join(sorted(needed))}."
            how = "swept" if source is Source.VARIED else "set"
            raise InputError(f"{name} is {how}, but would have no effect: {reason}. {cure}")


def unused_fields(settings: Settings, given: Collection[str] = ()) -> dict[str, str]:
    """For each field that does not affect a run of these settings, the reason.

    `given` is that of `Materials`.
    """
    idle, given_model = bounds.idle_fields(settings), "model" in given
    settings = bounds.in_effect(settings)
    unused = {
        name: f"{_described(settings, other)} does not use it"
        for name, (other, needed) in _NEEDS.items()
        if settings[other] not in needed
    }
    if not settings.diagnostics.every:
        unused["diagnostics.probe_size"] = "diagnostics.every is 0"
    if not settings.privacy.clip_norm:
        of_privacy = [name for name in FIELDS if name.startswith("privacy.")]
        unused |= dict.fromkeys(of_privacy[1:], _NO_PRIVACY)
    if settings.attack.kind == "none":
        unused["attack.fraction"] = "attack.kind is none"
    if "attack.target" not in methods.arguments("attack.kind", settings.attack.kind):
        unused["attack.target"] = f"attack.kind={settings['attack.kind']} does not use it"
    if not settings.evaluation.clients:
        unused["evaluation.examples_per_client"] = "evaluation.clients is 0"
    if not settings.partition.unseen or settings.partition.local:
        unused["evaluation.tuning_steps"] = "no client of partition.unseen tunes a global model"
    if not settings.client.weight_decay:
        unused["client.decay_norms"] = "client.weight_decay is 0"
    if make_task(settings).labels != "tokens":
        unused["data.sequence_length"] = f"task.kind={settings.task.kind} reads no text"
    if make_task(settings).labels != "classes":
        unused["evaluation.positive_class"] = f"task.kind={settings.task.kind} has no classes"
    if not is_tfds(settings.data.name) and not is_tfds(settings.privacy.public_data):
        unused["data.directory"] = f"data.name={settings.data.name} is not from TFDS"
    if "dataset" in given:
        unused |= dict.fromkeys(SOURCE_FIELDS, "the data set is passed as dataset=")

    chosen = model_building.chosen_methods(settings, given_model)
    used = {key for field in chosen for key in methods.arguments(field, settings[field])}
    norms = model_building.chosen_norms(settings, given_model)
    used |= {key for norm in norms for key in methods.arguments("model.norm", norm.kind)}
    for field, factories in methods.REGISTRY.items():
        for name in factories:
            for key in (
                methods.arguments(field, name).keys() & settings.keys() - FIELDS.keys() - used
            ):
                unused[key] = f"it belongs to {field}={name}, which no run uses"
    if "model.norm" not in chosen:
        unused["model.norm"] = _OWN_MODEL
    taken = {setting for norm in norms for setting in norm.method.settings}
    in_use = "model.norm=" + " or ".join(dict.fromkeys(norm.kind for norm in norms))
    for name, setting in _NORM_SETTINGS.items():
        if setting not in taken and name not in used:
            unused[name] = f"{in_use} does not use it" if norms else _OWN_MODEL
    are_known = all(methods.is_built_in("model.norm", norm.kind) for norm in norms)
    if "model.norm" in chosen and "momentum" not in taken and are_known:
        of_statistics = "privacy.statistics_clip_norm", "privacy.statistics_share"
        unused |= dict.fromkeys(of_statistics, f"{in_use} has no running statistics")
    starts_trained = settings.model.pretrained or settings.initial_variables or "variables" in given
    if not model_building.may_keep_statistics(settings, given_model):
        unused["model.keep_statistics"] = "no batch norm is swapped for a norm that could keep them"
    elif not (starts_trained or given_model) and model_building.is_built_in(settings):
        unused["model.keep_statistics"] = "the model starts from random weights"
    if given_model:
        unused["model.name"] = "the model is passed as model="
    if idle:  # A floor or a ceiling reads its data as the private runs beside it do.
        unused.pop("privacy.public_data", None)
    return unused | idle


def _described(settings: Settings, name: str) -> str:
    reason = settings.origins.derived.get(name)
    return f"{name}={settings[name]}" + (f", which follows from {reason}," if reason else "")
