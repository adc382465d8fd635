"""TensorBoard's files. They are written in the caller's thread, so that a failure reaches the caller."""

import os
import time
from contextlib import suppress
from pathlib import Path
from typing import Any

from rlloop.run.files import writing

PATTERN = "events.out.tfevents.*"


class Events:
    def __init__(self, folder: Path, purge: bool = False) -> None:
        """With `purge`, a TensorBoard that is watching forgets the folder's earlier events."""
        from tensorboard.compat.proto.event_pb2 import Event, SessionLog  # slow, and a controller needs none of it
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._event, now = Event, time.time_ns()
        # TensorBoard reads files in the order of their names, so the whole time comes before the process.
        self.path = folder / PATTERN.replace("*", f"{now // 10**9}.rlloop.{now}.{os.getpid()}")
        with writing(self.path):
            self._file = self.path.open("xb")
        self._records = RecordWriter(self._file)
        self._add(Event(wall_time=time.time(), file_version="brain.Event:2"))
        if purge:
            self._add(Event(wall_time=time.time(), step=0, session_log=SessionLog(status=SessionLog.START)))

    @property
    def size(self) -> int:
        return self._file.tell()

    def add(self, summary: Any, step: int = 0, when: float | None = None) -> None:
        self._add(self._event(wall_time=when or time.time(), step=step, summary=summary))

    def close(self) -> None:
        with suppress(OSError):  # only what `add` has already reported is left to write
            self._file.close()

    def _add(self, event: Any) -> None:
        with writing(self.path):
            self._records.write(event.SerializeToString())
            self._file.flush()
