"""A run's folder: its lock, its format, and whether a launch may continue what is in it."""

import contextlib
import importlib.metadata
import json
import os
from collections.abc import Iterator
from typing import Any

import filelock
from etils import epath

from normfed.errors import InputError
from normfed.experiment.config import flatten
from normfed.experiment.fields import FIELDS
from normfed.experiment.setup import Setup

FORMAT_VERSION = 1

_LIBRARIES = ("normfed", "jax", "jaxlib", "flax", "optax", "orbax-checkpoint", "numpy")
_CONTENT = {"data": "data.name", "model": "model", "initial_variables": "initial_variables"}


def as_path(path: str | os.PathLike) -> epath.Path:
    folder = epath.Path(path)
    return folder if _is_remote(folder) else folder.expanduser().resolve()


@contextlib.contextmanager
def locked(folder: epath.Path) -> Iterator[None]:
    """Creates the folder and holds its lock, which the system frees however the process ends."""
    folder.mkdir(parents=True, exist_ok=True)
    if _is_remote(folder):  # object stores have no such lock
        yield
        return
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise InputError(f"{folder} is in use by another run. Wait, or use another one.") from None
    try:
        yield
    finally:
        lock.release()


def write(path: epath.Path, content: bytes) -> None:
    """Replaces a file in one step, so that a kill or a full disk leaves the old one whole."""
    partial = path.parent / f".{path.name}.partial"
    try:
        partial.write_bytes(content)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def write_json(path: epath.Path, value: Any, indent: int | None = 2) -> None:
    write(path, (json.dumps(value, indent=indent) + "\n").encode())


def read_json(path: epath.Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise InputError(f"{path} is damaged: {error}") from error


def read_record(folder: epath.Path) -> dict[str, Any] | None:
    """The content of `config.json`, or None for a folder without a run."""
    if not (folder / "config.json").exists():
        return None
    record = read_json(folder / "config.json")
    if not isinstance(record, dict) or "format_version" not in record:
        raise InputError(f"{folder} has a config.json that is not normfed's. Use another workdir.")
    if record["format_version"] > FORMAT_VERSION:
        raise InputError(
            f"{folder} has format version {record['format_version']}, and this normfed reads up to "
            f"{FORMAT_VERSION}. Upgrade normfed."
        )
    return record


def read_status(folder: epath.Path) -> dict[str, Any]:
    path = folder / "status.json"
    return read_json(path) if path.exists() else {"state": "unfinished"}


def next_record(folder: epath.Path, setup: Setup) -> dict[str, Any]:
    """What `config.json` should hold for this launch; an error if it would alter the training."""
    old = read_record(folder)
    if old is not None:
        before, now = flatten(old["config"]), flatten(setup.config)
        own_model = setup.fingerprints["model"] is not None
        for name, field in FIELDS.items():
            ignored = field.free or (own_model and name.startswith("model."))
            if not ignored and before[name] != now[name]:
                raise _refusal(folder, f"{name}={before[name]!r}, not {now[name]!r}")
        for part, name in _CONTENT.items():
            if old["fingerprints"][part] != setup.fingerprints[part]:
                raise _refusal(folder, f"different content in {name}")
    installed = {name: _version(name) for name in _LIBRARIES}
    return {
        "format_version": FORMAT_VERSION,
        "config": setup.config.to_dict(),
        "planned_rounds": (old and old["planned_rounds"]) or setup.config.rounds,
        "fingerprints": setup.fingerprints,
        "versions": installed,
    }


def _refusal(folder: epath.Path, difference: str) -> InputError:
    return InputError(f"{folder} holds a run with {difference}. Use another workdir for this one.")


def _is_remote(folder: epath.Path) -> bool:
    return "://" in os.fspath(folder)


def _version(name: str) -> str | None:
    """None for normfed in a clone that is not installed."""
    return next((found.version for found in importlib.metadata.distributions(name=name)), None)
