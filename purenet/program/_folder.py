"""An experiment's folder: one process writes to it, and an earlier run is never overwritten."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path

from purenet.runs import Folder, RunError

RUNS = Path("runs")
RESULT_FILE, CURVES_FILE, REPORT_FILE = "result.json", "curves.png", "report.html"
_LOCK_FILE = ".experiment.lock"  # The run's own lock covers neither loading nor the results.


def run_folders(folder: Path) -> list[Path]:
    """The folder if it holds a run, or else those of its grid's runs."""
    if os.path.isfile(Folder(folder).manifest):
        return [folder]
    return sorted(path.parent for path in folder.glob("*seed-*/manifest.json"))


@contextlib.contextmanager
def claim(chosen: Path | None, stem: Path = RUNS, *, resume: bool, grid: bool) -> Iterator[Path]:
    """A folder known to be writable before training starts. A failed start leaves no empty one."""
    try:
        folder = _new_folder(stem) if chosen is None else chosen.expanduser()
        made = chosen is None or not folder.exists()
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise RunError(
            f"cannot write to {chosen or stem.parent}: {cause}; choose another with --out"
        ) from None
    with contextlib.ExitStack() as stack:
        stack.enter_context(Folder(folder).locked(_LOCK_FILE))
        stack.callback(_remove_if_unused, folder, made)
        _check_free(folder, resume, grid)
        yield folder


def _check_free(folder: Path, resume: bool, grid: bool) -> None:
    elsewhere = "choose another --out, or leave --out off for a new folder under runs/"
    runs, has_checkpoints = run_folders(folder), Folder(folder).checkpoints()
    if grid and (runs == [folder] or has_checkpoints):
        raise RunError(f"{folder} holds a single run, which is never overwritten; {elsewhere}")
    if resume and (runs or has_checkpoints):
        return
    # One run may take the place of another that failed before it had anything to keep.
    if runs not in ([], [folder]) or Folder(folder).holds_work():
        raise RunError(
            f"{folder} holds an earlier run, which is never overwritten; "
            f"add --resume to go on with it, {elsewhere}"
        )
    for name in (RESULT_FILE, CURVES_FILE, REPORT_FILE):
        if (folder / name).exists():
            raise RunError(f"{folder / name} exists, and is never overwritten; {elsewhere}")


def _remove_if_unused(folder: Path, made: bool) -> None:
    if not run_folders(folder):
        with contextlib.suppress(OSError):
            (folder / _LOCK_FILE).unlink()
            if made:
                folder.rmdir()


def _new_folder(stem: Path) -> Path:
    """Makes the first of stem-1, stem-2, ... that is free. Two processes never get the same."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = stem.with_name(f"{stem.name}-{next(numbers)}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder
