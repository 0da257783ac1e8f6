"""Tells whether the report in a folder is complete and shows the runs as they are now.

A build ends by writing a manifest, with a hash of all that it read from the runs and a hash of each
file that it wrote. The hashes are of the content, because a copy changes a file's time and a quick
rewrite may not.
"""

import hashlib
import json
from collections.abc import Mapping, Sequence

from etils import epath

from normfed.workdir import diagnostics, files, metrics
from normfed.workdir.runs import Run

FILE_NAME = ".report.json"


def hash_runs(runs: Sequence[Run]) -> str:
    """Returns a hash of everything in these runs that a report shows.

    Call it before the runs' metrics and diagnostics are read. If a run writes more in between, the
    report then counts as out of date, whereas the other order would make it count as current.
    """
    contents = {}
    for run in runs:
        logs = [run.folder / metrics.FILE_NAME, *diagnostics.paths(run.folder)]
        hashes = {path.name: _hash_file(path) for path in logs}
        contents[run.name] = [run.record, run.status, run.part, run.partition(), hashes]
    return _hash(json.dumps(contents, sort_keys=True).encode())


def write(folder: epath.Path, runs_hash: str, written: Mapping[str, bytes]) -> None:
    """Records a finished build. `written` has each file's content, by its path below `folder`."""
    hashes = {name: _hash(content) for name, content in written.items()}
    files.write_json(folder / FILE_NAME, {"runs": runs_hash, "files": hashes})


def is_current(folder: epath.Path, runs_hash: str) -> bool:
    """Whether the report was built from runs with this hash, and none of its files has changed."""
    try:
        manifest = files.read_json(folder / FILE_NAME)
    except files.DamagedError:
        return False
    match manifest:
        case {"runs": built_from, "files": dict(hashes)} if built_from == runs_hash:
            return all(_hash_file(folder / name) == expected for name, expected in hashes.items())
    return False


def _hash_file(path: epath.Path) -> str | None:
    try:
        return _hash(path.read_bytes()) if path.exists() else None
    except FileNotFoundError:  # A run that resumes deletes the diagnostics past its checkpoint.
        return None


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
