"""The files of a run. docs/formats.md describes them."""

import contextlib
import dataclasses
import json
import math
import re
import warnings
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from purenet.core import PARTIAL_PATTERN, DamagedFileError, TreeFile, make_folder, write_atomically
from purenet.text import printable

FORMAT_VERSION = 1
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
    def step_losses(self) -> Path:
        return self.path / "step_losses.safetensors"

    @contextlib.contextmanager
    def locked(self) -> Iterator[None]:
        """The system lets go of the lock when its process ends, however that happens."""
        import filelock  # Late: importing purenet loads only jax, numpy and optax.

        lock = filelock.FileLock(self.path / ".lock", timeout=0)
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
            for folder in (self.path, self.path / "checkpoints"):
                for partial in folder.glob(PARTIAL_PATTERN):
                    partial.unlink()
            yield
        finally:
            lock.release()

    def checkpoints(self) -> list[tuple[int, Path]]:
        """With their serial numbers, the newest first. Users' own files do not count."""
        files = (self.path / "checkpoints").glob("*.safetensors")
        found = ((re.fullmatch(r"purenet-(\d+)", file.stem), file) for file in files)
        return sorted(((int(name[1]), file) for name, file in found if name), reverse=True)

    def add_checkpoint(self, content: bytes) -> None:
        """Older ones go only once the new one is on the disk."""
        earlier = self.checkpoints()
        number = earlier[0][0] + 1 if earlier else 1
        write_atomically(self.path / "checkpoints" / f"purenet-{number:06}.safetensors", content)
        for _, old in earlier[_KEPT_CHECKPOINTS - 1 :]:
            old.unlink()

    def whole_checkpoint(self) -> TreeFile | None:
        """The newest one that is not damaged."""
        for _, path in self.checkpoints():
            try:
                file = TreeFile.decode(path.read_bytes(), str(path))
            except DamagedFileError:
                file = None
            except ValueError as error:
                raise RunError(str(error)) from None
            if file is not None and file.notes is not None:
                check_version(path, file.notes)
                return file
            warnings.warn(f"the checkpoint {path} is damaged, and is passed over", stacklevel=2)
        return None

    def set_aside_after(self, whole: TreeFile | None) -> None:
        """Renames the damaged checkpoints, so that they never count among those kept."""
        for _, path in self.checkpoints():
            if whole is not None and str(path) == whole.source:
                break
            path.replace(path.with_suffix(".damaged"))

    def read_manifest(self) -> dict[str, Any]:
        try:
            manifest = json.loads(self.manifest.read_bytes())
        except (FileNotFoundError, NotADirectoryError):
            raise RunError(
                f"{self.path} holds no run, as it has no manifest.json; check the path"
            ) from None
        except ValueError as error:
            raise RunError(
                f"{self.manifest} is damaged ({error}); resuming the run writes it again"
            ) from None
        check_version(self.manifest, manifest)
        return manifest

    def write_manifest(self, manifest: Mapping[str, Any]) -> None:
        """Each top-level list has an entry a line, so that thousands of epochs stay readable."""

        def text(value: Any) -> str:
            if isinstance(value, list) and value:
                return "[\n  " + ",\n  ".join(map(json_line, value)) + "\n]"
            return json.dumps(_finite(value), indent=2)

        parts = (f"{json.dumps(name)}: {text(value)}" for name, value in manifest.items())
        body = ",\n".join(parts).replace("\n", "\n  ")
        write_atomically(self.manifest, f"{{\n  {body}\n}}\n".encode())


def check_version(path: Path, content: Any) -> None:
    if not isinstance(content, dict) or content.get("format") != "purenet run":
        raise RunError(f"{path} does not belong to a purenet run; use another folder")
    if content.get("format_version") != FORMAT_VERSION:
        raise RunError(
            f"{path} has format version {content.get('format_version')}, and this purenet reads "
            f"up to version {FORMAT_VERSION}; upgrade purenet"
        )


def json_line(value: Any) -> str:
    return json.dumps(_finite(value))


def _finite(value: Any) -> Any:
    """Strict JSON has no NaN or infinity, so they become the text that `float` reads."""
    if isinstance(value, dict):
        return {name: _finite(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_finite(inner) for inner in value]
    return json.dumps(value) if isinstance(value, float) and not math.isfinite(value) else value
