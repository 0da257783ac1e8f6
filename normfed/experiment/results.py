"""What a run leaves behind, and how it is read back."""

import dataclasses
import json
import os
from typing import Any

from etils import epath
from flax import serialization
from ml_collections import ConfigDict

from normfed.errors import InputError
from normfed.experiment import workdir as workdirs
from normfed.experiment.config import resolve


class DivergedError(FloatingPointError):
    """Training met a value that is not finite. `client` is None if it arose on the server."""

    def __init__(self, round: int, client: int | None) -> None:
        super().__init__(round, client)
        self.round, self.client = round, client

    def __str__(self) -> str:
        what = "the server's update" if self.client is None else f"client {self.client}'s training"
        return (
            f"Diverged in round {self.round}: {what} is not finite. The last checkpoint is kept. "
            "Try a lower learning rate, or client.clip_norm."
        )


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run.

    Attributes:
      variables: the final model, in the tree that `model.init` gives. Under `local` and `fedbn`
        the clients' own variables appear as their weighted mean, for reporting only.
      metrics: the rows of `metrics.jsonl`, one for each round.
      config: the resolved config.
      client_variables: by client id, the part of the variables that the client kept.
      workdir: the run's folder. `report.load_diagnostics` reads its diagnostics.
    """

    variables: dict[str, Any] = dataclasses.field(repr=False)
    metrics: list[dict[str, Any]] = dataclasses.field(repr=False)
    config: ConfigDict = dataclasses.field(repr=False)
    client_variables: dict[int, dict[str, Any]] = dataclasses.field(repr=False)
    workdir: epath.Path


def load(workdir: str | os.PathLike) -> Result:
    """Returns the finished run in `workdir`."""
    folder = workdirs.as_path(workdir)
    return as_result(folder, read_files(folder))


def read_files(folder: epath.Path) -> dict[str, bytes]:
    if workdirs.read_record(folder) is None:
        raise InputError(f"{folder} holds no run: it has no config.json.")
    state = workdirs.read_status(folder)["state"]
    if state != "finished":
        raise InputError(f"The run in {folder} is {state}, so it has no final model.")
    names = "config.json", "metrics.jsonl", "model.msgpack", "clients.msgpack"
    return {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}


def as_result(folder: epath.Path, files: dict[str, bytes]) -> Result:
    kept = files.get("clients.msgpack")
    clients = serialization.msgpack_restore(kept) if kept else {}
    return Result(
        variables=serialization.msgpack_restore(files["model.msgpack"]),
        metrics=[json.loads(line) for line in files["metrics.jsonl"].splitlines()],
        config=resolve(json.loads(files["config.json"])["config"]),
        client_variables={int(client): own for client, own in clients.items()},
        workdir=folder,
    )
