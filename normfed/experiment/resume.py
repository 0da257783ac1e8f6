"""Decides whether a launch may continue what is in its workdir, and from where. Writes nothing.

- After `kill -9`, also during a save, the rounds since the last checkpoint are repeated.
- If the last checkpoint is damaged, a warning says so and the one before is used.
- A damaged or missing `metrics.jsonl`, `model.msgpack` or `status.json` is rebuilt from the
  checkpoint, if that holds it.
- A damaged diagnostics file is named in an error before any training. Delete it to go on.
- A full disk, or a bucket that cannot be reached, is an error. The earlier files stay whole, and no
  checkpoint is taken for damaged.
- The data and a split file may move, and `eval_every`, `checkpoint_every`, `diagnostics.every`,
  `evaluation.clients`, `compute.stream` and `compute.clients_in_flight` may change.
- The number of devices or processes may change, with differences of rounding.
"""

import importlib.metadata
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
from absl import logging
from etils import epath

from normfed.config import methods
from normfed.config.choices import all_fields
from normfed.config.fields import by_dotted_name, nested
from normfed.config.settings import Settings
from normfed.errors import InputError
from normfed.experiment.build import Setup
from normfed.experiment.unused import unused_fields
from normfed.models.catalogue import make_overrides
from normfed.tasks.trivial import trivial_score
from normfed.workdir import (
    checkpoints,
    client_scores,
    diagnostics,
    files,
    metrics,
    models,
    partition,
    record,
)
from normfed.workdir.fingerprints import Fingerprints, changed_code, describes
from normfed.workdir.metrics import Row

_LIBRARIES = ("normfed", "jax", "jaxlib", "flax", "optax", "numpy")
_RELEASED = [models.MODEL, models.AVERAGED, record.PREPROCESSING]
_CONTENT = {
    "data": "data.name or privacy.public_data",
    "partition": "partition.file",
    "model": "model",
    "initial_variables": "initial_variables or model.pretrained",
}


def next_record(folder: epath.Path, setup: Setup) -> dict[str, Any]:
    """What `config.json` should hold for this launch. Raises if it would alter the training."""
    settings, brought = setup.settings, methods.method_fields()
    values, origins = dict(setup.recorded), settings.origins
    # A plug-in that is loaded but not used leaves no trace, so the run opens without it.
    of_plugins = brought.keys() - methods.method_fields(built_in_only=True).keys()
    without_effect = unused_fields(setup.recorded, setup.given)
    for name in of_plugins & without_effect.keys():
        if values[name] == brought[name].default:
            del values[name], brought[name]
    chosen = [name for name in origins.chosen if name in values]
    new: dict[str, Any] = {
        "format_version": record.FORMAT_VERSION,
        "config": nested(values),
        "origins": {"chosen": chosen, "derived": dict(origins.derived), "kept": list(origins.kept)},
        "rules_off": settings.rules.off,
        "released": _RELEASED
        if settings.privacy.epsilon or settings.privacy.noise_multiplier
        else [],
        "leaks": False,
        "defaults": {
            name: field.default if name in chosen else values[name]
            for name, field in brought.items()
        },
        "planned_rounds": settings.planned_rounds,
        "traits": setup.programs.traits._asdict(),
        "metrics": [metric._asdict() for metric in setup.data.task.metrics],
        "trivial": trivial_score(
            setup.data.task, setup.data.held_out["test"].y, len(setup.data.class_names)
        ),
        "fingerprints": setup.fingerprints(),
        "launch": {
            "given": list(setup.given),
            "plugins": _plugins(settings),
            "unused": sorted(without_effect.keys() & chosen),
        },
        "versions": {name: _version(name) for name in _LIBRARIES},
    }
    if old := record.read_record(folder):
        _check_same_config(folder, old, setup)
        _check_same_content(folder, old, new["fingerprints"])
        _check_same_code(folder, old["fingerprints"], new["fingerprints"], settings)
        before, now = old["metrics"][0]["name"], setup.data.task.headline.name
        if before != now and checkpoints.newest_round(folder) is not None:
            raise _refusal(folder, f"the headline metric {before}, not {now}")
    return new


def starting_point(folder: epath.Path, setup: Setup) -> dict[str, Any]:
    """Returns the run's `status`. If there is work to do, it also has the `round` to go on from,
    the checkpoint's `arrays`, and the rows of `metrics` up to that round."""
    rounds = setup.settings.rounds
    try:
        status = record.read_status(folder)
    except files.DamagedError as error:
        logging.warning("%s Going on from the last checkpoint.", error)
        status = {"state": "unfinished"}
    if status["state"] == "diverged":
        return {"status": status | {"checkpoint": checkpoints.newest_round(folder)}}
    if status["state"] == "finished" and status["round"] == rounds:
        try:
            _check_finished_files(folder, status, setup)
            return {"status": status}
        except files.DamagedError as error:
            logging.warning("%s is damaged or missing, and will be rebuilt.", error.path)

    checkpoint = checkpoints.restore(folder) or checkpoints.Checkpoint(0, {}, [])
    reached = max(checkpoint.round, status.get("round", 0))
    if reached > rounds:
        raise InputError(f"{folder} is at round {reached} already, past rounds={rounds}.")
    if checkpoint.round < reached:
        logging.warning(
            "%s has no checkpoint of round %d, so it trains again from round %d.",
            *(folder, reached, checkpoint.round),
        )
    for path in diagnostics.paths(folder):
        if int(path.stem) <= checkpoint.round:
            diagnostics.read_table(path)  # A damaged file would otherwise stop the final report.
    return {
        "status": {"state": "unfinished"},
        "round": checkpoint.round,
        "arrays": dict(checkpoint.arrays),
        "metrics": _metrics_up_to(folder, checkpoint),
    }


def _check_same_config(folder: epath.Path, old: Mapping[str, Any], setup: Setup) -> None:
    before, now, fields = by_dotted_name(old["config"]), setup.recorded, all_fields()
    own_model = setup.programs.own_model is not None
    of_other_methods = unused_fields(now).keys() & now.of_methods.keys()
    # What the user has set comes first, since the other differences may follow from it.
    for name in sorted(fields, key=lambda name: name not in now.origins.chosen):
        ignored = fields[name].may_change or (own_model and describes(name, now))
        was = before.get(name, fields[name].default)
        if not ignored and name not in of_other_methods and was != now[name]:
            raise _refusal(folder, f"{name}={was!r}, not {now[name]!r}")


def _check_same_content(
    folder: epath.Path, old: Mapping[str, Any], now: Mapping[str, object]
) -> None:
    for part, name in _CONTENT.items():
        if old["fingerprints"].get(part, now.get(part)) != now.get(part):
            raise _refusal(folder, f"different content in {name}")


def _check_same_code(
    folder: epath.Path, before: Fingerprints, now: Fingerprints, settings: Settings
) -> None:
    if checkpoints.newest_round(folder) is None and _is_unfinished(folder):
        return  # Nothing that the old code trained is kept, so it may be mended in this workdir.
    if changed := changed_code(before, now):
        fields = [f for f in methods.REGISTRY if f.startswith("model.") == (changed == "model")]
        own = [f"{f}={settings[f]}" for f in fields if not methods.is_built_in(f, settings[f])]
        what = " or ".join(own) or "your model"
        raise _refusal(folder, f"different content in {changed}: {what} has been edited")
    code = before.get("code")
    if code and code["methods"] and code["software"] != (now.get("code") or code)["software"]:
        logging.warning(
            "%s was trained with another version of normfed or JAX, so an edit to a plug-in's "
            "method since then would go unnoticed.",
            folder,
        )


def _is_unfinished(folder: epath.Path) -> bool:
    try:
        return record.read_status(folder)["state"] == "unfinished"
    except files.DamagedError:
        return True


def _check_finished_files(folder: epath.Path, status: Mapping[str, Any], setup: Setup) -> None:
    contents = models.read(folder, status)
    federation = setup.programs.federation
    if federation.roles.private and models.CLIENTS not in contents:
        raise files.DamagedError(folder / models.CLIENTS, "it is missing")
    if setup.settings.server.average_decay and models.AVERAGED not in contents:
        raise files.DamagedError(folder / models.AVERAGED, "it is missing")
    if files.read_json(folder / partition.FILE_NAME) is None:
        raise files.DamagedError(folder / partition.FILE_NAME, "it is missing")
    client_scores.read(folder)
    metrics.check_complete(folder, metrics.read_intact_metrics(folder), status["round"])
    # This catches some edits to the model of a run that has no fingerprint of code.
    saved = federation.model.flatten(models.from_bytes(contents[models.MODEL]))
    expected = federation.model.shapes
    parameters = [{k: v for k, v in each.items() if k[0] == "params"} for each in (saved, expected)]
    if jax.tree.map(np.shape, parameters[0]) != jax.tree.map(np.shape, parameters[1]):
        raise _refusal(folder, "different content in model: it has other layers")


def _metrics_up_to(folder: epath.Path, checkpoint: checkpoints.Checkpoint) -> list[Row]:
    rows = metrics.read_intact_metrics(folder)[: checkpoint.round]
    if len(rows) == checkpoint.round:
        return rows
    path, cause = (
        folder / metrics.FILE_NAME,
        f"it ends after {len(rows)} of {checkpoint.round} rounds",
    )
    if checkpoint.metrics is None:
        cure = "Restore the file, or start from this run's model.msgpack with initial_variables."
        raise files.DamagedError(path, cause, cure)
    logging.warning("%s Rebuilding it from the checkpoint.", files.DamagedError(path, cause))
    return list(checkpoint.metrics)


def _plugins(settings: Settings) -> list[str]:
    """The files of the run's methods that are not normfed's own."""
    found = [methods.source_file(field, settings[field]) for field in methods.REGISTRY]
    found += [methods.source_file("model.norm", norm.kind) for _, norm in make_overrides(settings)]
    return sorted({path for path in found if path})


def _refusal(folder: epath.Path, difference: str) -> InputError:
    return InputError(f"{folder} holds a run with {difference}. Use another workdir for this one.")


def _version(name: str) -> str | None:
    """None for normfed in a clone that is not installed."""
    return next((found.version for found in importlib.metadata.distributions(name=name)), None)
