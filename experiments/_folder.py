"""A run's folder: one process writes to it, and an earlier run in it is never overwritten."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

import filelock

from experiments._command import UsageError

RUNS = Path("runs")
MANIFEST_FILE, WEIGHTS_FILE = "manifest.json", "weights.safetensors"
RESULT_FILE, CURVES_FILE, REPORT_FILE = "result.json", "curves.png", "report.html"
_LOCK_FILE = ".experiment.lock"  # fit's own lock covers neither loading nor the results.


def manifests(folder: Path) -> list[Path]:
    """That of the run in the folder, or else those of its seeds' runs."""
    own = folder / MANIFEST_FILE
    return [own] if os.path.isfile(own) else sorted(folder.glob(f"seed-*/{MANIFEST_FILE}"))


def has_checkpoints(folder: Path) -> bool:
    return any(folder.glob("checkpoints/*.safetensors"))


@contextlib.contextmanager
def claim(
    chosen: Path | None, default: Path, *, resuming: bool, seeds: bool = False
) -> Iterator[Path]:
    """A folder known to be writable before training starts. A failed start leaves no empty one."""
    try:
        if chosen is None:
            folder, made = _new_folder(default), True
        else:
            folder = chosen.expanduser()
            made = not folder.exists()
            folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise UsageError(
            f"cannot write to the folder {chosen or default.parent}: {cause}; "
            "choose another with --out"
        ) from None

    lock = filelock.FileLock(folder / _LOCK_FILE)
    try:
        lock.acquire(blocking=False)
    except filelock.Timeout:
        raise UsageError(
            f"another process is writing to {folder}; wait for it, or choose another --out"
        ) from None
    try:
        if not (resuming and (manifests(folder) or has_checkpoints(folder))):
            _check_free(folder, seeds)
        yield folder
    finally:
        if unused := not manifests(folder):
            with contextlib.suppress(OSError):
                (folder / _LOCK_FILE).unlink()
        lock.release()
        if made and unused:
            with contextlib.suppress(OSError):
                folder.rmdir()


def write(path: Path, content: bytes) -> None:
    """A crash or a full disk leaves the old file or the new one. The folder must be claimed."""
    partial = path.with_name(f".{path.name}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def _check_free(folder: Path, seeds: bool) -> None:
    elsewhere = "choose another --out, or leave --out off for a new folder under runs/"
    # One run may take the place of another that failed before it had anything to keep.
    replaceable = [] if seeds else [folder / MANIFEST_FILE]
    if has_checkpoints(folder) or manifests(folder) not in ([], replaceable):
        raise UsageError(
            f"{folder} holds an earlier run, which is never overwritten; "
            f"add --resume to go on with it, {elsewhere}"
        )
    for name in (RESULT_FILE, CURVES_FILE, REPORT_FILE, WEIGHTS_FILE):
        if (folder / name).exists():
            raise UsageError(
                f"{folder / name} is from an earlier run, which is never overwritten; {elsewhere}"
            )


def _new_folder(stem: Path) -> Path:
    """Makes the first of stem-1, stem-2, ... that is free. Two processes never get the same."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = stem.with_name(f"{stem.name}-{next(numbers)}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder
