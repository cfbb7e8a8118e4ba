"""An experiment's folders: claiming one to write to, and finding a run to resume or replay.

One process writes to a folder at a time, and an earlier run is never overwritten.
"""

import contextlib
import dataclasses
import itertools
import math
import os
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from purenet import kernels
from purenet.program._command import Command, UsageError
from purenet.program._settings import Setting, flag
from purenet.runs import Folder, RunError, read_run
from purenet.text import as_text, printable

RUNS = Path("runs")
RESULT_FILE, CURVES_FILE, REPORT_FILE = "result.json", "curves.png", "report.html"
_LOCK_FILE = ".experiment.lock"  # The run's own lock covers neither loading nor the results.

FORMAT_VERSION = 1
"""The version of the notes that an experiment keeps in a run's manifest."""
NOTES = {"format_version", "experiment", "flags"}
"""The keys that those notes always have."""
RUN_FLAGS = {"seed", "seeds", "kernels", "tensorboard"}
"""The notes' flags that are not settings."""
LENGTHS = ("epochs", "steps")
"""The settings that a resume may make larger."""

Given = Mapping[str, list[Any]]
"""The values of each flag that was given, in their stored form."""


def run_folders(folder: Path) -> list[Path]:
    """Returns the folder if it holds a run, or else the folders of its grid's runs."""
    if os.path.isfile(Folder(folder).manifest):
        return [folder]
    return sorted(path.parent for path in folder.glob("*seed-*/manifest.json"))


def settings_in(notes: Mapping[str, Any]) -> dict[str, Any]:
    """A study whose settings have a name of `RUN_FLAGS` keeps them apart; purenet 0.2 did not."""
    others = RUN_FLAGS - set(notes.get("grid", ()))
    own = {name: value for name, value in notes["flags"].items() if name not in others}
    return dict(notes.get("study_settings", own))


@contextlib.contextmanager
def claim(chosen: Path | None, stem: Path = RUNS, *, resume: bool, grid: bool) -> Iterator[Path]:
    """Locks a folder that is known to be writable. A failed start leaves no empty one behind."""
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
    with Folder(folder).locked(_LOCK_FILE):
        try:
            _check_free(folder, resume, grid)
            yield folder
        finally:
            with contextlib.suppress(OSError):
                if not run_folders(folder):
                    (folder / _LOCK_FILE).unlink()
                    if made:
                        folder.rmdir()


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


def _new_folder(stem: Path) -> Path:
    """Makes the first of stem-1, stem-2, ... that is free. Two processes never get the same."""
    stem.parent.mkdir(parents=True, exist_ok=True)
    numbers = itertools.count(1)
    while True:
        folder = stem.with_name(f"{stem.name}-{next(numbers)}")
        with contextlib.suppress(FileExistsError):
            folder.mkdir()
            return folder


@dataclasses.dataclass(frozen=True, kw_only=True)
class StoredRun:
    """An experiment's run, or the runs of its grid."""

    folder: Path
    run_folders: list[Path]
    finished: bool
    notes: dict[str, Any]
    flags: dict[str, Any]
    grid: dict[str, list[Any]]
    """The values of each axis, with the seeds under "seed". It is empty for a single run."""
    choices: kernels.Choices

    @property
    def experiment(self) -> str:
        return self.notes["experiment"]


def find_run(folder: Path) -> StoredRun | None:
    """Reads what an experiment has left in the folder, or returns None."""
    if not (folders := run_folders(folder)):
        return None
    manifests = [_manifest(Folder(path)) for path in folders]
    # A grid that was made larger or longer may have stopped before all of its runs knew.
    notes = max((manifest["notes"] for manifest in manifests), key=_extent)
    flags, grid = dict(notes["flags"]), _grid(notes)
    if folders == [folder] and grid:  # One run of a grid stands for itself.
        flags, grid = flags | {"seeds": None, "seed": manifests[0]["settings"]["seed"]}, {}
    lengths = {name: flags.get(name) for name in LENGTHS if name not in grid}
    done = [
        manifest
        for manifest in manifests
        if manifest["result"]
        and all(manifest["notes"]["flags"].get(n) == lengths[n] for n in lengths)
    ]
    choices = {(c["op"], c["target"]): kernels.Choice(**c) for m in manifests for c in m["kernels"]}
    return StoredRun(
        folder=folder,
        run_folders=folders,
        finished=len(done) >= _size(grid),
        notes=notes,
        flags=flags,
        grid=grid,
        choices=kernels.Choices(tuple(choices.values())),
    )


def find_finished(folder: Path) -> StoredRun:
    """Reads a run as it last finished. If it was extended since, the flags have its old length."""
    if (earlier := find_run(folder)) is None:
        cause = "it has no manifest.json" if os.path.exists(folder) else "there is no such folder"
        raise UsageError(f"{folder} is not a run: {cause}; name a folder such as those under runs/")
    if earlier.finished:
        return earlier
    length = "steps" if earlier.flags.get("steps") else "epochs"
    ends = [
        Folder(path).finished_steps() and getattr(read_run(path), f"finished_{length}")
        for path in earlier.run_folders
    ]
    if not ends[0] or ends != ends[:1] * _size(earlier.grid):
        done = [path for path, end in zip(earlier.run_folders, ends, strict=True) if end]
        raise UsageError(
            f"the run in {folder} is not finished"
            + (f", though {done[0]} is, and can be named alone" if done else "")
            + f"; to finish it: {resume_command(folder, earlier.experiment)}"
        )
    return dataclasses.replace(earlier, flags=earlier.flags | {length: ends[0]})


def check_flags(
    earlier: StoredRun, given: Given, settings: Mapping[str, Setting], resume: bool
) -> None:
    """Refuses flags that contradict the run. Its data may have moved, or need another flag."""
    command = Command.running()
    if earlier.experiment != command.name:
        other = earlier.experiment
        raise UsageError(f"{earlier.folder} is a run of {other}; use {command.named(other)}")
    loose = [
        name for name, setting in settings.items() if setting.on_resume and name not in earlier.grid
    ]
    conflicts = _conflicts(earlier, given, resume)
    if names := [name for name in conflicts if name not in loose or len(given[name]) > 1]:
        had = (_words(name, earlier.grid.get(name) or [earlier.flags.get(name)]) for name in names)
        raise UsageError(
            f"the run in {earlier.folder} had {' and '.join(had)}; leave off "
            f"{' and '.join(_flag(name, given[name]) for name in names)}, or start a new run"
        )


def find_newest(given: Given, settings: Mapping[str, Setting]) -> StoredRun | None:
    """Returns this program's newest run under runs/ that can go on with the given flags."""
    written = {
        folder: max(file.stat().st_mtime_ns for path in paths for file in path.glob("m*.json*"))
        for folder in RUNS.glob("*/")
        if (paths := run_folders(folder))
    }
    free = {name for name, setting in settings.items() if setting.on_resume == "free"}
    name = Command.running().name
    for folder in sorted(written, key=written.__getitem__, reverse=True):
        with contextlib.suppress(RunError):  # runs/ may hold other programs' runs.
            earlier = find_run(folder)
            if not earlier or earlier.experiment != name or earlier.notes["replay_of"]:
                continue
            if free >= set(_conflicts(earlier, given, resume=True)):
                return earlier
    return None


def resume_command(folder: Path, name: str | None = None) -> str:
    command, path = Command.running(), str(folder.absolute() if str(folder)[0] == "-" else folder)
    return f"{command.named(name or command.name)} --resume --out {shlex.quote(path)}"


def _conflicts(earlier: StoredRun, given: Given, resume: bool) -> list[str]:
    def suits(name: str, values: list[Any]) -> bool:
        if (had := earlier.grid.get(name)) is not None:
            return all(value in values for value in had) and (resume or len(had) == len(values))
        is_free = name == "tensorboard" or (resume and name in LENGTHS)
        return len(values) == 1 and (is_free or values[0] == earlier.flags.get(name, values[0]))

    return [name for name, values in given.items() if not suits(name, values)]


def _flag(name: str, values: list[Any]) -> str:
    return "--seeds" if name == "seed" and len(values) > 1 else flag(name)


def _words(name: str, values: list[Any]) -> str:
    if len(values) == 1 and (values[0] is None or values[0] is False):
        return f"no {flag(name)}"
    words = values[0] if isinstance(values[0], list) else [v for v in values if v is not True]
    return shlex.join([_flag(name, values), *(printable(as_text(v, name)) for v in words)])


def _grid(notes: Mapping[str, Any]) -> dict[str, list[Any]]:
    return notes.get("grid", {}) | ({"seed": seeds} if (seeds := notes["flags"]["seeds"]) else {})


def _size(grid: Given) -> int:
    return math.prod(map(len, grid.values()))


def _extent(notes: dict[str, Any]) -> tuple[int, ...]:
    """Orders notes by the size of their grid, and then by the length of a run."""
    lengths = (notes["flags"].get(name) for name in LENGTHS)
    return _size(_grid(notes)), *(n if isinstance(n, int) else 0 for n in lengths)


def _manifest(folder: Folder) -> dict[str, Any]:
    """`read_run` also needs metrics.jsonl, whose loss must not stand in the way of a resume."""
    manifest = folder.read_manifest("delete it, and resume with all the flags that it had")
    if NOTES - set(notes := manifest["notes"]):
        raise RunError(
            f"{folder.manifest} was not written by an experiment; use the program that wrote it"
        )
    if notes["format_version"] != FORMAT_VERSION:
        raise RunError(f"{folder.manifest} is from a newer version; upgrade purenet")
    return manifest
