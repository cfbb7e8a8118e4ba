"""What the loop writes to a run's folder, and when. `_resume.py` reads it back.

Of many processes only the first, the leader, touches the folder. The one exception is that each
process writes its own shards of split weights. All processes call each method together.
"""

import contextlib
import dataclasses
import functools
import time
import warnings
from collections.abc import Callable
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax

from purenet import kernels
from purenet.core import Compiled, in_background, joined, save, tree_sha256, unportable_ops
from purenet.runs import (
    FORMAT_VERSION,
    Checkpoint,
    Entry,
    Journal,
    MetricsLog,
    RunError,
    SplitTree,
    as_json,
    changes_of_bits,
    files_sha256,
    last_environment,
    new_shards_folder,
    orbax,
    unportable_processor,
    write_shards,
    write_tree,
)
from purenet.train._dispatch import Feed
from purenet.train._identity import Identity
from purenet.train._job import Job, LoopEnd, RunState, Weights
from purenet.train._resume import (
    ask_leader,
    check_length,
    folder_of,
    resume,
    stored_arrays,
    stored_counters,
)


def open_writer(job: Job) -> "Writer":
    """A context for the run. It keeps neither the job nor its state, which must exist only once."""
    return Writer() if job.plan.options.run_dir is None else _FolderWriter(job)


class Writer(contextlib.ExitStack):
    """What the loop asks of a run's folder. This one is idle, for a run that has no folder."""

    path: Path | None = None

    def restore(
        self, job: Job, state: RunState, feed: Callable[[], Feed], say: Callable[[str], None]
    ) -> tuple[Job, RunState]:
        """Locks the folder, and returns its checkpoint's state, if any. No file changes yet."""
        return job, state

    def begin(self, job: Job, state: RunState, entries: list[Entry]) -> None:
        """Brings the other files in line with that state. Final weights stay as they are."""

    def note_kernels(self, choices: Callable[[], list[kernels.Choice]], steps: list[Any]) -> None:
        """Notes the kernels and unportable ops of compiled `steps`, and warns of another kernel."""

    def digest(self, weights: Weights) -> str | None:
        """The digest of the weights that an `Entry` holds."""
        return None

    def is_due(self) -> bool:
        """Whether the next dispatch, taking as long as this one, would end too late to save."""
        return False

    def save(self, state: RunState) -> None:
        """Writes a checkpoint."""

    def add(self, state: RunState, entry: Entry) -> None:
        """Writes a record of the history, with a checkpoint."""

    def finish(self, outcome: LoopEnd) -> None:
        """Writes the final weights and the result."""


class _FolderWriter(Writer):
    def __init__(self, job: Job) -> None:
        super().__init__()
        self._plan, self._names, self._weights = job.plan, job.step.names, job.weights
        self._devices, self._on_leader = job.plan.devices, job.plan.devices.from_leader
        self._folder = folder_of(job.plan)
        self.path = self._folder.path
        self._saved_at = self._seen_at = time.monotonic()
        self._skipped_step = 0
        self._checkpoint: Checkpoint | None = None
        self._writing_frozen: Future[None] | None = None

    def restore(
        self, job: Job, state: RunState, feed: Callable[[], Feed], say: Callable[[str], None]
    ) -> tuple[Job, RunState]:
        assert job.identity is not None
        identity, frozen = functools.cache(job.identity), job.constants
        splits = self._devices.splits
        if splits:
            self._check_can_write_shards()
        # The digest of a split array takes all processes, which must ask in one order.
        digest = in_background(lambda: tree_sha256(frozen) if frozen else "", now=splits)
        self._on_leader(lambda: self._open(identity()))
        self._frozen_sha256 = digest.result()
        if splits:
            self._check_all_see_the_folder()
        if resumed := resume(job, state, identity, self._frozen_sha256, feed, say):
            job, state, self._checkpoint = resumed
            if job.constants is not frozen:
                self._frozen_sha256 = tree_sha256(job.constants)
        return job, state

    def begin(self, job: Job, state: RunState, entries: list[Entry]) -> None:
        self._on_leader(lambda: self._open_logs(state, entries))
        self._checkpoint = None  # It holds a copy of the weights.
        if job.constants and not ask_leader(self._devices, self._has_frozen):
            tree = self._write_shards(job.constants, lambda: self._folder.frozen)
            self._on_leader(lambda: self._start_writing_frozen(tree))

    def note_kernels(self, choices: Callable[[], list[kernels.Choice]], steps: list[Any]) -> None:
        def note() -> None:
            if self._manifest["environment"]["device"] == "cpu":
                texts = (step.executable.as_text() for step in steps if isinstance(step, Compiled))
                found = (name for text in texts for name in unportable_ops(text or ""))
                self._manifest["unportable"] = sorted({*self._manifest["unportable"], *found})
            known = {(entry["op"], entry["target"]): entry for entry in self._manifest["kernels"]}
            for choice in choices():
                entry = known.get((choice.op, choice.target))
                if entry is None:
                    self._manifest["kernels"].append(dataclasses.asdict(choice))
                elif (entry["path"], entry["tile"]) != (choice.path, choice.tile):
                    warnings.warn(
                        f"{choice.op} now takes another kernel ({choice.reason}), so the bits may "
                        "differ from an unbroken run's; resume under "
                        "pn.kernels.pin(pn.read_run(folder).choices)",
                        stacklevel=2,
                    )
            self._write_manifest()

        self._on_leader(note)
        self._seen_at = time.monotonic()

    def digest(self, weights: Weights) -> str:
        trained = tree_sha256(weights)
        return f"{trained}-{self._frozen_sha256}" if self._frozen_sha256 else trained

    def is_due(self) -> bool:
        before, now = self._seen_at, time.monotonic()
        self._seen_at = now
        return 2 * now - before - self._saved_at >= self._plan.options.checkpoint_seconds

    def save(self, state: RunState) -> None:
        def write(tree: SplitTree) -> None:
            self._wait_for_frozen()
            counters = stored_counters(self._plan, state, self._names)
            notes = {**self._manifest, "ledger": counters, "journal": self._journal.position()}
            self._folder.add_checkpoint(tree, notes)

        # Weights that have just blown up must not push out the last good checkpoint.
        if not (fault := state.blown_up(self._weights(state.train_state))):
            tree = self._write_shards(stored_arrays(state), self._folder.next_checkpoint)
            self._on_leader(lambda: write(tree))
        elif self._skipped_step not in (0, state.steps):  # No loss has shown the fault since.
            warnings.warn(f"no checkpoint is written, since {fault}", stacklevel=2)
        self._skipped_step = state.steps if fault else 0
        self._saved_at = self._seen_at = time.monotonic()

    def add(self, state: RunState, entry: Entry) -> None:
        def publish() -> None:
            self._metrics.add(entry.record)
            self._digests.append(entry.weights_sha256)

        if state.counters.early_record is None:
            self._on_leader(lambda: self._journal.add(entry))
        self.save(state)
        self._on_leader(publish)  # Last, so that no reader sees a record that a kill would undo.

    def finish(self, outcome: LoopEnd) -> None:
        weights, frozen, result = outcome.weights, outcome.constants, outcome.result
        digest = tree_sha256(joined(weights, frozen) if frozen else weights)
        tree = self._write_shards(weights, lambda: self._folder.weights)

        def write() -> None:
            self._wait_for_frozen()
            write_tree(self._folder.weights, tree)
            values = result.step_values
            has_only_loss = "params" in weights and len(values) == 1
            losses = {"step_losses": values["loss"]} if has_only_loss else {"step_values": values}
            save(self._folder.step_losses, {**losses, "steps": result.history[-1]["step"]})
            end = {"reason": result.reason, "best_epoch": result.best_epoch, "turns": result.turns}
            self._write_manifest({**end, "weights_sha256": digest})

        self._on_leader(write)

    # What all processes do for split weights

    def _write_shards(self, tree: Any, file: Callable[[], Path]) -> SplitTree:
        """Writes the split leaves next to the leader's `file()`, and returns the rest."""
        if not self._devices.splits:
            return SplitTree(tree)
        folder = ask_leader(self._devices, lambda: str(new_shards_folder(file())))
        return write_shards(Path(folder), tree)

    def _check_can_write_shards(self) -> None:
        orbax()
        if self._devices.processes != jax.process_count():
            raise ValueError(
                "with shard_params and run_dir, mesh must hold devices of every process, since "
                "they all take part in each save"
            )

    def _check_all_see_the_folder(self) -> None:
        path = Path(ask_leader(self._devices, lambda: str(self.path)))
        if not (sees := self._devices.all_gather((path / ".lock").exists())).all():
            raise RunError(
                f"process {sees.argmin()} does not see {path}; with shard_params each process "
                "writes its own shards, so run_dir must be on a file system that they share"
            )

    # What the leader does alone

    def _open(self, identity: Identity) -> None:
        self.enter_context(self._folder.locked())
        self._manifest: dict[str, Any] = {
            "format": "purenet run",
            "format_version": FORMAT_VERSION,
            "notes": as_json(self._plan.options.notes) or {},
            **identity.manifest,
            "frozen": None,
            "kernels": [],
            "unportable": unportable_processor(),
            "resumes": [],
        }

    def _open_logs(self, state: RunState, entries: list[Entry]) -> None:
        folder, checkpoint, options = self._folder, self._checkpoint, self._plan.options
        # With its newest checkpoint gone, a run could otherwise end before its final weights.
        check_length(self._plan, folder.finished_steps() or 0)
        trains = state.goes_on(self._plan.steps)
        if checkpoint:
            self._take_over_manifest(checkpoint.file.notes, state.steps, trains=trains)
        folder.tidy(checkpoint.file.source if checkpoint else None)
        self._journal = Journal(folder.journal, checkpoint.journal if checkpoint else b"")
        self._digests = [entry.weights_sha256 for entry in entries]
        self._metrics = MetricsLog(folder, tensorboard=options.tensorboard)
        self.callback(self._metrics.close)
        # The manifest comes after what may fail, since it marks a finished run as unfinished. It
        # comes before the metrics, which would else pass for a user's own file.
        if trains:
            self._write_manifest()
        self._metrics.start([entry.record for entry in entries])

        @self.push
        def list_the_records_after_an_error(error: object, *_: object) -> None:
            with contextlib.suppress(OSError):
                self._wait_for_frozen()
                if error and trains:
                    self._write_manifest()

    def _take_over_manifest(self, stored: dict[str, Any], step: int, *, trains: bool) -> None:
        """Keeps what the stored run says of its past, and adds this resume."""
        manifest, was, now = self._manifest, last_environment(stored), self._manifest["environment"]
        manifest |= {name: stored[name] for name in ("environment", "kernels", "resumes")}
        manifest["frozen"] = stored.get("frozen")
        if self._plan.options.notes is None:
            manifest["notes"] = stored["notes"]
            with contextlib.suppress(RunError):  # They may be newer than the checkpoint's.
                manifest["notes"] = self._folder.read_manifest()["notes"]
        if not trains:  # The programs stay those that were the last to train.
            kept = "programs", "inference", "unportable"
            manifest |= {name: stored[name] for name in kept if name in stored}
            return
        changed = {name: value for name, value in now.items() if was.get(name) != value}
        manifest["resumes"].append({"step": step, "environment": changed})
        before = {name: now[name] if name.startswith("git_") else was.get(name) for name in now}
        if clauses := changes_of_bits(before, now, [stored, manifest]):
            warnings.warn(
                f"{'; '.join(clauses)}: the run resumes, but its bits may not be an unbroken run's",
                stacklevel=2,
            )

    def _write_manifest(self, result: dict[str, Any] | None = None) -> None:
        self._wait_for_frozen()
        epochs = [{"epoch": n, "weights_sha256": d} for n, d in enumerate(self._digests, 1)]
        self._folder.write_manifest({**self._manifest, "result": result, "epochs": epochs})

    def _has_frozen(self) -> bool:
        """Whether the folder has the frozen weights, as they were written."""
        stored = self._manifest["frozen"]
        return bool(stored) and stored["files_sha256"] == self._frozen_files_sha256()

    def _start_writing_frozen(self, tree: SplitTree) -> None:
        """They are written while the step compiles. Each manifest and checkpoint waits for them."""

        def write() -> None:
            notes = {"weights_sha256": self._frozen_sha256}
            write_tree(self._folder.frozen, tree, notes)
            self._manifest["frozen"] = {**notes, "files_sha256": self._frozen_files_sha256()}

        self._writing_frozen = in_background(write)

    def _wait_for_frozen(self) -> None:
        if self._writing_frozen is not None:
            self._writing_frozen.result()

    def _frozen_files_sha256(self) -> str:
        return files_sha256([self._folder.frozen, *self._folder.path.glob("frozen.*.orbax")])
