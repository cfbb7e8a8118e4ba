"""The files of a run. docs/formats.md describes them."""

import contextlib
import dataclasses
import json
import math
import os
import re
import shutil
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from purenet.core import PARTIAL_PATTERN, DamagedFileError, load, make_folder, write_atomically
from purenet.runs._shards import Parted, remove_shards, write_tree
from purenet.text import printable

FORMAT_VERSION = 4
_KEPT_CHECKPOINTS = 2


class RunError(ValueError):
    """A run's folder is in use, cannot be read, or holds another run than the one asked for."""

    def __str__(self) -> str:
        return printable(super().__str__())  # It names the user's folder.


@dataclasses.dataclass(frozen=True)
class Folder:
    path: Path

    @property
    def manifest(self) -> Path:
        return self.path / "manifest.json"

    @property
    def metrics(self) -> Path:
        return self.path / "metrics.jsonl"

    @property
    def weights(self) -> Path:
        return self.path / "weights.safetensors"

    @property
    def frozen(self) -> Path:
        return self.path / "frozen.safetensors"

    @property
    def step_losses(self) -> Path:
        return self.path / "step_losses.safetensors"

    @property
    def journal(self) -> Path:
        return self.path / "checkpoints" / "history.jsonl"

    @contextlib.contextmanager
    def locked(self, name: str = ".lock") -> Iterator[None]:
        """The system lets go of the lock when its process ends, however that happens."""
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
        """The steps behind the final weights. Only a run's next end replaces those."""
        if self.weights.exists():
            with contextlib.suppress(FileNotFoundError, DamagedFileError):  # A resume mends these.
                stored = load(self.step_losses)
                return stored.get("steps") or len(stored["step_losses"])
        return None

    def records(self) -> list[dict[str, Any]]:
        """Those of metrics.jsonl."""
        return [as_record(line) for line in whole_lines(self.metrics)]

    def checkpoints(self) -> list[tuple[int, Path]]:
        """With their serial numbers, the newest first. Users' own files do not count."""
        files = (self.path / "checkpoints").glob("*.safetensors")
        found = ((re.fullmatch(r"purenet-(\d+)", file.stem), file) for file in files)
        return sorted(((int(name[1]), file) for name, file in found if name), reverse=True)

    def checkpoint_headers(self) -> bytes:
        """The unchecked text that names the checkpoints' leaves, with the frozen ones."""
        headers = []
        for _, path in self.checkpoints():
            with path.open("rb") as file:
                size = int.from_bytes(file.read(8), "little")
                headers.append(file.read(min(size, path.stat().st_size)))
        return b"".join(headers)

    @property
    def next_checkpoint(self) -> Path:
        number = max((number for number, _ in self.checkpoints()), default=0) + 1
        return self.path / "checkpoints" / f"purenet-{number:06}.safetensors"

    def add_checkpoint(self, parted: Parted, notes: Mapping[str, Any]) -> None:
        """Older ones go only once the new one is on the disk."""
        write_tree(self.next_checkpoint, parted, notes)
        for _, old in self.checkpoints()[_KEPT_CHECKPOINTS:]:
            remove_shards(old)
            old.unlink()

    def tidy(self, whole: str | None) -> None:
        """Renames the checkpoints after the `whole` one, so that they never count as kept."""
        for _, path in self.checkpoints():
            if str(path) == whole:
                break
            path.replace(path.with_suffix(".damaged"))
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
        return upgraded(self.manifest, manifest)

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        """Each top-level list has an entry a line, so that thousands of epochs stay readable."""

        def text(value: Any) -> str:
            if isinstance(value, list) and value:
                return "[\n  " + ",\n  ".join(map(json_line, value)) + "\n]"
            return json_text(value)

        parts = (f"{json.dumps(name)}: {text(value)}" for name, value in manifest.items())
        body = ",\n".join(parts).replace("\n", "\n  ")
        write_atomically(self.manifest, f"{{\n  {body}\n}}\n".encode())


def upgraded(path: Path | str, head: Any) -> dict[str, Any]:
    """A manifest, or a checkpoint's copy of one, with what its version lacks."""
    if not isinstance(head, dict) or head.get("format") != "purenet run":
        raise RunError(f"{path} does not belong to a purenet run; use another folder")
    if head.get("format_version") not in range(1, FORMAT_VERSION + 1):
        raise RunError(
            f"{path} has format version {head.get('format_version')}, and this purenet reads "
            f"up to version {FORMAT_VERSION}; upgrade purenet"
        )
    head["settings"].setdefault("records", "by epoch")
    return head


def append(path: Path, line: bytes) -> None:
    """Returns once the disk has it."""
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


def as_record(line: Mapping[str, Any]) -> dict[str, Any]:
    return {
        name: float(value) if isinstance(value, str) else value
        for name, value in line.items()
        if name != "format_version"
    }


def json_text(value: Any) -> str:
    return json.dumps(map_json(_finite, value), indent=2)


def json_line(value: Any) -> str:
    return json.dumps(map_json(_finite, value))


def map_json(function: Callable[[Any], Any], value: Any) -> Any:
    """Unlike `jax.tree.map`, it keeps the order of the keys."""
    if isinstance(value, dict):
        return {name: map_json(function, inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [map_json(function, inner) for inner in value]
    return function(value)


def _finite(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so they become the text that `float` reads."""
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
