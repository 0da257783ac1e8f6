"""`checkpoints/<round>.npz`: the training state as NumPy arrays by name, and the metrics so far.

The state is the same in every process and small enough for the host, so one process writes it, and
it has no trace of the devices that it came from. The zip format gives each array a checksum.
"""

import json
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from absl import logging
from etils import epath

from normfed.errors import InputError
from normfed.workdir import buckets, files, migrations
from normfed.workdir.metrics import Row

_KEPT = 2
_METRICS = "metrics"


class Checkpoint(NamedTuple):
    """A saved round.

    Attributes:
      round: the number of finished rounds.
      arrays: the state. A type that NumPy lacks, such as bfloat16, comes back as raw bytes.
      metrics: the rows of `metrics.jsonl` up to that round, or None if it lacks them.
    """

    round: int
    arrays: Mapping[str, np.ndarray]
    metrics: Sequence[Row] | None


def save(folder: epath.Path, checkpoint: Checkpoint) -> None:
    """Adds a checkpoint to a run, and only then removes older ones."""
    path = folder / "checkpoints" / f"{checkpoint.round}.npz"
    metrics = np.frombuffer(json.dumps(checkpoint.metrics).encode(), np.uint8)
    try:
        with files.replacing(path) as partial, partial.open("wb") as file:
            np.savez(file, **{_METRICS: metrics, **checkpoint.arrays})  # type: ignore[arg-type]
    except OSError as error:
        raise OSError(
            f"Round {checkpoint.round} could not be saved in {path.parent}: "
            f"{error.strerror or error}"
        ) from error
    # A later round is there only if it was damaged. Other names are left by interrupted saves.
    older = [each for round, each in _list(folder) if round < checkpoint.round]
    for each in path.parent.iterdir():
        is_ours = each.name.lstrip(".")[:1].isdigit()
        if is_ours and each not in (path, *older[: _KEPT - 1]):
            each.rmtree() if each.is_dir() else each.unlink()


def restore(folder: epath.Path) -> Checkpoint | None:
    """A run's newest checkpoint that is whole, or None if it has no checkpoint."""
    damaged = False
    for round, path in _list(folder):
        try:
            return _read(round, path)
        except buckets.BucketError:
            raise  # An outage says nothing about the file.
        except Exception as error:  # Damage can surface as any kind of error, in any library.
            if migrations.is_interrupted_save(path):
                logging.warning("%s is left from an interrupted save, and is ignored.", path)
                continue
            damaged = True
            logging.warning("%s Trying the checkpoint before it.", files.DamagedError(path, error))
    if damaged:
        raise InputError(
            f"Every checkpoint in {folder / 'checkpoints'} is damaged. Remove that folder to train "
            "from the start."
        )
    return None


def newest_round(folder: epath.Path) -> int | None:
    return max((round for round, _ in _list(folder)), default=None)


def _read(round: int, path: epath.Path) -> Checkpoint:
    if path.is_dir():
        return Checkpoint(round, migrations.read_checkpoint_folder(path), None)
    with path.open("rb") as file, np.load(file) as archive:
        arrays = dict(archive)
    return Checkpoint(round, arrays, json.loads(arrays.pop(_METRICS).tobytes()))


def _list(folder: epath.Path) -> list[tuple[int, epath.Path]]:
    """Newest first. A checkpoint gets its name only when it is complete."""
    named = ((p.name.removesuffix(".npz"), p) for p in (folder / "checkpoints").glob("*"))
    return sorted(((int(name), path) for name, path in named if name.isdigit()), reverse=True)
