"""What a run leaves behind, and how it is read back."""

import dataclasses
import os
from collections.abc import Mapping
from typing import Any

from etils import epath
from ml_collections import ConfigDict

from normfed.errors import InputError
from normfed.experiment.config import as_config
from normfed.federated.adapters.nnx import with_index_keys
from normfed.workdir import files, metrics, models, record


class DivergedError(FloatingPointError):
    """Training met a value that is not finite.

    Attributes:
      round: the round in which it did.
      client: the client's id, which under the natural partition is the one in the user's data; or
        None if it arose on the server.
      checkpoint: the round of the newest checkpoint, or None if there is none.
    """

    def __init__(self, round: int, client: int | str | None, checkpoint: int | None = None) -> None:
        super().__init__(round, client)
        self.round, self.client, self.checkpoint = round, client, checkpoint

    def __str__(self) -> str:
        what = "the server's update" if self.client is None else f"client {self.client}'s training"
        kept = f" The checkpoint of round {self.checkpoint} is kept." if self.checkpoint else ""
        return (
            f"Diverged in round {self.round}: {what} is not finite.{kept} Try a lower learning "
            "rate or client.clip_norm, in another workdir."
        )


@dataclasses.dataclass(frozen=True)
class Result:
    """A finished run.

    Attributes:
      variables: the final model, in the tree that Linen's `init` gives or `nnx.update` takes.
        Variables that the clients keep private appear as their weighted mean, for reporting only.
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
    """Returns the finished run in `workdir`. It does not need the run's plug-ins or own model."""
    folder = files.as_path(workdir)
    return as_result(folder, read_finished(folder))


def read_finished(folder: epath.Path) -> dict[str, Any]:
    """A finished run's content, in a form that can be sent to other processes."""
    found = record.read_record(folder)
    if found is None:
        raise InputError(f"{folder} holds no run: it has no config.json.")
    status = record.read_status(folder)
    if status["state"] != "finished":
        raise InputError(f"The run in {folder} is {status['state']}, so it has no final model.")
    rows = metrics.read_metrics(folder)
    metrics.check_complete(folder, rows, status["round"])
    content = {"config": found["config"], "traits": found["traits"], "metrics": rows}
    return content | models.read(folder, status)


def as_result(folder: epath.Path, content: Mapping[str, Any]) -> Result:
    clients = models.from_bytes(content[models.CLIENTS]) if models.CLIENTS in content else {}
    from_file = with_index_keys if record.Traits(**content["traits"]).is_nnx else dict
    return Result(
        variables=from_file(models.from_bytes(content[models.MODEL])),
        metrics=content["metrics"],
        config=as_config(record.by_dotted_name(content["config"])),
        client_variables={int(client): from_file(own) for client, own in clients.items()},
        workdir=folder,
    )
