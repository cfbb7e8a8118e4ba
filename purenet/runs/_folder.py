"""The files of a run: its manifest, checkpoints and history. docs/formats.md has their formats.

A checkpoint does not hold the history. That is in a journal, which only grows, and each checkpoint
names the start of the journal that is its own. So a record costs the same however many came before.
"""

import codecs
import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import shutil
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np

from purenet.core import (
    PARTIAL_PATTERN,
    DamagedFileError,
    TreeFile,
    load,
    make_folder,
    write_atomically,
)
from purenet.runs import _released
from purenet.runs._shards import SplitTree, has_its_shards, remove_shards, write_tree
from purenet.text import printable

FORMAT_VERSION = 4
_METRICS_VERSION = 1
_KEPT_CHECKPOINTS = 2


class RunError(ValueError):
    """A run's folder is in use, cannot be read, or holds another run than the one asked for."""

    def __str__(self) -> str:
        return printable(super().__str__())  # It names the user's folder.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Entry:
    """A line of the journal: a record of the history, and what is kept with it."""

    record: dict[str, Any]
    seconds: float
    losses: dict[str, Any]
    """For each name, its value at each step since the last record."""
    weights_sha256: str | None = None
    """With frozen weights, it is the trained ones' digest, a hyphen, and the frozen ones'."""

    def line(self) -> bytes:
        losses = {name: np.asarray(values).tolist() for name, values in self.losses.items()}
        return _line({**vars(self), "losses": losses}, FORMAT_VERSION)

    @classmethod
    def of(cls, line: bytes) -> Self:
        fields = json.loads(line)
        del fields["format_version"]
        return cls(**fields | {"record": _as_record(fields["record"])})


def joined_losses(entries: list[Entry]) -> dict[str, np.ndarray]:
    names = entries[0].losses if entries else ()
    return {name: np.concatenate([entry.losses[name] for entry in entries]) for name in names}


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    file: TreeFile
    """Its notes have the manifest, without the epochs and the result, and the loop's counters."""
    journal: bytes

    @property
    def entries(self) -> list[Entry]:
        return [Entry.of(line) for line in self.journal.splitlines()]

    @classmethod
    def of(cls, file: TreeFile, journal: bytes) -> Self | None:
        """None if `journal` does not begin with the file's lines."""
        notes = _checked_manifest(file.source, file.notes)
        if notes["format_version"] == 1:
            file, entries = _released.split_off_history(file)
            return cls(file, b"".join(Entry(**fields).line() for fields in entries))
        own = journal[: notes["journal"]["bytes"]]
        is_whole = hashlib.sha256(own).hexdigest() == notes["journal"]["sha256"]
        return cls(file, own) if is_whole else None


class Folder:
    """The paths in a run's folder, and the ways to read and replace what is there."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.manifest = path / "manifest.json"
        self.metrics = path / "metrics.jsonl"
        self.weights = path / "weights.safetensors"
        self.frozen = path / "frozen.safetensors"
        self.step_losses = path / "step_losses.safetensors"
        self.journal = path / "checkpoints" / "history.jsonl"

    @contextlib.contextmanager
    def locked(self, name: str = ".lock") -> Iterator[None]:
        """The system releases the lock when its process ends, however that happens."""
        import filelock  # Late: importing purenet loads only jax, numpy and optax.

        lock = filelock.FileLock(self.path / name, timeout=0)
        try:
            make_folder(self.path)
            lock.acquire()
        except filelock.Timeout:
            raise RunError(
                f"another run is writing to {self.path}; wait for its end, or use another folder"
            ) from None
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise RunError(f"cannot write to {self.path}: {cause}; use another folder") from None
        try:
            yield
        finally:
            lock.release()

    def holds_work(self) -> bool:
        """A run that ended before its first record or checkpoint has nothing to lose."""
        if self.checkpoints():
            return True
        if self.manifest.exists():
            return bool(self.read_manifest()["epochs"] or self.records()) or self.weights.exists()
        for path in (self.weights, self.frozen, self.metrics, self.step_losses):
            if path.exists():
                raise RunError(f"a run would overwrite {path}; move it, or use another folder")
        return False

    def finished_steps(self) -> int | None:
        """How many steps the final weights have had. They stay until the run ends again."""
        if self.weights.exists():
            with contextlib.suppress(FileNotFoundError, DamagedFileError):  # A resume mends these.
                stored = load(self.step_losses)
                return stored.get("steps") or len(stored["step_losses"])
        return None

    def records(self) -> list[dict[str, Any]]:
        """The history, as metrics.jsonl has it."""
        return [_as_record(line) for line in whole_lines(self.metrics)]

    def checkpoints(self) -> dict[int, Path]:
        """By their serial numbers, the newest first. Users' own files do not count."""
        files = (self.path / "checkpoints").glob("*.safetensors")
        found = ((re.fullmatch(r"purenet-(\d+)", file.stem), file) for file in files)
        return dict(sorted(((int(name[1]), file) for name, file in found if name), reverse=True))

    def newest_checkpoint(self, *, with_history: bool = True) -> Checkpoint | None:
        """The newest one that is whole and, `with_history`, whose lines the journal has."""
        passed_over, lacks_lines, found = [], False, None
        for path in self.checkpoints().values():
            try:
                file = TreeFile.decode(path.read_bytes(), str(path))
            except DamagedFileError:
                file = None
            except ValueError as error:
                raise RunError(str(error)) from None
            if file is None or file.notes is None or not has_its_shards(file):
                passed_over.append(f"the checkpoint {path} is damaged, and is passed over")
                continue
            _checked_manifest(path, file.notes)
            found = Checkpoint.of(file, self._journal()) if with_history else Checkpoint(file, b"")
            if found:
                break
            lacks_lines = True
        if lacks_lines and not found:
            raise RunError(
                f"{self.journal} is missing or damaged, and the run needs its history; copy it "
                "again, or take the weights out with pn.read_run"
            )
        if lacks_lines:
            passed_over.append(f"{self.journal} has lost its end, so the run goes back a record")
        for message in passed_over:
            warnings.warn(printable(message), stacklevel=2)
        return found

    def next_checkpoint(self) -> Path:
        number = max(self.checkpoints(), default=0) + 1
        return self.path / "checkpoints" / f"purenet-{number:06}.safetensors"

    def add_checkpoint(self, tree: SplitTree, notes: Mapping[str, Any]) -> None:
        """Older ones are deleted only once the new one is on the disk."""
        write_tree(self.next_checkpoint(), tree, notes)
        for old in list(self.checkpoints().values())[_KEPT_CHECKPOINTS:]:
            remove_shards(old)
            old.unlink()

    def tidy(self, whole: str | None) -> None:
        """Deletes partial files, and renames the damaged checkpoints after the `whole` one."""
        for path in self.checkpoints().values():
            if str(path) == whole:
                break
            path.replace(path.with_suffix(".damaged"))  # So that it never counts as kept.
        for folder in (self.path, self.path / "checkpoints"):
            for partial in folder.glob(PARTIAL_PATTERN):
                if partial.is_dir():  # A killed `models.save` of purenet 0.2 left a folder.
                    shutil.rmtree(partial)
                else:
                    partial.unlink()

    def read_manifest(self, if_damaged: str = "resuming the run writes it again") -> dict[str, Any]:
        try:
            manifest = json.loads(self.manifest.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise RunError(
                f"{self.path} holds no run, as it has no manifest.json; check the path"
            ) from None
        except ValueError as error:
            raise RunError(f"{self.manifest} is damaged ({error}); {if_damaged}") from None
        return _checked_manifest(self.manifest, manifest)

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        """Each top-level list has an entry a line, so that thousands of epochs stay readable."""

        def text(value: Any) -> str:
            if isinstance(value, list) and value:
                return "[\n  " + ",\n  ".join(json_text(entry, None) for entry in value) + "\n]"
            return json_text(value)

        parts = (f"{json.dumps(name)}: {text(value)}" for name, value in manifest.items())
        body = ",\n".join(parts).replace("\n", "\n  ")
        write_atomically(self.manifest, f"{{\n  {body}\n}}\n".encode())

    def _journal(self) -> bytes:
        """Undoes what Git or an editor does to a text file: other line ends, and a BOM."""
        content = self.journal.read_bytes() if self.journal.exists() else b""
        return b"".join(line + b"\n" for line in content.removeprefix(codecs.BOM_UTF8).splitlines())


class Journal:
    """Writes the journal anew with `content`, and then appends to it."""

    def __init__(self, path: Path, content: bytes) -> None:
        write_atomically(path, content)
        self._path, self._size, self._digest = path, len(content), hashlib.sha256(content)

    def add(self, entry: Entry) -> None:
        _append(self._path, line := entry.line())
        self._size += len(line)
        self._digest.update(line)

    def position(self) -> dict[str, Any]:
        """What a checkpoint stores to find and check its lines."""
        return {"bytes": self._size, "sha256": self._digest.hexdigest()}


class MetricsLog:
    """The records for those who watch a run: metrics.jsonl, and TensorBoard's events."""

    def __init__(self, folder: Folder, *, tensorboard: bool) -> None:
        self._path = folder.metrics
        self._events = _open_events(folder.path / "tensorboard") if tensorboard else None

    def start(self, records: Sequence[Mapping[str, Any]]) -> None:
        """Writes the history anew, so that a resumed run shows no record twice."""
        write_atomically(self._path, b"".join(_line(r, _METRICS_VERSION) for r in records))
        self._add_events(records)

    def add(self, record: Mapping[str, Any]) -> None:
        _append(self._path, _line(record, _METRICS_VERSION))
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
            for name, value in record.items():
                if name != "step" and not isinstance(value, list):
                    event.summary.value.add(tag=name, simple_value=value)
            self._events.write(event.SerializeToString())
        self._events.flush()


def _open_events(folder: Path) -> Any:
    """A new file of events, which takes the place of the earlier ones in an open reader too."""
    from tensorboard.compat.proto.event_pb2 import Event, SessionLog
    from tensorboard.summary.writer.record_writer import RecordWriter

    folder.mkdir(exist_ok=True)
    for earlier in folder.glob("events.out.tfevents.*.purenet"):
        earlier.write_bytes(b"")  # A reader whose file has gone never moves on to the next.
    # Readers go by the order of names, which whole seconds would not settle.
    path = folder / f"events.out.tfevents.{time.time_ns()}.purenet"
    events = RecordWriter(path.open("wb"))
    # A start makes a reader forget what it has read. The server's passes over the first it meets.
    start = Event(wall_time=time.time(), session_log=SessionLog(status=SessionLog.START))
    for event in (Event(wall_time=time.time(), file_version="brain.Event:2"), start, start):
        events.write(event.SerializeToString())
    return events


def _checked_manifest(path: Path | str, manifest: Any) -> dict[str, Any]:
    """A manifest, or a checkpoint's copy of one, with what its version lacks."""
    if not isinstance(manifest, dict) or manifest.get("format") != "purenet run":
        raise RunError(f"{path} does not belong to a purenet run; use another folder")
    if manifest.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise RunError(
            f"{path} has format version {manifest.get('format_version')}, and this purenet reads "
            f"up to version {FORMAT_VERSION}; upgrade purenet"
        )
    _released.fill_in_defaults(manifest)
    return manifest


def _append(path: Path, line: bytes) -> None:
    """Returns once the disk has the line."""
    try:
        with path.open("ab") as file:
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None


def whole_lines(path: Path) -> list[dict[str, Any]]:
    """The objects in a file of JSON Lines, up to one that is being written or was cut."""
    lines = []
    with contextlib.suppress(FileNotFoundError, ValueError, TypeError):
        for line in path.read_bytes().splitlines():
            lines.append(dict(json.loads(line)))
    return lines


def _as_record(line: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: float(value) if isinstance(value, str) else value
        for name, value in line.items()
        if name != "format_version"
    }


def _line(fields: Mapping[str, Any], version: int) -> bytes:
    return (json_text({**fields, "format_version": version}, None) + "\n").encode()


def json_text(value: Any, indent: int | None = 2) -> str:
    return json.dumps(_strict(value), indent=indent)


def _strict(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so they become the text that `float` reads."""
    if isinstance(value, dict):  # `jax.tree.map` would sort the keys.
        return {name: _strict(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_strict(inner) for inner in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
