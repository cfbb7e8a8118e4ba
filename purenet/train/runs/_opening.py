"""Taking over a folder: for a new run, or to go on with the one that it holds."""

import contextlib
import dataclasses
import warnings
from typing import Any

from purenet import kernels
from purenet.train._plan import Plan
from purenet.train._standing import Standing
from purenet.train._tree_file import TreeFile
from purenet.train.runs._checkpoint import check_same_run, last_environment, restored
from purenet.train.runs._environment import environment
from purenet.train.runs._folder import FORMAT_VERSION, Folder, RunError
from purenet.train.runs._identity import differences, identity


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

    def take_over() -> bytes | None:
        files.enter_context(folder.locked())
        if not resume and _holds_work(folder):
            raise RunError(
                f"{folder.path} holds an earlier run, which is never overwritten; "
                "resume it, or use another folder"
            )
        head.update(format="purenet run", format_version=FORMAT_VERSION, notes=notes or {})
        head.update(identity(plan, start.train_state))
        head.update(environment=environment(plan.devices), kernels=[], resumes=[])
        path, content = folder.whole_checkpoint() or (None, None)
        if content is not None:
            file = TreeFile.decode(content, str(path))
            check_same_run(folder.path, file.notes, head)
            _go_on_from(head, file.notes, restored(file, plan, start), plan, notes)
        elif _holds_work(folder):  # Training it again gives back all that it had.
            check_same_run(folder.path, folder.read_manifest(), head)
        folder.set_aside_after(path)
        return content

    # The other processes need not see the folder.
    content = plan.devices.from_leader(take_over)
    if not content:
        return head, start
    return head, restored(TreeFile.decode(content, "the checkpoint"), plan, start)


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
    if folder.checkpoints() or folder.weights.exists():
        return True
    if folder.manifest.exists():
        return bool(folder.read_manifest()["epochs"])
    return folder.metrics.exists() or folder.step_losses.exists()


def _go_on_from(
    head: dict[str, Any], old: dict[str, Any], standing: Standing, plan: Plan, notes: Any
) -> None:
    """Gives the new head the run's past, and notes this resume."""
    was, now = last_environment(old), head["environment"]
    head.update({name: old[name] for name in ("environment", "kernels", "resumes")})
    head["notes"] = old["notes"] if notes is None else notes
    if not standing.goes_on(plan.epochs):
        head["programs"] = old["programs"]  # They go with the last environment.
        return
    changed = {name: value for name, value in now.items() if was.get(name) != value}
    step = standing.steps_before + len(standing.open_values)
    head["resumes"].append({"step": step, "environment": changed})
    if names := [name for name in changed if not name.startswith("git_")]:
        clauses = differences({n: was.get(n) for n in names}, {n: now[n] for n in names})
        warnings.warn(
            f"{'; '.join(clauses)}: the run resumes, but its bits may not be an unbroken run's",
            stacklevel=2,
        )
