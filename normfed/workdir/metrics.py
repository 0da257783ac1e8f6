"""`metrics.jsonl`: one JSON object for each round, in order."""

import json
from collections.abc import Sequence

from etils import epath

from normfed.workdir import files

FILE_NAME = "metrics.jsonl"

Row = dict[str, float | None]  # None stands for a value that is not finite.


def read_metrics(folder: epath.Path) -> list[Row]:
    """Every row; none if the file is missing."""
    path = folder / FILE_NAME
    try:
        return [json.loads(line) for line in _lines(path)]
    except ValueError as error:
        raise files.DamagedError(path, "a line is not whole JSON", files.RELAUNCH) from error


def read_intact_metrics(folder: epath.Path) -> list[Row]:
    """The rows of rounds 1, 2, 3 and so on, up to the first that is missing or damaged."""
    rows: list[Row] = []
    for line in _lines(folder / FILE_NAME):
        try:
            row = json.loads(line)
        except ValueError:
            break
        if not isinstance(row, dict) or row.get("round") != len(rows) + 1:
            break
        rows.append(row)
    return rows


def check_complete(folder: epath.Path, rows: Sequence[Row], rounds: int) -> None:
    """Raises if a run that finished after `rounds` rounds has lost some of their rows."""
    if len(rows) < rounds:
        cause = f"it has {len(rows)} of the run's {rounds} rounds"
        raise files.DamagedError(folder / FILE_NAME, cause, files.RELAUNCH)


class MetricsLog:
    """Continues the file after `rows`. It is rewritten whole, as object stores cannot append."""

    def __init__(self, folder: epath.Path, rows: Sequence[Row]) -> None:
        self._path = folder / FILE_NAME
        self._lines: list[str] = []
        self.rows: list[Row] = []
        for row in rows:
            self.add(row)

    def add(self, row: Row) -> None:
        self._lines.append(json.dumps(row, allow_nan=False) + "\n")
        self.rows.append(row)

    def flush(self) -> None:
        files.write(self._path, "".join(self._lines))


def _lines(path: epath.Path) -> list[bytes]:
    return list(filter(None, path.read_bytes().splitlines())) if path.exists() else []
