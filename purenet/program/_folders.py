"""An experiment's folders: claiming one to write to, and finding a run to resume or replay.

One process writes to a folder at a time, and an earlier run is never overwritten.
"""

import contextlib
import dataclasses
import itertools
import math
import os
import re
import shlex
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from purenet import kernels
from purenet.program._command import UsageError, command_of, program_name
from purenet.program._settings import flag, flattened
from purenet.report import Member
from purenet.runs import Folder, RunError, read_run
from purenet.text import as_text, printable, without_secrets

RUNS = Path("runs")
RESULT_FILE, CURVES_FILE, REPORT_FILE = "result.json", "curves.png", "report.html"
_LOCK_FILE = ".experiment.lock"  # The run's own lock covers neither loading nor the results.
NOTES_VERSION = 1  # Of the notes that an experiment keeps in a run's manifest.
NOTES = {"format_version", "experiment", "flags"}  # The keys that they always have.
RUN_FLAGS = {"seed", "seeds", "kernels", "tensorboard"}  # The notes' flags that are no settings.
_LENGTHS = ("epochs", "steps")  # A resume may make these settings larger.

Grid = Mapping[str, list[Any]]
"""The values of some flags, in their stored form."""


def run_folders(folder: Path) -> list[Path]:
    """Returns the folder if it holds a run, or else the folders of its grid's runs."""
    if os.path.isfile(Folder(folder).manifest):
        return [folder]
    return sorted(path.parent for path in folder.glob("*seed-*/manifest.json"))


def settings_in(notes: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the settings that a run's notes hold.

    If one of a study's settings has a name of `RUN_FLAGS`, all are under "study_settings".
    purenet 0.2 had only the flags, where such a name is a setting if the grid varies it.
    """
    others = RUN_FLAGS - set(notes.get("grid", ()))
    own = {name: value for name, value in notes["flags"].items() if name not in others}
    return dict(notes.get("study_settings", own))


@contextlib.contextmanager
def claim(chosen: Path | None, stem: Path = RUNS, *, resume: bool, grid: bool) -> Iterator[Path]:
    """Locks the chosen folder, or a new stem-1, stem-2, ... A failed start leaves no empty one."""
    numbered = (stem.with_name(f"{stem.name}-{number}") for number in itertools.count(1))
    place = chosen.expanduser() if chosen else stem.parent
    try:
        is_new = not (chosen and place.exists())
        place.mkdir(parents=True, exist_ok=True)
        folder = place if chosen else next(filter(_make, numbered))
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        cause = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise RunError(f"cannot write to {place}: {cause}; choose another with --out") from None
    with Folder(folder).locked(_LOCK_FILE):
        try:
            _check_free(folder, resume, grid)
            yield folder
        finally:
            with contextlib.suppress(OSError):
                if not run_folders(folder):
                    (folder / _LOCK_FILE).unlink()
                    if is_new:
                        folder.rmdir()


def _make(folder: Path) -> bool:
    """Returns whether it made the folder. Of two processes, only one does."""
    with contextlib.suppress(FileExistsError):
        folder.mkdir()
        return True
    return False


def _check_free(folder: Path, resume: bool, grid: bool) -> None:
    elsewhere = "choose another --out, or leave --out off for a new folder under runs/"
    runs, has_checkpoints = run_folders(folder), Folder(folder).checkpoints()
    if grid and (runs == [folder] or has_checkpoints):
        raise RunError(f"{folder} holds a single run, which is never overwritten; {elsewhere}")
    if resume and (runs or has_checkpoints):
        return
    # One run may take the place of another that failed before it had anything to keep.
    if runs not in ([], [folder]) or Folder(folder).holds_work():
        ways = f"add --resume to go on with it, {elsewhere}"
        raise RunError(f"{folder} holds an earlier run, which is never overwritten; {ways}")
    for name in (RESULT_FILE, CURVES_FILE, REPORT_FILE):
        if (folder / name).exists():
            raise RunError(f"{folder / name} exists, and is never overwritten; {elsewhere}")


def in_their_folders(members: list[Member], folder: Path) -> list[Member]:
    """Gives each member the folder that holds its run, which is found by its settings.

    A folder's name does not tell: it has only the settings that vary, and it spells no secret.
    """
    notes = {path: Folder(path).read_manifest()["notes"] for path in run_folders(folder)}
    found: dict[Member, Path] = {}
    for member in members:
        usual = Path(str(member.folder))
        settings = flattened(member.settings)
        loose = {name for name, s in settings.items() if s.on_resume or name in _LENGTHS}
        candidates = itertools.chain([usual] if usual in notes else [], notes)
        if path := next((p for p in candidates if _is_its_run(member, loose, notes[p])), None):
            del notes[path]
            # The name that purenet 0.2 gave it may spell a secret, which a page would link to.
            spelled = (re.sub(r"[^\w.+-]+", "-", str(v)) for v in _secrets(member).values())
            is_renamed = any(secret in path.name for secret in spelled) and not usual.exists()
            found[member] = path.rename(usual) if is_renamed else path
    for member in (member for member in members if member not in found):
        # A new run keeps out of the folder of one with other secrets, whose name may be its own.
        secrets = _secrets(member).items()
        taken = {*found.values(), *(p for p in notes if not secrets <= notes[p]["flags"].items())}
        names = (Path(f"{member.folder}{'+' * count}") for count in itertools.count())
        found[member] = next(path for path in names if path not in taken)
    return [dataclasses.replace(member, folder=found[member]) for member in members]


def _is_its_run(member: Member, loose: set[str], notes: Mapping[str, Any]) -> bool:
    """Passes over the settings that a resume may change, unless either grid varies them."""
    loose = loose - {*member.labels, *notes.get("grid", ())}
    fixed = {name: value for name, value in member.stored_settings.items() if name not in loose}
    return notes["flags"].get("seed") == member.seed and fixed.items() <= settings_in(notes).items()


def _secrets(member: Member) -> dict[str, Any]:
    """Returns its values on the grid's axes that hold a secret."""
    varying = {name: member.stored_settings.get(name) for name in member.labels}
    return {name: v for name, v in varying.items() if without_secrets(v, name) != v}


class StoredRun:
    """An experiment's run, or the runs of its grid.

    `grid` has the values of each axis, with the seeds under "seed". A single run's is empty.
    """

    def __init__(self, folder: Path) -> None:
        self.folder, self.run_folders = folder, run_folders(folder)
        manifests = [_manifest(Folder(path)) for path in self.run_folders]
        # A grid that was made larger or longer may have stopped before all of its runs knew.
        self.notes: dict[str, Any] = max((each["notes"] for each in manifests), key=_extent)
        self.experiment: str = self.notes["experiment"]
        self.flags: dict[str, Any] = dict(self.notes["flags"])
        self.grid = _grid(self.notes)
        if self.run_folders == [folder] and self.grid:  # One run of a grid stands for itself.
            self.flags |= {"seeds": None, "seed": manifests[0]["settings"]["seed"]}
            self.grid = {}
        ended = [each["notes"]["flags"] for each in manifests if each["result"]]
        lengths = [name for name in _LENGTHS if name not in self.grid]
        done = sum(all(flags.get(n) == self.flags.get(n) for n in lengths) for flags in ended)
        self.finished = done >= _size(self.grid)
        ops = {(c["op"], c["target"]): c for each in manifests for c in each["kernels"]}
        self.choices = kernels.Choices(tuple(kernels.Choice(**c) for c in ops.values()))

    def conflicts(self, given: Grid, resume: bool) -> list[str]:
        """Returns the flags that contradict the run. A resume may extend a length or an axis."""

        def suits(name: str, values: list[Any]) -> bool:
            if (had := self.grid.get(name)) is not None:
                return all(value in values for value in had) and (resume or len(had) == len(values))
            is_free = name == "tensorboard" or (resume and name in _LENGTHS)
            return len(values) == 1 and (is_free or values[0] == self.flags.get(name, values[0]))

        return [name for name, values in given.items() if not suits(name, values)]

    def check(self, given: Grid, settings: Any, resume: bool) -> None:
        """Refuses flags that contradict the run. Its data may have moved, or need another flag."""
        if (other := self.experiment) != program_name():
            raise UsageError(f"{self.folder} is a run of {other}; use {command_of(other)}")
        loose = {name for name, s in flattened(settings).items() if s.on_resume} - set(self.grid)
        conflicts = self.conflicts(given, resume)
        if names := [name for name in conflicts if name not in loose or len(given[name]) > 1]:
            had = " and ".join(_words(n, self.grid.get(n) or [self.flags.get(n)]) for n in names)
            flags = " and ".join(_flag(name, given[name]) for name in names)
            advice = f"leave off {flags}, or start a new run"
            raise UsageError(f"the run in {self.folder} had {had}; {advice}")


def find_run(folder: Path) -> StoredRun | None:
    """Reads what an experiment has left in the folder, or returns None."""
    return StoredRun(folder) if run_folders(folder) else None


def find_finished(folder: Path) -> StoredRun:
    """Reads a run as it last finished. If it was extended since, the flags have its old length."""
    if (earlier := find_run(folder)) is None:
        cause = "it has no manifest.json" if os.path.exists(folder) else "there is no such folder"
        raise UsageError(f"{folder} is not a run: {cause}; name a folder such as those under runs/")
    if earlier.finished:
        return earlier
    length = "steps" if earlier.flags.get("steps") else "epochs"
    done = [path for path in earlier.run_folders if Folder(path).finished_steps()]
    ends = [getattr(read_run(path), f"finished_{length}") for path in done]
    if len(ends) != _size(earlier.grid) or len(set(ends)) > 1:
        though = f", though {done[0]} is, and can be named alone" if done else ""
        resume = resume_command(folder, earlier.experiment)
        raise UsageError(f"the run in {folder} is not finished{though}; to finish it: {resume}")
    earlier.flags[length] = ends[0]
    return earlier


def find_newest(given: Grid, settings: Any) -> StoredRun | None:
    """Returns this program's newest run under runs/ that can go on with the given flags."""
    written = {
        folder: max(file.stat().st_mtime_ns for path in paths for file in path.glob("m*.json*"))
        for folder in RUNS.glob("*/")
        if (paths := run_folders(folder))
    }
    free = {name for name, setting in flattened(settings).items() if setting.on_resume == "free"}
    for folder in sorted(written, key=written.__getitem__, reverse=True):
        with contextlib.suppress(RunError):  # runs/ may hold other programs' runs.
            earlier = StoredRun(folder)
            is_own = earlier.experiment == program_name() and not earlier.notes["replay_of"]
            if is_own and free.issuperset(earlier.conflicts(given, resume=True)):
                return earlier
    return None


def resume_command(folder: Path, name: str) -> str:
    path = folder.absolute() if str(folder).startswith("-") else folder
    return f"{command_of(name)} --resume --out {shlex.quote(str(path))}"


def _flag(name: str, values: list[Any]) -> str:
    return "--seeds" if name == "seed" and len(values) > 1 else flag(name)


def _words(name: str, values: list[Any]) -> str:
    if len(values) == 1 and (values[0] is None or values[0] is False):
        return f"no {flag(name)}"
    words = values[0] if isinstance(values[0], list) else [v for v in values if v is not True]
    return shlex.join([_flag(name, values), *(printable(as_text(v, name)) for v in words)])


def _grid(notes: Mapping[str, Any]) -> dict[str, list[Any]]:
    return notes.get("grid", {}) | ({"seed": seeds} if (seeds := notes["flags"]["seeds"]) else {})


def _size(grid: Grid) -> int:
    return math.prod(map(len, grid.values()))


def _extent(notes: dict[str, Any]) -> tuple[int, ...]:
    """Orders notes by the size of their grid, and then by the length of a run."""
    lengths = (notes["flags"].get(name) for name in _LENGTHS)
    return _size(_grid(notes)), *(n if isinstance(n, int) else 0 for n in lengths)


def _manifest(folder: Folder) -> dict[str, Any]:
    """`read_run` also needs metrics.jsonl, whose loss must not stand in the way of a resume."""
    manifest = folder.read_manifest("delete it, and resume with all the flags that it had")
    if NOTES - set(manifest["notes"]):
        advice = "use the program that wrote it"
        raise RunError(f"{folder.manifest} was not written by an experiment; {advice}")
    if manifest["notes"]["format_version"] != NOTES_VERSION:
        raise RunError(f"{folder.manifest} is from a newer version; upgrade purenet")
    return manifest
