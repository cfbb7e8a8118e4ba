"""The files of a run: its manifest, checkpoints and history. docs/formats.md has their formats.

A checkpoint does not hold the history. That is in a journal, which only grows, and each checkpoint
names the start of the journal that is its own. So a record costs the same however many came before.
"""

import codecs
import contextlib
import hashlib
import json
import os
import re
import shutil
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from purenet.core import (
    PARTIAL_PATTERN,
    DamagedFileError,
    TreeFile,
    load,
    make_folder,
    write_atomically,
)
from purenet.runs._released import fill_in_defaults, split_off_history
from purenet.runs._shards import SplitTree, read_whole, remove_shards
from purenet.text import printable

FORMAT_VERSION = 4
_METRICS_VERSION = 1
_KEPT_CHECKPOINTS = 2


class RunError(ValueError):
    """A run's folder is in use, cannot be read, or holds another run than the one asked for."""

    def __str__(self) -> str:
        return printable(super().__str__())  # It names the user's folder.


class Entry(NamedTuple):
    """A line of the journal: a record of the history, and what is kept with it."""

    record: dict[str, Any]
    seconds: float
    losses: dict[str, Any]
    """For each name, its value at each step since the last record."""
    weights_sha256: str | None
    """With frozen weights, it is the trained ones' digest, a hyphen, and the frozen ones'."""

    def line(self) -> bytes:
        losses = {name: np.asarray(values).tolist() for name, values in self.losses.items()}
        return _line(self._asdict() | {"losses": losses}, FORMAT_VERSION)


def joined_losses(entries: list[Entry]) -> dict[str, np.ndarray]:
    names = entries[0].losses if entries else ()
    return {name: np.concatenate([entry.losses[name] for entry in entries]) for name in names}


class Checkpoint(NamedTuple):
    file: TreeFile
    """Its notes have the manifest, without the epochs and the result, and the loop's counters."""
    journal: bytes

    @classmethod
    def of(cls, file: TreeFile, journal: bytes) -> Self | None:
        """None if `journal` does not begin with the file's lines."""
        if _checked_manifest(file.source, file.notes)["format_version"] == 1:
            file, entries = split_off_history(file)
            return cls(file, b"".join(Entry(*fields).line() for fields in entries))
        own = journal[: file.notes["journal"]["bytes"]]
        is_whole = hashlib.sha256(own).hexdigest() == file.notes["journal"]["sha256"]
        return cls(file, own) if is_whole else None

    def entries(self) -> list[Entry]:
        return [
            Entry(_record(line["record"]), line["seconds"], line["losses"], line["weights_sha256"])
            for line in map(json.loads, self.journal.splitlines())
        ]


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

        try:
            make_folder(self.path)
            lock = filelock.FileLock(self.path / name, timeout=0).acquire()
        except filelock.Timeout:
            raise RunError(
                f"another run is writing to {self.path}; wait for its end, or use another folder"
            ) from None
        except OSError as error:
            cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
            raise RunError(f"cannot write to {self.path}: {cause}; use another folder") from None
        with lock:
            yield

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
        return [_record(line) for line in whole_lines(self.metrics)]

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

    def read_frozen(self, manifest: Mapping[str, Any]) -> TreeFile:
        """The frozen weights that a manifest or a checkpoint goes with."""
        with contextlib.suppress(FileNotFoundError, DamagedFileError):
            file = read_whole(self.frozen)
            digest = (file.notes or {}).get("weights_sha256")
            # A manifest that was written just before that file does not know it yet.
            if digest and digest == (manifest.get("frozen") or file.notes)["weights_sha256"]:
                return file
        raise RunError(
            f"{self.frozen}, which holds the run's frozen weights, is missing, damaged or another "
            "run's; copy it again, or resume the run with the weights that it began with"
        )

    def checkpoints(self) -> list[Path]:
        """The newest comes first. Users' own files do not count."""
        files = (self.path / "checkpoints").glob("*.safetensors")
        own = (file for file in files if re.fullmatch(r"purenet-\d+", file.stem))
        return sorted(own, key=_serial_number, reverse=True)

    def whole_checkpoints(self) -> Iterator[TreeFile]:
        """Reads them from the newest on, and warns of each that is damaged."""
        for path in self.checkpoints():
            try:
                file = read_whole(path)
            except DamagedFileError:
                file = None
            except ValueError as error:
                raise RunError(str(error)) from None
            if file is None or file.notes is None:
                _warn(f"the checkpoint {path} is damaged, and is passed over")
            else:
                _checked_manifest(path, file.notes)
                yield file

    def newest_checkpoint(self) -> Checkpoint | None:
        """The newest one that is whole, and whose lines the journal has."""
        lacks_lines = False
        for file in self.whole_checkpoints():
            # Git or an editor may have given the journal other line ends, and a BOM.
            text = self.journal.read_bytes() if self.journal.exists() else b""
            lines = text.removeprefix(codecs.BOM_UTF8).splitlines()
            if found := Checkpoint.of(file, b"".join(line + b"\n" for line in lines)):
                if lacks_lines:
                    _warn(f"{self.journal} has lost its end, so the run goes back a record")
                return found
            lacks_lines = True
        if lacks_lines:
            raise RunError(
                f"{self.journal} is missing or damaged, and the run needs its history; copy it "
                "again, or take the weights out with pn.read_run"
            )
        return None

    def next_checkpoint(self) -> Path:
        number = max(map(_serial_number, self.checkpoints()), default=0) + 1
        return self.path / "checkpoints" / f"purenet-{number:06}.safetensors"

    def add_checkpoint(self, tree: SplitTree, notes: Mapping[str, Any]) -> None:
        """Older ones are deleted only once the new one is on the disk."""
        tree.write(self.next_checkpoint(), notes)
        for old in self.checkpoints()[_KEPT_CHECKPOINTS:]:
            remove_shards(old)
            old.unlink()

    def tidy(self, resumed: Checkpoint | None) -> None:
        """Deletes partial files, and renames the damaged checkpoints after the `resumed` one."""
        for path in self.checkpoints():
            if resumed and str(path) == resumed.file.source:
                break
            path.replace(path.with_suffix(".damaged"))  # So that it never counts as kept.
        for folder in (self.path, self.path / "checkpoints"):
            for partial in folder.glob(PARTIAL_PATTERN):
                if partial.is_dir():  # A killed `models.save` of purenet 0.2 left a folder.
                    shutil.rmtree(partial)
                else:
                    partial.unlink()


class History:
    """Writes the journal, and for those who watch a run, metrics.jsonl and TensorBoard's events."""

    def __init__(self, folder: Folder, journal: bytes, *, tensorboard: bool) -> None:
        """Writes the journal anew, with the lines that a resumed checkpoint has."""
        write_atomically(folder.journal, journal)
        self._folder = folder
        self._size, self._digest = len(journal), hashlib.sha256(journal)
        self._events = _new_events_file(folder.path / "tensorboard") if tensorboard else None

    def add_to_journal(self, entry: Entry) -> None:
        _append(self._folder.journal, line := entry.line())
        self._size += len(line)
        self._digest.update(line)

    def position(self) -> dict[str, Any]:
        """What a checkpoint stores to find and check its lines of the journal."""
        return {"bytes": self._size, "sha256": self._digest.hexdigest()}

    def publish(self, entries: list[Entry], *, anew: bool = False) -> None:
        """A resume publishes the history `anew`, so that no record shows twice."""
        write: Callable[[Path, bytes], None] = write_atomically if anew else _append
        write(self._folder.metrics, b"".join(_line(e.record, _METRICS_VERSION) for e in entries))
        if self._events:
            _add_events(self._events, (_scalar_event(entry.record) for entry in entries))


def _new_events_file(folder: Path) -> Path:
    """It takes the place of the earlier ones, also in a reader that is open."""
    for earlier in folder.glob("events.out.tfevents.*.purenet"):
        earlier.write_bytes(b"")  # A reader whose file has gone never moves on to the next.
    # Readers go by the order of names, which whole seconds would not settle.
    path = folder / f"events.out.tfevents.{time.time_ns()}.purenet"
    # A start makes a reader forget what it has read. The server's passes over the first it meets.
    start = {"session_log": {"status": "START"}}
    _add_events(path, [{"file_version": "brain.Event:2"}, start, start])
    return path


def _scalar_event(record: Mapping[str, Any]) -> dict[str, Any]:
    names = [name for name in record if name != "step" and not isinstance(record[name], list)]
    values = [{"tag": name, "simple_value": record[name]} for name in names]
    return {"step": record["step"], "summary": {"value": values}}


def _add_events(path: Path, events: Iterable[Mapping[str, Any]]) -> None:
    from tensorboard.compat.proto.event_pb2 import Event
    from tensorboard.summary.writer.record_writer import RecordWriter

    path.parent.mkdir(exist_ok=True)  # People clear TensorBoard's folders while a run trains.
    with path.open("ab") as file:
        for fields in events:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())


def _checked_manifest(path: Path | str, manifest: Any) -> dict[str, Any]:
    """Checks a manifest, or a checkpoint's copy of one, and adds what its version lacks."""
    if not isinstance(manifest, dict) or manifest.get("format") != "purenet run":
        raise RunError(f"{path} does not belong to a purenet run; use another folder")
    if manifest.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise RunError(
            f"{path} has format version {manifest.get('format_version')}, and this purenet reads "
            f"up to version {FORMAT_VERSION}; upgrade purenet"
        )
    fill_in_defaults(manifest)
    return manifest


def _serial_number(checkpoint: Path) -> int:
    return int(checkpoint.stem.removeprefix("purenet-"))


def _warn(message: str) -> None:
    warnings.warn(printable(message), stacklevel=3)


def _append(path: Path, lines: bytes) -> None:
    """Returns once the disk has the lines."""
    try:
        with path.open("ab") as file:
            file.write(lines)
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


def _record(line: dict[str, Any]) -> dict[str, Any]:
    """Undoes `_line`: text in a record stands for NaN or infinity."""
    line.pop("format_version", None)
    return {name: float(value) if isinstance(value, str) else value for name, value in line.items()}


def _line(fields: Mapping[str, Any], version: int) -> bytes:
    return (json_text({**fields, "format_version": version}, indent=None) + "\n").encode()


def json_text(value: Any, indent: int | None = 2) -> str:
    """Strict JSON has no NaN or infinity, so they become the text that `float` reads."""
    return json.dumps(json.loads(json.dumps(value), parse_constant=str), indent=indent)
