"""The scores of each epoch, written as they come: as JSON Lines, and for TensorBoard."""

import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from purenet._files import write_atomically
from purenet.train.runs._folder import FORMAT_VERSION, Folder, json_line

_EVENTS_SUFFIX = ".purenet"


class Scores:
    """Starts anew from `history`, so that a resumed run shows no epoch twice."""

    def __init__(
        self, folder: Folder, history: Sequence[Mapping[str, Any]], *, tensorboard: bool
    ) -> None:
        self._path = folder.metrics
        write_atomically(self._path, b"".join(map(_line, history)))
        self._events = _open_events(folder.path / "tensorboard") if tensorboard else None
        self._add_events(history)

    def add(self, record: Mapping[str, Any]) -> None:
        with self._path.open("ab") as file:
            file.write(_line(record))
        self._add_events([record])

    def close(self) -> None:
        if self._events is not None:
            self._events.close()

    def _add_events(self, records: Sequence[Mapping[str, Any]]) -> None:
        if self._events is None:
            return
        from tensorboard.compat.proto import event_pb2

        for record in records:
            event = event_pb2.Event(wall_time=time.time(), step=record["step"])
            for name in [name for name in record if name != "step"]:
                event.summary.value.add(tag=name, simple_value=record[name])
            self._events.add_event(event)
        self._events.flush()


def _line(record: Mapping[str, Any]) -> bytes:
    return (json_line({**record, "format_version": FORMAT_VERSION}) + "\n").encode()


def _open_events(folder: Path) -> Any:
    from tensorboard.summary.writer.event_file_writer import EventFileWriter

    for earlier in folder.glob(f"events.out.tfevents.*{_EVENTS_SUFFIX}"):
        earlier.unlink()
    return EventFileWriter(str(folder), filename_suffix=_EVENTS_SUFFIX)
