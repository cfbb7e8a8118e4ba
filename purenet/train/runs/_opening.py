"""Taking over a folder: for a new run, or to go on with the one that it holds."""

import contextlib
import dataclasses
import warnings
from pathlib import Path
from typing import Any

from purenet import kernels
from purenet.core import TreeFile
from purenet.train._plan import Plan
from purenet.train._standing import Standing
from purenet.train.runs._checkpoint import check_same_run, last_environment, restored
from purenet.train.runs._environment import environment
from purenet.train.runs._folder import FORMAT_VERSION, Folder, RunError
from purenet.train.runs._identity import Programs, differences, settings_and_data


def opened(
    folder: Folder,
    plan: Plan,
    start: Standing,
    files: contextlib.ExitStack,
    *,
    resume: bool,
    notes: Any,
) -> tuple[dict[str, Any], Standing]:
    """The head of the manifest, and where the run stands. `files` gets the lock."""
    head: dict[str, Any] = {}
    standing = start

    def take_over() -> bytes | None:
        nonlocal standing
        files.enter_context(folder.locked())
        if not resume and _holds_work(folder):
            raise RunError(
                f"{folder.path} holds an earlier run, which is never overwritten; "
                "resume it, or use another folder"
            )
        head.update(format="purenet run", format_version=FORMAT_VERSION, notes=notes or {})
        programs = Programs(plan)
        head.update(settings_and_data(plan), programs=programs.digests)
        head.update(environment=environment(plan.devices), kernels=[], resumes=[])
        file = folder.whole_checkpoint()
        is_known = file is not None and file.notes["programs"] == programs.digests
        head["probes"] = (file and is_known and file.notes.get("probes")) or programs.probes
        if file is not None:
            check_same_run(folder.path, file.notes, head)
            standing = restored(file, plan, start)
            _go_on_from(head, file.notes, standing, plan, notes)
        elif _holds_work(folder):
            _check_starting_over(folder, head, plan)
        folder.set_aside_after(file)
        # The other processes need not see the folder.
        return Path(file.source).read_bytes() if file and plan.devices.processes > 1 else None

    content = plan.devices.from_leader(take_over)
    if content and not plan.devices.leads:
        standing = restored(TreeFile.decode(content, "the checkpoint"), plan, start)
    return head, standing


def note_choices(head: dict[str, Any], choices: list[kernels.Choice]) -> None:
    """Adds the kernel choices that the manifest lacks. One that has changed gets a warning."""
    known = {(entry["op"], entry["target"]): entry for entry in head["kernels"]}
    for choice in choices:
        entry = known.get((choice.op, choice.target))
        if entry is None:
            head["kernels"].append(dataclasses.asdict(choice))
        elif (entry["path"], entry["tile"]) != (choice.path, choice.tile):
            warnings.warn(
                f"{choice.op} now takes another kernel ({choice.reason}), so the bits may differ "
                "from an unbroken run's; resume under pn.kernels.pin(pn.read_run(folder).choices)",
                stacklevel=2,
            )


def _holds_work(folder: Folder) -> bool:
    """A run that ended before its first checkpoint has nothing to lose."""
    if folder.checkpoints():
        return True
    if folder.manifest.exists():
        return bool(folder.read_manifest()["epochs"]) or folder.weights.exists()
    for path in (folder.weights, folder.metrics, folder.step_losses):
        if path.exists():
            raise RunError(f"a run would overwrite {path}; move it, or use another folder")
    return False


def _check_starting_over(folder: Folder, head: dict[str, Any], plan: Plan) -> None:
    """With no checkpoint left, a run may be trained again only if that gives back all it had."""
    manifest = folder.read_manifest()
    check_same_run(folder.path, manifest, head)
    done = len(manifest["epochs"])
    if folder.weights.exists() or (plan.epochs or done) < done:
        raise RunError(
            f"{folder.path} holds {done} epochs of a run but no whole checkpoint to go on from; "
            "read it with pn.read_run, or train it again in another folder"
        )
    warnings.warn(f"{folder.path} has no whole checkpoint, so its run starts over", stacklevel=2)


def _go_on_from(
    head: dict[str, Any], old: dict[str, Any], standing: Standing, plan: Plan, notes: Any
) -> None:
    """Gives the new head the run's past, and notes this resume."""
    was, now = last_environment(old), head["environment"]
    head.update({name: old[name] for name in ("environment", "kernels", "resumes")})
    head["notes"] = old["notes"] if notes is None else notes
    if not standing.goes_on(plan.epochs):
        del head["probes"]  # The programs go with the last environment.
        head.update({name: old[name] for name in ("programs", "probes") if name in old})
        return
    changed = {name: value for name, value in now.items() if was.get(name) != value}
    head["resumes"].append({"step": standing.steps, "environment": changed})
    if names := [name for name in changed if not name.startswith("git_")]:
        clauses = differences({n: was.get(n) for n in names}, {n: now[n] for n in names})
        warnings.warn(
            f"{'; '.join(clauses)}: the run resumes, but its bits may not be an unbroken run's",
            stacklevel=2,
        )
