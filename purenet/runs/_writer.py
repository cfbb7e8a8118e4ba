"""`RunWriter`: takes over a folder, for a new run or the one that it holds, and keeps it."""

import contextlib
import dataclasses
import warnings
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple, Self

from purenet import kernels
from purenet.core import in_background, save
from purenet.runs._checkpoint import Checkpoint, Entry, Journal
from purenet.runs._folder import FORMAT_VERSION, Folder, RunError
from purenet.runs._identity import Identity, check_same_run, differences, last_environment
from purenet.runs._released import check_released
from purenet.runs._scores import Scores
from purenet.runs._shards import Parted, files_sha256, write_tree
from purenet.text import printable


class Doubt(NamedTuple):
    """The programs that an upgrade has given other digests, and what bears on their rounding."""

    names: list[str]
    has_narrow_floats: bool
    environments: list[dict[str, Any]]
    """The run's first, what each resume changed, and the present one."""


class RunWriter:
    """Until `begin`, nothing in the folder changes."""

    def __init__(self, folder: Folder, identity: Identity, notes: Any, steps: int | None) -> None:
        self.folder, self._identity, self._notes = folder, identity, notes
        self._writing: Future[None] | None = None
        self.checkpoint = Checkpoint.newest(folder)
        """The one to go on from."""
        self._old = old = self.checkpoint.file.notes if self.checkpoint else {}
        self._head: dict[str, Any] = {
            "format": "purenet run",
            "format_version": FORMAT_VERSION,
            "notes": notes or {},
            "settings": identity.settings,
            "data": identity.data,
            "programs": identity.programs,
            "inference": identity.inference,
            "environment": identity.environment,
            "frozen": old.get("frozen"),
            "kernels": [],
            "resumes": [],
        }
        self._doubtful = check_same_run(folder.path, old, self._head) if old else []
        if not old and folder.holds_work():
            self._check_starting_over(steps)

    @classmethod
    @contextlib.contextmanager
    def opened(
        cls, folder: Folder, identity: Identity, *, resume: bool, notes: Any, steps: int | None
    ) -> Iterator[Self]:
        """Locks the folder. `steps` is the length of the whole run, if it is known."""
        with folder.locked():
            if not resume and folder.holds_work():
                raise RunError(
                    f"{folder.path} holds an earlier run, which is never overwritten; "
                    "resume it, or use another folder"
                )
            yield cls(folder, identity, notes, steps)

    def doubt(self) -> Doubt:
        """What digests cannot settle. Ask once the checkpoint is known to fit the model."""
        old, new = self._old, self._identity
        names = [n for n in self._doubtful if not check_released(self.folder.path, n, old, new)]
        later = [resume["environment"] for resume in old["resumes"]]
        environments = [old["environment"], *later, new.environment]
        return Doubt(names, new.has_narrow_floats, environments)

    @contextlib.contextmanager
    def begin(
        self, entries: list[Entry], *, step: int, goes_on: bool, tensorboard: bool
    ) -> Iterator[None]:
        """Brings the other files in line with the checkpoint. Final weights stay as they are."""
        if self._old:
            self._take_over_past(step, goes_on)
        checkpoint, self.checkpoint = self.checkpoint, None  # It holds a copy of the weights.
        self.folder.tidy(checkpoint.file.source if checkpoint else None)
        self._journal = Journal(self.folder.journal, checkpoint.journal if checkpoint else b"")
        self._digests = [entry.weights_sha256 for entry in entries]
        del checkpoint
        self._scores = Scores(self.folder, tensorboard=tensorboard)
        with contextlib.closing(self._scores):
            if goes_on:  # First, or the metrics would pass for a user's own file.
                self._write_manifest(None)
            self._scores.start([entry.record for entry in entries])
            try:
                yield
            except BaseException:
                with contextlib.suppress(OSError):
                    self._wait_for_frozen()
                    if goes_on:
                        self._write_manifest(None)
                raise

    def note_kernels(self, choices: list[kernels.Choice]) -> None:
        """Adds the choices that the manifest lacks. One that has changed gets a warning."""
        known = {(entry["op"], entry["target"]): entry for entry in self._head["kernels"]}
        for choice in choices:
            entry = known.get((choice.op, choice.target))
            if entry is None:
                self._head["kernels"].append(dataclasses.asdict(choice))
            elif (entry["path"], entry["tile"]) != (choice.path, choice.tile):
                warnings.warn(
                    f"{choice.op} now takes another kernel ({choice.reason}), so the bits may "
                    "differ from an unbroken run's; resume under "
                    "pn.kernels.pin(pn.read_run(folder).choices)",
                    stacklevel=2,
                )
        self._write_manifest(None)

    def journal(self, entry: Entry) -> None:
        """Makes it a part of every later checkpoint."""
        self._journal.add(entry)

    def has_frozen(self) -> bool:
        """Whether the folder has the frozen weights, as they were written."""
        stored = self._head["frozen"]
        return bool(stored) and stored["files_sha256"] == files_sha256(self._frozen_files())

    def keep_frozen(self, parted: Parted, digest: str) -> None:
        """Writes them while the step compiles. Every later manifest and checkpoint waits for it."""

        def write() -> None:
            write_tree(self.folder.frozen, parted, {"weights_sha256": digest})
            files = files_sha256(self._frozen_files())
            self._head["frozen"] = {"weights_sha256": digest, "files_sha256": files}

        self._writing = in_background(write)

    def save(self, parted: Parted, ledger: Mapping[str, Any]) -> None:
        self._wait_for_frozen()
        notes = {**self._head, "ledger": ledger, "journal": self._journal.mark()}
        self.folder.add_checkpoint(parted, notes)

    def publish(self, entry: Entry) -> None:
        """Shows it to those who read the folder."""
        self._scores.add(entry.record)
        self._digests.append(entry.weights_sha256)

    def finish(self, weights: Parted, losses: Mapping[str, Any], result: dict[str, Any]) -> None:
        self._wait_for_frozen()
        write_tree(self.folder.weights, weights)
        save(self.folder.step_losses, losses)
        self._write_manifest(result)

    def _wait_for_frozen(self) -> None:
        if self._writing is not None:
            self._writing.result()

    def _frozen_files(self) -> list[Path]:
        return [self.folder.frozen, *self.folder.path.glob("frozen.*.orbax")]

    def _write_manifest(self, result: dict[str, Any] | None) -> None:
        self._wait_for_frozen()
        epochs = [{"epoch": n, "weights_sha256": d} for n, d in enumerate(self._digests, 1)]
        self.folder.write_manifest({**self._head, "result": result, "epochs": epochs})

    def _check_starting_over(self, steps: int | None) -> None:
        """With no checkpoint left, a run may train again only if that gives back all it had."""
        folder, records = self.folder, self.folder.records()
        check_same_run(folder.path, folder.read_manifest(), self._head)
        if folder.weights.exists() or (records and steps and steps < records[-1]["step"]):
            raise RunError(
                f"{folder.path} holds {len(records)} epochs of a run but no whole checkpoint to go "
                "on from; read it with pn.read_run, or train it again in another folder"
            )
        message = f"{folder.path} has no whole checkpoint, so it starts over"
        warnings.warn(printable(message), stacklevel=2)

    def _take_over_past(self, step: int, goes_on: bool) -> None:
        head, old = self._head, self._old
        was, now = last_environment(old), head["environment"]
        head.update({name: old[name] for name in ("environment", "kernels", "resumes")})
        head["notes"] = old["notes"] if self._notes is None else self._notes
        if not goes_on:  # They stay those that were the last to train.
            head.update(programs=old["programs"], inference=old.get("inference", head["inference"]))
            return
        changed = {name: value for name, value in now.items() if was.get(name) != value}
        head["resumes"].append({"step": step, "environment": changed})
        if names := [name for name in changed if not name.startswith("git_")]:
            clauses = differences({n: was.get(n) for n in names}, {n: now[n] for n in names})
            warnings.warn(
                f"{'; '.join(clauses)}: the run resumes, but its bits may not be an unbroken run's",
                stacklevel=2,
            )
