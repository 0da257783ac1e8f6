"""`config.json`, the record of what a run trains, and `status.json`, which says how far it got.

A record has these keys:

    format_version  the version of the whole workdir's format
    config          the resolved config, as nested dicts
    origins         the fields that were `chosen`, `derived` and `kept`; see `Origins`
    rules_off       the `normfed.config.rules.Rules` that the run began without
    released        the files that a private run's epsilon covers; the rest is the simulator's view
    leaks           true if those files were written with more in them, and must be written again
    defaults        the defaults of the fields that methods brought, by dotted name
    planned_rounds  the rounds of the first launch, which schedules keep when a run is extended
    traits          what a reader must know about the methods; see `Traits`
    metrics         the task's, the headline first; see `normfed.metric.Metric`
    trivial         by the headline's name, the test score of the best constant prediction, if known
    fingerprints    of the data, the model and the user's code; see `normfed.workdir.fingerprints`
    launch          the `plugins` that its methods need, what was `given` in Python, and the fields
                    that are set but `unused`, as they can be in a sweep
    versions        of the libraries
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

from etils import epath

from normfed.config.fields import by_dotted_name
from normfed.config.rules import Rules
from normfed.config.settings import Origins, Settings
from normfed.errors import InputError
from normfed.workdir import files, migrations

FORMAT_VERSION = 5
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


def is_record(content: object) -> bool:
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
    return migrations.upgrade_record(record)


def settings_of(record: Mapping[str, Any]) -> Settings:
    """The settings that a run was stored with. They are not checked, so this needs no plug-in."""
    chosen, derived, kept = (record["origins"][name] for name in Origins._fields)
    values = by_dotted_name(record["config"])
    settings = Settings(
        planned_rounds=record.get("planned_rounds", 0),
        rules=Rules(**dict.fromkeys(record["rules_off"], False)),
        origins=Origins(tuple(chosen), derived, tuple(kept)),
        stored=frozenset(values),
    )
    return settings | values


def write_record(folder: epath.Path, record: Mapping[str, Any]) -> None:
    files.write_json(folder / "config.json", {**record, "format_version": FORMAT_VERSION})


def read_preprocessing(folder: epath.Path) -> dict[str, Any] | None:
    return files.read_json(folder / PREPROCESSING)


def read_encoding(folder: epath.Path) -> dict[str, Any] | None:
    """How the run reads its table or its text. If the file is damaged, a launch fits it again."""
    try:
        return (read_preprocessing(folder) or {"form": {}})["form"].get("encoding")
    except files.DamagedError:
        return None


def read_status(folder: epath.Path) -> dict[str, Any]:
    """`state` is unfinished, finished (with `round` and the `checksums` of the model's files) or
    diverged (with `round` and `client`)."""
    status = files.read_json(folder / "status.json") or {"state": "unfinished"}
    if not isinstance(status, dict) or "state" not in status:
        raise files.DamagedError(folder / "status.json", "it names no state")
    return status


def write_status(folder: epath.Path, state: str, **details: object) -> None:
    files.write_json(folder / "status.json", {"state": state, **details})
