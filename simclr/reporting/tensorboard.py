"""TensorBoard events. Unlike torch's writer, this has no thread to die of a full disk unheard."""

import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event, SessionLog
from tensorboard.summary.writer.record_writer import RecordWriter


class TensorBoard:
    def __init__(self, folder: Path, first_new_step: int) -> None:
        folder.mkdir(exist_ok=True)
        # TensorBoard reads the files in the order of their names.
        path = folder / f"events.out.tfevents.{time.time():.6f}"
        self._records = RecordWriter(open(path, "wb"))  # noqa: SIM115
        self._add(Event(file_version="brain.Event:2"))
        # Tells it to drop what earlier files hold from this step on.
        self._add(Event(step=first_new_step, session_log=SessionLog(status=SessionLog.START)))

    def write(self, step: int, values: Mapping[str, float]) -> None:
        event = Event(step=step)
        for name, value in values.items():
            event.summary.value.add(tag=name, simple_value=value)
        self._add(event)

    def close(self) -> None:
        self._records.close()

    def _add(self, event: Any) -> None:
        event.wall_time = time.time()
        self._records.write(event.SerializeToString())
        self._records.flush()
