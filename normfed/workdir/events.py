"""`tensorboard/`: the metrics as TensorBoard events."""

import time
from collections.abc import Mapping

from etils import epath

from normfed.workdir import buckets


class EventsLog:
    """Continues the events after `round`.

    It does without `SummaryWriter`, which writes from a thread, where a full disk would go unseen.
    """

    def __init__(self, folder: epath.Path, round: int) -> None:
        from tensorboardX import event_file_writer
        from tensorboardX.proto import event_pb2

        (folder / "tensorboard").mkdir(exist_ok=True)
        prefix = str(folder / "tensorboard" / "events")
        self._folder = folder
        with buckets.os_errors(folder):  # tensorboardX has its own client for a bucket.
            self._writer = event_file_writer.EventsWriter(prefix, f".{round:08d}")
        self._event = event_pb2.Event
        # This event tells TensorBoard to forget the later steps of earlier files.
        start = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        self._writer.write_event(self._event(step=round + 1, session_log=start))

    def add(self, round: int, scalars: Mapping[str, float | None]) -> None:
        event = self._event(wall_time=time.time(), step=round)
        for tag, value in scalars.items():
            if value is not None:
                event.summary.value.add(tag=tag, simple_value=value)
        self._writer.write_event(event)

    def flush(self) -> None:
        with buckets.os_errors(self._folder):
            self._writer.flush()

    def close(self) -> None:
        with buckets.os_errors(self._folder):
            self._writer.close()
