"""Finds the run that `--resume` or `--replay` means, and the flags that it had."""

import contextlib
import dataclasses
import json
import os
import shlex
from pathlib import Path
from typing import Any, TypeVar

import purenet as pn
from experiments import _folder
from experiments._command import UsageError
from experiments._job import Job
from experiments._options import RunOptions, flag

FORMAT_VERSION = 1
"""Of the notes that the experiments keep in a run's manifest."""

Options = TypeVar("Options", bound=RunOptions)

_FREE_FLAGS = ("tensorboard", "max_bytes", "max_ratio", "max_pixels")
"""They change nothing that is computed."""
_SETTLING_FLAGS = ("ignore", "classes", "shape", "scale", "label")
"""They choose among the readings of files that have several."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Earlier:
    folder: Path
    run_folders: list[Path]
    """The folder itself, or one for each of its seeds."""
    finished: bool
    notes: dict[str, Any]
    flags: dict[str, Any]
    choices: pn.kernels.Choices

    @property
    def experiment(self) -> str:
        return self.notes["experiment"]


def notes_for(job: Job, resumed: Earlier | None, replayed: Earlier | None) -> dict[str, Any]:
    """What a run's manifest keeps, so that `read` can make its job again."""
    replay_of = str(replayed.folder.absolute()) if replayed else None
    return {
        "format_version": FORMAT_VERSION,
        "experiment": job.name,
        "flags": job.flags,
        "replay_of": resumed.notes["replay_of"] if resumed else replay_of,
        **job.notes,
    }


def read(folder: Path) -> Earlier | None:
    """None if the folder holds no run."""
    paths = _folder.manifests(folder)
    if not paths:
        if os.path.isfile(folder / _folder.RESULT_FILE) and not _folder.has_checkpoints(folder):
            raise UsageError(
                f"{folder} has a result.json but no weights or manifest, as the first release "
                "left its runs; train again into another folder"
            )
        return None
    manifests, run_folders = list(map(_manifest, paths)), [path.parent for path in paths]
    # Several seeds that were given more seeds or epochs may have stopped before all of them knew.
    notes = max((manifest["notes"] for manifest in manifests), key=_extent)
    flags = dict(notes["flags"])
    if run_folders == [folder] and flags["seeds"]:  # One seed's run stands for itself.
        flags |= {"seeds": None, "seed": manifests[0]["settings"]["seed"]}
    done = [m for m in manifests if m["result"] and m["settings"]["epochs"] == flags["epochs"]]
    choices = (pn.kernels.Choice(**entry) for entry in manifests[0]["kernels"])
    return Earlier(
        folder=folder,
        run_folders=run_folders,
        finished=len(done) >= len(flags["seeds"] or [None]),
        notes=notes,
        flags=flags,
        choices=pn.kernels.Choices(tuple(choices)),
    )


def read_finished(folder: Path) -> Earlier:
    """The run as it last finished, with the `epochs` of that time if it was given more since."""
    if (earlier := read(folder)) is None:
        cause = "it has no manifest.json" if os.path.exists(folder) else "there is no such folder"
        raise UsageError(f"{folder} is not a run: {cause}; name a folder such as those under runs/")
    if earlier.finished:
        return earlier
    ends = [_finished_epochs(run_folder) for run_folder in earlier.run_folders]
    if not ends[0] or ends != ends[:1] * len(earlier.flags["seeds"] or [None]):
        done = [path for path, end in zip(earlier.run_folders, ends, strict=True) if end]
        raise UsageError(
            f"the run in {folder} is not finished"
            + (f", though {done[0]} is, and can be named alone" if done else "")
            + f"; to finish it: {resume_command(earlier.experiment, folder)}"
        )
    return dataclasses.replace(earlier, flags=earlier.flags | {"epochs": ends[0]})


def settle(name: str, options: Options) -> tuple[Earlier | None, Options]:
    """The run to resume or replay, if any, and the options completed from it."""
    if options.replay is not None:
        earlier: Earlier | None = read_finished(options.replay.expanduser())
    elif options.resume and options.out is not None:
        earlier = read(options.out.expanduser())
    else:
        earlier = _newest(name, options) if options.resume else None
    if earlier is None:
        return None, options

    if earlier.experiment != name:
        raise UsageError(
            f"{earlier.folder} is a run of {earlier.experiment}; "
            f"use python -m experiments.{earlier.experiment}"
        )
    # The data may have moved, or need one more flag to be read as it was. Its digest decides.
    free = ["data", *(key for key in _SETTLING_FLAGS if earlier.flags.get(key) is None)]
    if conflicts := [key for key in _conflicts(options, earlier) if key not in free]:
        had = " and ".join(_describe(key, earlier.flags) for key in conflicts)
        raise UsageError(
            f"the run in {earlier.folder} had {had}; leave off "
            f"{' and '.join(map(flag, conflicts))}, or start a new run"
        )
    flags = earlier.flags | ({} if options.resume else {"tensorboard": False})
    return earlier, options.with_stored(flags | options.given())


def resume_command(name: str, folder: Path) -> str:
    path = str(folder.absolute()) if str(folder).startswith("-") else str(folder)
    return shlex.join(["python", "-m", f"experiments.{name}", "--resume", "--out", path])


def _finished_epochs(run_folder: Path) -> int | None:
    has_weights = (run_folder / _folder.WEIGHTS_FILE).exists()
    return pn.read_run(run_folder).finished_epochs if has_weights else None


def _newest(name: str, options: RunOptions) -> Earlier | None:
    candidates = _folder.RUNS.glob("*/")
    written = {
        folder: max(manifest.stat().st_mtime_ns for manifest in manifests)
        for folder in candidates
        if (manifests := _folder.manifests(folder))
    }
    for folder in sorted(written, key=written.__getitem__, reverse=True):
        with contextlib.suppress(UsageError):  # runs/ may hold other programs' runs.
            earlier = read(folder)
            if earlier is None or earlier.experiment != name or earlier.notes["replay_of"]:
                continue
            if not _conflicts(options, earlier):
                return earlier
    return None


def _conflicts(options: RunOptions, earlier: Earlier) -> list[str]:
    """The flags that were given and that the run cannot take."""
    had = type(options)().stored() | earlier.flags
    if had["seeds"]:
        had["seed"] = None
    free = list(_FREE_FLAGS)
    if options.resume:
        free.append("epochs")
        if had["seeds"] and set(had["seeds"]) <= set(options.seeds or ()):
            free.append("seeds")
    given = options.given()
    return [key for key in given if key not in free and given[key] != had[key]]


def _describe(key: str, flags: dict[str, Any]) -> str:
    if key in ("seed", "seeds"):
        key = "seeds" if flags["seeds"] else "seed"
    if (value := flags.get(key)) is None or value is False:
        return f"no {flag(key)}"
    words = value if isinstance(value, list) else [] if value is True else [value]
    return shlex.join([flag(key), *map(str, words)])


def _extent(notes: dict[str, Any]) -> tuple[int, int]:
    return len(notes["flags"]["seeds"] or ()), notes["flags"]["epochs"] or 0


def _manifest(path: Path) -> dict[str, Any]:
    """`pn.read_run` also needs metrics.jsonl, whose loss must not stand in the way of a resume."""
    try:
        manifest = json.loads(path.read_bytes())
    except ValueError:
        raise UsageError(
            f"{path} is damaged; delete it, and resume the run with all the flags that it had"
        ) from None
    notes = manifest.get("notes") if isinstance(manifest, dict) else None
    if not isinstance(notes, dict) or not {"format_version", "experiment", "flags"} <= set(notes):
        raise UsageError(
            f"{path} was not written by one of the experiments; use the program that wrote it"
        )
    if (manifest.get("format_version"), notes["format_version"]) != (1, FORMAT_VERSION):
        raise UsageError(f"{path} is from a newer version; upgrade purenet")
    return manifest
