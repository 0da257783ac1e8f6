"""The per-round files: metrics, diagnostics and TensorBoard events.

Each log opens at a round and drops what a killed run wrote beyond it.
"""

import io
import json
import time
from collections.abc import Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute
import pyarrow.parquet
from etils import epath

from normfed import federated
from normfed.experiment import workdir

_ROWS_IN_A_FILE = 50_000  # only the last file is in memory and rewritten


class MetricsLog:
    """`metrics.jsonl`. It is rewritten whole, because object stores cannot append."""

    def __init__(self, folder: epath.Path, round: int) -> None:
        self._path = folder / "metrics.jsonl"
        self._lines = self._path.read_bytes().splitlines(True)[:round] if round else []

    def add(self, row: Mapping[str, Any]) -> None:
        self._lines.append(json.dumps(row, allow_nan=False).encode() + b"\n")

    def flush(self) -> None:
        workdir.write(self._path, b"".join(self._lines))


class DiagnosticsLog:
    """`diagnostics/<first round>.parquet`: one row for each round, layer and client."""

    def __init__(
        self, folder: epath.Path, round: int, lemma: Mapping[str, tuple[bool, bool]]
    ) -> None:
        self._folder, self._lemma = folder / "diagnostics", lemma
        self._folder.mkdir(exist_ok=True)
        for path in self._folder.glob("*.parquet"):
            if int(path.stem) > round:
                path.unlink()
        self._first, self._tables = round + 1, []
        if paths := sorted(self._folder.glob("*.parquet")):
            last = pa.parquet.read_table(pa.BufferReader(paths[-1].read_bytes()))
            self._first = int(paths[-1].stem)
            self._tables.append(last.filter(pa.compute.field("round") <= round))

    def add(self, round: int, report: federated.Report) -> None:
        if sum(map(len, self._tables)) >= _ROWS_IN_A_FILE:
            self.flush()
            self._first, self._tables = round, []
        # An empty client did not train, and has nothing to measure.
        for rows in (np.flatnonzero(report.sizes), None):
            if table := self._table(round, report, rows):
                self._tables.append(table)

    def flush(self) -> None:
        if self._tables:
            self._tables = [pa.concat_tables(self._tables, promote_options="default")]
            content = io.BytesIO()
            labels = ["round", "client", "layer", "examples"]
            table = self._tables[0].combine_chunks()
            pa.parquet.write_table(table, content, compression="zstd", use_dictionary=labels)
            workdir.write(self._folder / f"{self._first:08d}.parquet", content.getvalue())

    def _table(self, round: int, report: federated.Report, rows: np.ndarray | None) -> Any:
        """The rows of these clients, or for None those of the server, which have no client."""
        metrics = {
            metric: values
            for metric, values in report.diagnostics.items()
            if (np.ndim(next(iter(values.values()))) == 0) == (rows is None)
        }
        layers = list(dict.fromkeys(layer for values in metrics.values() for layer in values))
        count = 1 if rows is None else len(rows)
        if not layers or not count:
            return None
        flags = np.array([self._lemma.get(layer, (False, False)) for layer in layers])
        columns: dict[str, Any] = {
            "round": np.full(len(layers) * count, round, np.int32),
            "layer": np.repeat(layers, count),
            "scale_invariant": np.repeat(flags[:, 0], count),
            "lemma_applies": np.repeat(flags[:, 1], count),
        }
        if rows is not None:
            columns["client"] = np.tile(report.clients[rows], len(layers)).astype(np.int32)
            columns["examples"] = np.tile(report.sizes[rows], len(layers)).astype(np.int32)
        for metric, values in metrics.items():
            column = np.full((len(layers), count), np.nan, np.float32)
            for i, layer in enumerate(layers):
                if layer in values:
                    column[i] = values[layer] if rows is None else values[layer][rows]
            columns[metric] = column.ravel()
        return pa.table(columns)


class EventsLog:
    """`tensorboard/`. `SummaryWriter` writes from a thread, where a full disk would go unseen."""

    def __init__(self, folder: epath.Path, round: int) -> None:
        from tensorboardX import event_file_writer
        from tensorboardX.proto import event_pb2

        (folder / "tensorboard").mkdir(exist_ok=True)
        prefix = str(folder / "tensorboard" / "events")
        self._writer = event_file_writer.EventsWriter(prefix, f".{round:08d}")
        self._event = event_pb2.Event
        # This tells TensorBoard to forget the later steps of earlier files.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.write_event(self._event(step=round + 1, session_log=start))

    def add(self, round: int, scalars: Mapping[str, float | None]) -> None:
        event = self._event(wall_time=time.time(), step=round)
        for tag, value in scalars.items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        self._writer.write_event(event)

    def flush(self) -> None:
        self._writer.flush()

    def close(self) -> None:
        self._writer.close()
