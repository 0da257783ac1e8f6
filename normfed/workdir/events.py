"""`tensorboard/`: the metrics as TensorBoard events."""

import struct
import time
from collections.abc import Mapping

from etils import epath

from normfed.workdir import files


class EventsLog:
    """Continues the events after `round`, in a new file.

    tensorboardX's own writers will not do. One writes from a thread, where a full disk would go
    unseen, and all reach a bucket through other clients than the rest of the workdir.
    """

    def __init__(self, folder: epath.Path, round: int) -> None:
        from tensorboardX.proto import event_pb2

        (folder / "tensorboard").mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        name = f"events.out.tfevents.{time.time():.6f}.{round:08d}"
        self._path, self._event = folder / "tensorboard" / name, event_pb2.Event
        self._records, self._is_flushed = bytearray(), False
        version = self._event(wall_time=time.time(), file_version="brain.Event:2")
        self._append(version.SerializeToString())
        # This event tells TensorBoard to forget the later steps of earlier files.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._append(self._event(step=round + 1, session_log=start).SerializeToString())

    def add(self, round: int, scalars: Mapping[str, float | None]) -> None:
        event = self._event(wall_time=time.time(), step=round)
        for tag, value in scalars.items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        self._append(event.SerializeToString())

    def flush(self) -> None:
        if self._is_flushed:
            return
        if files.is_remote(self._path):  # An object store cannot append.
            self._path.write_bytes(bytes(self._records))
        else:
            with open(self._path, "ab") as file:
                file.write(self._records)
            self._records.clear()
        self._is_flushed = True

    def _append(self, content: bytes) -> None:
        """A record is the event's length and then the event, each followed by its checksum."""
        from tensorboardX.record_writer import masked_crc32c

        for part in struct.pack("<Q", len(content)), content:
            self._records += part + struct.pack("<I", masked_crc32c(part))
        self._is_flushed = False
