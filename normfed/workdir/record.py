"""`config.json`, the record of what a run trains, and `status.json`, which says how far it got.

A record has these keys:

    format_version  the version of the whole workdir's format
    config          the resolved config, as nested dicts
    defaults        the defaults of the fields that methods brought, by dotted name
    planned_rounds  the rounds of the first launch, which schedules keep when a run is extended
    traits          what a reader must know about the methods; see `Traits`
    metrics         the task's, the headline first; see `normfed.metric.Metric`
    fingerprints    of the data, the model and the user's code; see `normfed.workdir.fingerprints`
    launch          the `plugins` that its methods need, what was `given` in Python, and the fields
                    that are set but `unused`, as they can be in a sweep
    versions        of the libraries
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from etils import epath

from normfed.errors import InputError
from normfed.metric import ACCURACY
from normfed.workdir import files

FORMAT_VERSION = 4
PREPROCESSING = "preprocessing.json"  # See `normfed.experiment.preprocessing`.


class Traits(NamedTuple):
    """What a run's methods imply, so that a reader needs neither their names nor their code.

    Attributes:
      has_global_model: false if clients keep part of the model to themselves. The global scores
        are then those of the clients' mean, a model that nobody holds.
      tests_with_batch_statistics: whether the model uses each test batch's own statistics even in
        inference mode.
      depends_on_planned_rounds: whether the rounds of the first launch decide anything in training.
      is_nnx: whether the model's files hold the tree of an NNX module, and not Linen's variables.
    """

    has_global_model: bool
    tests_with_batch_statistics: bool
    depends_on_planned_rounds: bool
    is_nnx: bool = False


def is_record(content: Any) -> bool:
    """Whether this content of a `config.json` is normfed's. Other programs use that name too."""
    return isinstance(content, dict) and {"format_version", "config"} <= content.keys()


def read_record(folder: epath.Path) -> dict[str, Any] | None:
    """The record in the form of the current format, or None for a folder without `config.json`."""
    record = files.read_json(folder / "config.json")
    if record is None:
        return None
    if not is_record(record):
        raise InputError(f"{folder} has a config.json that is not normfed's. Use another workdir.")
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {record['format_version']}, and this normfed reads up to "
            f"{FORMAT_VERSION}. Upgrade normfed."
        )
    if record["format_version"] == 1:
        record = _from_format_1(record)
    if record["format_version"] <= 2:  # These formats knew only classifiers.
        record = record | {"metrics": [ACCURACY._asdict()]}
    if record["format_version"] <= 3:
        record = record | {"launch": _guess_launch(record)}
    return record


def write_record(folder: epath.Path, record: Mapping[str, Any]) -> None:
    files.write_json(folder / "config.json", {**record, "format_version": FORMAT_VERSION})


def read_status(folder: epath.Path) -> dict[str, Any]:
    """`state` is unfinished, finished (with `round` and the `checksums` of the model's files) or
    diverged (with `round` and `client`)."""
    status = files.read_json(folder / "status.json") or {"state": "unfinished"}
    if not isinstance(status, dict) or "state" not in status:
        raise files.DamagedError(folder / "status.json", "it names no state")
    return status


def write_status(folder: epath.Path, state: str, **details: Any) -> None:
    files.write_json(folder / "status.json", {"state": state, **details})


def by_dotted_name(config: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Turns `{"model": {"norm": "batch"}}` into `{"model.norm": "batch"}`."""
    values: dict[str, Any] = {}
    for name, value in config.items():
        if isinstance(value, Mapping):
            values |= by_dotted_name(value, f"{prefix}{name}.")
        else:
            values[prefix + name] = value
    return values


def _guess_launch(record: Mapping[str, Any]) -> dict[str, list[str]]:
    """Older formats show only whether the model was passed: the config then names no file."""
    name = by_dotted_name(record["config"]).get("model.name", "")
    passed = record["fingerprints"].get("model") and ":" not in name
    return {"given": ["model"] if passed else [], "plugins": [], "unused": []}


def _from_format_1(record: dict[str, Any]) -> dict[str, Any]:
    """Format 1 had a fixed set of methods, so its traits follow from their names."""
    get = by_dotted_name(record["config"]).get
    fingerprints = record.get("fingerprints", {})
    policy, built_in = get("statistics.policy"), not fingerprints.get("model")
    decays = get("client.schedule", "constant") != "constant" and not get("client.decay_rounds")
    freezes = policy == "freeze" and not get("statistics.freeze_round")
    traits = Traits(
        has_global_model=policy not in ("local", "fedbn"),
        tests_with_batch_statistics=built_in and get("model.norm") == "batch_fixed",
        depends_on_planned_rounds=decays or freezes,
    )
    defaults = {
        "client.proximal_mu": 0.01,
        "statistics.freeze_round": 0,
        "statistics.hybrid_rate": 0.002,
    }
    return record | {"defaults": defaults, "traits": traits._asdict(), "fingerprints": fingerprints}
