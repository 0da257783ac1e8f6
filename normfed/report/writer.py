"""Builds the report from workdirs, writes its files, and knows when they are out of date.

A build ends by writing a manifest, with a hash of all that it read from the runs and a hash of each
file that it wrote. The hashes are of the content, because a copy changes a file's time and a quick
rewrite may not.
"""

import hashlib
import json
import re
import textwrap
from collections.abc import Sequence

import pandas as pd
from absl import logging
from etils import epath

from normfed.report import clients, findings, scores, tables
from normfed.report.loading import with_diagnostics
from normfed.workdir import client_scores, diagnostics, files, metrics
from normfed.workdir.runs import Run, Workdirs, find_runs

_MANIFEST = ".report.json"


def build(
    workdirs: Workdirs,
    out: files.PathLike,
    *,
    target: float | None = None,
    baseline: str | None = None,
) -> None:
    """Writes `report.html`, `table.csv`, `table.tex` and `figures/` in the folder `out`.

    Args:
      workdirs: runs, or folders with runs anywhere below them. The runs may still be training.
      out: the folder to write in. It may be a `gs://` path, and so may the workdirs.
      target: the score on the test set for the table's rounds to reach it; an accuracy as a
        fraction. By default it is a tenth worse than the best score.
      baseline: the method that leads are measured from, by its name in the table. By default it is
        the one that the launch named, or else the first.

    Raises:
      InputError: if a workdir holds no run, or a run's file is damaged.
    """
    found = find_runs(workdirs)
    runs_hash = _hash_runs(found)
    _write(files.as_path(out), with_diagnostics(scores.tidy(found, target, baseline)), runs_hash)


def update(folder: files.PathLike) -> None:
    """Builds the report on the runs in `folder`, unless the one there is complete and current."""
    root = files.as_path(folder)
    found = find_runs(root)
    if not _is_current(root, runs_hash := _hash_runs(found)):
        logging.info("Writing the report.")
        _remove_report(root)  # It is out of date even if the build fails.
        _write(root, with_diagnostics(scores.tidy(found)), runs_hash)


def format_table(
    workdirs: Workdirs, *, target: float | None = None, baseline: str | None = None
) -> str:
    """Returns the report's tables as text for a terminal. The arguments are those of `build`."""
    runs = scores.tidy(find_runs(workdirs), target, baseline)
    return "\n\n".join(map(tables.as_text, scores.sections(runs)))


def format_summary(
    workdirs: Workdirs, *, target: float | None = None, baseline: str | None = None
) -> str:
    """Like `format_table`, and adds the sentences that the report opens with."""
    paragraphs = []
    for runs in scores.sections(scores.tidy(find_runs(workdirs), target, baseline)):
        # The sentences come last, where a terminal leaves them in view.
        paragraphs += [tables.as_text(runs), *clients.as_text(runs)]
        paragraphs += [textwrap.fill(line, 100) for line in findings.headlines(runs)]
        for text, _, command in findings.find(with_diagnostics(runs)):
            paragraphs.append(textwrap.fill(text, 100) + f"\n    {command}" * bool(command))
    return "\n\n".join(paragraphs)


def _write(folder: epath.Path, runs: pd.DataFrame, runs_hash: str) -> None:
    from normfed.report import page  # matplotlib is slow to import, and the tables do not need it.

    # The input has now been checked. If the build is killed from here on, no old file may remain
    # beside the new ones. The page is written after the other files, and the manifest after it.
    _remove_report(folder)
    contents = page.render(runs)
    for name, content in contents.items():
        files.write(folder / name, content)
    hashes = {name: _hash(content) for name, content in contents.items()}
    files.write_json(folder / _MANIFEST, {"runs": runs_hash, "files": hashes})


def _remove_report(folder: epath.Path) -> None:
    """Deletes every file that a report can have, and none of the user's own."""
    from normfed.report import figures

    for name in "report.html", _MANIFEST, "table.csv", "table.tex":
        (folder / name).unlink(missing_ok=True)
    for path in list((folder / "figures").glob("*")):
        if re.fullmatch(rf"({'|'.join(figures.NAMES)})(-section\d+)?\.(png|pdf)", path.name):
            path.unlink(missing_ok=True)


def _is_current(folder: epath.Path, runs_hash: str) -> bool:
    """Whether the report was built from runs with this hash, and none of its files has changed."""
    try:
        manifest = files.read_json(folder / _MANIFEST)
    except files.DamagedError:
        return False
    match manifest:
        case {"runs": built_from, "files": dict(hashes)} if built_from == runs_hash:
            return all(_hash_file(folder / name) == expected for name, expected in hashes.items())
    return False


def _hash_runs(runs: Sequence[Run]) -> str:
    """Returns a hash of everything in these runs that a report shows.

    Call it before the runs' metrics and diagnostics are read. If a run writes more in between, the
    report then counts as out of date, whereas the other order would make it count as current.
    """
    contents = {}
    for run in runs:
        logs = [run.folder / each.FILE_NAME for each in (metrics, client_scores)]
        logs += diagnostics.paths(run.folder)
        hashes = {path.name: _hash_file(path) for path in logs}
        contents[run.name] = [run.record, run.status, run.part, run.partition(), hashes]
    return _hash(json.dumps(contents, sort_keys=True).encode())


def _hash_file(path: epath.Path) -> str | None:
    try:
        return _hash(path.read_bytes()) if path.exists() else None
    except FileNotFoundError:  # A run that resumes deletes the diagnostics past its checkpoint.
        return None


def _hash(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()
