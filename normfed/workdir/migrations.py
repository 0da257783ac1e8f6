"""Brings what earlier formats stored into the current form. No other file knows of them.

1  checkpoints are Orbax's folders, without the metrics; no file has a checksum
2  the methods' traits and defaults, and a fingerprint of the user's code
3  the task's metrics
4  `preprocessing.json`, and how the run was launched
5  where each value came from, the `Rules`, and the files that a private run releases
"""

import ast
import hashlib
import json
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
from etils import epath

from normfed.config.fields import Value, by_dotted_name, nested
from normfed.metric import ACCURACY

Record = dict[str, Any]

# What each field's default was up to format 4, or for a later field what then took its place.
# fmt: off
_DEFAULTS: dict[str, Value] = by_dotted_name({
    "seed": 0, "rounds": 40, "eval_every": 2, "checkpoint_every": 100, "initial_variables": "",
    "data": {
        "name": "digits", "directory": "", "train_split": "", "test_split": "", "target": "",
        "client_feature": "", "drop": "", "keep": "", "group": "", "sequence_length": 80,
        "resize": 0, "channel_axis": None, "scaling": "symmetric", "crop_padding": 0, "flip": False,
        "validation_fraction": 0.0,
    },
    "task": {"kind": "classification"},
    "partition": {
        "kind": "classes", "num_clients": 10, "classes_per_client": 2, "examples_per_class": 0,
        "alpha": 0.5, "min_examples": 0, "feature_shift": "none", "shift_strength": 0.5,
        "centralized": False, "unseen": "", "local": False, "file": "",
    },
    "model": {
        "name": "small_cnn", "norm": "batch", "replace_norms": False, "pretrained": "",
        "trainable": "", "private": "", "norm_momentum": None, "norm_epsilon": None,
        "num_groups": None, "norm_overrides": "", "keep_statistics": False,
    },
    "client": {
        "epochs": 1, "batch_size": 16, "last_batch": "short", "max_steps": 0, "failure_rate": 0.0,
        "optimizer": "sgd", "learning_rate": 0.05, "momentum": 0.0, "weight_decay": 0.0,
        "decay_norms": True, "clip_norm": 0.0, "schedule": "constant", "decay_rounds": 0,
        "decay_rate": 0.5, "correction": "none",
    },
    "server": {
        "clients_per_round": 0, "aggregator": "mean", "optimizer": "sgd", "learning_rate": 1.0,
        "momentum": 0.9, "beta2": 0.99, "epsilon": 1e-3, "average_decay": 0.0,
    },
    "statistics": {"policy": "average"},
    "compression": {"kind": "none"},
    "privacy": {
        "clip_norm": 0.0, "noise_multiplier": 0.0, "epsilon": None, "delta": 1e-5,
        "statistics_clip_norm": 1.0, "statistics_share": 0.1, "public_data": "",
    },
    "attack": {"kind": "none", "fraction": 0.1, "target": "both"},
    "evaluation": {
        "batch_size": 128, "clients": 100, "examples_per_client": 100,
        "tuning_steps": 10, "headline": "",
        "positive_class": "",
    },
    "diagnostics": {"every": 20, "probe_size": 128},
    "compute": {"dtype": "float32", "precision": "default", "stream": None, "clients_in_flight": 0},
})
# fmt: on
# Left unset, these could get another value today.
_MOVED = (
    *("data.scaling", "task.kind", "partition.kind", "model.name", "model.norm"),
    *("client.last_batch", "client.learning_rate", "client.decay_rounds", "server.learning_rate"),
    *("server.faulty", "statistics.hybrid_rate", "privacy.delta"),
    *("evaluation.headline", "evaluation.positive_class"),
)
_RULES_OF_DATA = (
    *("screen_columns", "keep_copies_together", "center_before_rounding"),
    *("vocabulary_from_training", "judge_arrays", "upright_images"),
)


def upgrade_record(record: Record) -> Record:
    """The content of `config.json` in the current form. Its `format_version` stays."""
    steps = _from_format_1, _from_format_2, _from_format_3, _from_format_4
    for step in steps[record["format_version"] - 1 :]:
        record = record | step(record, _DEFAULTS | by_dotted_name(record["config"]))
    return record


def _from_format_1(record: Record, values: Mapping[str, Value]) -> Record:
    """It had a fixed set of methods, so its traits follow from their names."""
    fingerprints = dict(record.get("fingerprints", {}))
    policy, built_in = values["statistics.policy"], not fingerprints.get("model")
    decays = values["client.schedule"] != "constant" and not values["client.decay_rounds"]
    freezes = policy == "freeze" and not values.get("statistics.freeze_round")
    if built_in and ":" in str(values["model.name"]):
        fingerprints.pop("model", None)  # It took none of a built-in model from the user's file.
    return {
        "fingerprints": fingerprints,
        "traits": {
            "has_global_model": policy not in ("local", "fedbn"),
            "tests_with_batch_statistics": built_in and values["model.norm"] == "batch_fixed",
            "depends_on_planned_rounds": decays or freezes,
        },
        "defaults": {
            "client.proximal_mu": 0.01,
            "statistics.freeze_round": 0,
            "statistics.hybrid_rate": 0.002,
        },
    }


def _from_format_2(record: Record, values: Mapping[str, Value]) -> Record:
    """It knew only classifiers."""
    return {"metrics": [ACCURACY._asdict()]}


def _from_format_3(record: Record, values: Mapping[str, Value]) -> Record:
    """It shows only whether the model was passed: the config then names no file."""
    passed = record["fingerprints"].get("model") and ":" not in str(values["model.name"])
    return {"launch": {"given": ["model"] if passed else [], "plugins": [], "unused": []}}


def _from_format_4(record: Record, values: Mapping[str, Value]) -> Record:
    """Every field had one default, so a value that differs from it is one that the user set."""
    values, defaults = dict(values), _DEFAULTS | record["defaults"]
    chosen = [name for name, value in values.items() if value != defaults.get(name, value)]
    kept = [name for name in _MOVED if name in values and name not in chosen]
    if values["model.pretrained"] and values["data.scaling"] == "symmetric":
        values["data.scaling"] = "pretrained"
    if values["client.schedule"] == "step" and not values["client.decay_rounds"]:
        values["client.decay_rounds"] = record.get("planned_rounds", 0)

    is_private = bool(values["privacy.epsilon"] or values["privacy.noise_multiplier"])
    has_private_layers = not record["traits"]["has_global_model"]
    own_data = values["data.name"] != "digits" or "dataset" in record["launch"]["given"]
    fingerprints = record["fingerprints"]
    own_model = fingerprints.get("model") or (fingerprints.get("code") or {}).get("model")
    began_without = dict.fromkeys(_RULES_OF_DATA, own_data) | {
        "swap_follows_model": values["model.replace_norms"],
        "adapter_follows_model": ":" in str(values["model.name"]) or bool(own_model),
        "steady_freeze": values["statistics.policy"] in ("freeze", "shared"),
        "enough_uploads": values["server.aggregator"] != "mean",
        "second_moment_from_epsilon": values["server.optimizer"] in ("adam", "yogi", "adagrad"),
        "tight_accounting": is_private,
        "plain_centralized": values["partition.centralized"],
        "score_released_model": values["privacy.clip_norm"] and has_private_layers,
    }
    return {
        "config": nested(values),
        "origins": {"chosen": chosen, "derived": {}, "kept": kept},
        "rules_off": [rule for rule, off in began_without.items() if off],
        "released": [],
        # Its model's files hold the exact mean of what the clients kept to themselves.
        "leaks": is_private and has_private_layers,
    }


def upgrade_state(
    arrays: dict[str, np.ndarray],
    fresh: Mapping[str, np.ndarray],
    private: Iterable[tuple[str, ...]],
) -> None:
    """Gives a checkpoint's arrays of the server the names that a `fresh` state has.

    `private` are the keys of the variables that clients keep to themselves.
    """
    # Format 1 kept no optimizer state for private parameters. Their steps are never used.
    endings = tuple("".join(f"[{part!r}]" for part in key[1:]) for key in private)
    for name, value in fresh.items():
        if name.startswith("server.optimizer") and name.endswith(endings):
            arrays.setdefault(name, value)
    # It also kept the initial value of parameters that never train, such as integers.
    for name in arrays.keys() - fresh.keys():
        if name.startswith("server.initial"):
            del arrays[name]


def is_interrupted_save(path: epath.Path) -> bool:
    """In a bucket, Orbax wrote a checkpoint under its final name, and added this file last."""
    return path.is_dir() and not (path / "commit_success.txt").exists()


def read_checkpoint_folder(path: epath.Path) -> dict[str, np.ndarray]:
    """The arrays of a checkpoint of format 1, under the names that the current format gives them.

    Orbax wrote it as a TensorStore database of byte arrays. Array "0" is a JSON list with the name,
    type and shape of the arrays "1", "2" and so on, of which the empty ones are left out. "sha256"
    covers them all.
    """
    import ml_dtypes  # noqa: F401 (It teaches NumPy the name bfloat16.)
    import tensorstore

    name = os.fspath(path)
    base = f"{name}/" if "://" in name else {"driver": "file", "path": f"{name}/"}
    database = {"driver": "ocdbt", "base": base}
    keys = tensorstore.KvStore.open(database).result().list().result()
    parts = {}
    for key in sorted({key.decode().partition("/")[0] for key in keys}):
        stored = tensorstore.open({"driver": "zarr", "kvstore": database | {"path": key}})
        parts[key] = stored.result().read().result().tobytes()
    if parts.pop("sha256", None) != hashlib.sha256(b"".join(parts.values())).digest():
        raise ValueError("its checksum is missing or does not match")
    return {
        _current_name(name): np.frombuffer(parts.get(str(i), b""), dtype).reshape(shape)
        for i, (name, dtype, shape) in enumerate(json.loads(parts["0"]), 1)
    }


def _current_name(name: str) -> str:
    """The server optimizer's state had keys like `('params', 'dense', 'bias')`. Now it nests."""
    found = re.fullmatch(r"(server\.optimizer.*?)\[(\('params', .*\))\]", name)
    if not found:
        return name
    return found[1] + "".join(f"[{part!r}]" for part in ast.literal_eval(found[2])[1:])
