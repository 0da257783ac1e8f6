"""`client_scores.json`: how each client does on its own test data, after the run's last round.

round     that round
columns   by name, a list with an entry for each client: the `LABELS`, and then each score, which
          is null where it is not defined
"""

import math
from collections.abc import Mapping, Sequence

import pandas as pd
from etils import epath

from normfed.workdir import files

FILE_NAME = "client_scores.json"
LABELS = {"client": object, "examples": int, "train_examples": int, "unseen": bool}

Columns = Mapping[str, Sequence[float | str]]


def write(folder: epath.Path, round: int, columns: Columns) -> None:
    def as_json(value: float | str) -> float | str | None:
        return value if not isinstance(value, float) or math.isfinite(value) else None

    content = {name: list(map(as_json, values)) for name, values in columns.items()}
    files.write_json(folder / FILE_NAME, {"round": round, "columns": content}, indent=None)


def read(folder: epath.Path) -> pd.DataFrame | None:
    """A row for each client, or None if the run has no such file."""
    path = folder / FILE_NAME
    try:
        if (content := files.read_json(path)) is None:
            return None
        table = pd.DataFrame(content["columns"], dtype=object)
        table = table.astype(dict.fromkeys(table, float) | LABELS)
        return table.assign(round=int(content["round"]))
    except (KeyError, TypeError, ValueError) as error:
        raise files.DamagedError(path, "it is no table of scores", files.RELAUNCH) from error
