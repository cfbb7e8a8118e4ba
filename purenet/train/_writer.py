"""What the loop writes to a run's folder, and when. `_resume.py` reads it back.

Of many processes only the first, the leader, touches the folder. The one exception is that each
process writes its own shards of split weights. All processes call each public method together.
"""

import contextlib
import dataclasses
import time
import uuid
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax

from purenet import kernels
from purenet.core import (
    Compiled,
    in_background,
    joined,
    save,
    tree_sha256,
    unportable_ops,
    write_atomically,
)
from purenet.runs import (
    FORMAT_VERSION,
    Checkpoint,
    History,
    RunError,
    SplitTree,
    as_json,
    changes_of_bits,
    files_sha256,
    json_text,
    last_environment,
    orbax,
    unportable_processor,
    write_shards,
)
from purenet.train._identity import Identity
from purenet.train._job import LoopEnd, RunState
from purenet.train._resume import check_length, stored_arrays, stored_counters


class Writer:
    """Keeps a run's folder in step with a `RunState`."""

    def __init__(self, state: RunState, files: contextlib.ExitStack) -> None:
        """Locks the folder until `files` is closed. No file changes before `begin`."""
        job, plan = state.job, state.job.plan
        self._state, self._files = state, files
        self._plan, self._folder = plan, plan.folder
        self._devices, self._on_leader = plan.devices, plan.devices.from_leader
        self._saved_at = self._seen_at = time.monotonic()
        self._skipped_step = 0
        self._wait_for_frozen: Callable[[], None] = lambda: None
        self.identity: Identity | None = None  # Only the leader has it, and only up to `begin`.
        if self._devices.splits:
            self._check_can_write_shards()

        def lock() -> None:
            assert job.identity is not None
            self.identity = job.identity()
            files.enter_context(self._folder.locked())

        # The digest of a split array takes all processes, which must ask in one order.
        hashing = in_background(lambda: job.constants_sha256, now=self._devices.splits)
        self._on_leader(lock)
        hashing.result()
        if self._devices.splits:
            self._check_all_see_the_folder()

    def begin(self, resumed: Checkpoint | None) -> None:
        """Brings the other files in line with the state. Final weights stay as they are."""
        job = self._state.job
        self._on_leader(lambda: self._begin_history(resumed))
        self.identity = None
        if job.constants and not self._devices.ask_leader(self._has_frozen):
            tree = self._write_shards(job.constants, lambda: self._folder.frozen)
            notes = {"weights_sha256": job.constants_sha256}

            def write() -> None:
                tree.write(self._folder.frozen, notes)
                self._manifest["frozen"] = notes | {"files_sha256": self._frozen_files_sha256()}

            # They are written while the step compiles. Each manifest and checkpoint waits for them.
            if self._devices.leads:
                self._wait_for_frozen = in_background(write).result

    def note_kernels(self, choices: Callable[[], list[kernels.Choice]], steps: list[Any]) -> None:
        """Notes the kernels and unportable ops of compiled `steps`, and warns of another kernel."""

        def note() -> None:
            manifest = self._manifest
            if manifest["environment"]["device"] == "cpu":
                texts = (step.executable.as_text() for step in steps if isinstance(step, Compiled))
                found = (name for text in texts for name in unportable_ops(text or ""))
                manifest["unportable"] = sorted({*manifest["unportable"], *found})
            known = {(entry["op"], entry["target"]): entry for entry in manifest["kernels"]}
            for choice in choices():
                if not (entry := known.get((choice.op, choice.target))):
                    manifest["kernels"].append(dataclasses.asdict(choice))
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

    def is_due(self) -> bool:
        """Whether the next dispatch, taking as long as this one, would end too late to save."""
        now = time.monotonic()
        next_end = now + (now - self._seen_at)
        self._seen_at = now
        return next_end - self._saved_at >= self._plan.options.checkpoint_seconds

    def save(self) -> None:
        """Writes a checkpoint. Weights that have just blown up must not push out a good one."""
        state = self._state

        def write(tree: SplitTree) -> None:
            self._wait_for_frozen()
            notes = {"ledger": stored_counters(state), "journal": self._history.position()}
            self._folder.add_checkpoint(tree, self._manifest | notes)

        if not (fault := state.blown_up(state.weights)):
            tree = self._write_shards(stored_arrays(state), self._folder.next_checkpoint)
            self._on_leader(lambda: write(tree))
        elif self._skipped_step not in (0, state.steps):  # No loss has shown the fault since.
            warnings.warn(f"no checkpoint is written, since {fault}", stacklevel=2)
        self._skipped_step = state.steps if fault else 0
        self._saved_at = self._seen_at = time.monotonic()

    def add_record(self) -> None:
        """Writes the newest record. It is published last, so no reader sees what a kill undoes."""
        entry = self._state.entries[-1]
        if not self._state.ended_early:
            self._on_leader(lambda: self._history.add_to_journal(entry))
        self.save()
        self._on_leader(lambda: self._history.publish([entry]))
        self._published = len(self._state.entries)

    def finish(self, outcome: LoopEnd) -> None:
        """Writes the final weights and the result."""
        weights, frozen, result = outcome.weights, outcome.constants, outcome.result
        digest = tree_sha256(joined(weights, frozen) if frozen else weights)
        tree = self._write_shards(weights, lambda: self._folder.weights)
        values = result.step_values
        has_only_loss = "params" in weights and len(values) == 1
        losses = {"step_losses": values["loss"]} if has_only_loss else {"step_values": values}
        end = {"reason": result.reason, "best_epoch": result.best_epoch, "turns": result.turns}

        def write() -> None:
            self._wait_for_frozen()
            tree.write(self._folder.weights)
            save(self._folder.step_losses, {**losses, "steps": result.history[-1]["step"]})
            self._write_manifest({**end, "weights_sha256": digest})

        self._on_leader(write)

    # What all processes do for split weights

    def _check_can_write_shards(self) -> None:
        orbax()
        if self._devices.processes != jax.process_count():
            raise ValueError(
                "with shard_params and run_dir, mesh must hold devices of every process, since "
                "they all take part in each save"
            )

    def _check_all_see_the_folder(self) -> None:
        path = Path(self._devices.ask_leader(lambda: str(self._folder.path)))
        if not (sees := self._devices.all_gather((path / ".lock").exists())).all():
            raise RunError(
                f"process {sees.argmin()} does not see {path}; with shard_params each process "
                "writes its own shards, so run_dir must be on a file system that they share"
            )

    def _write_shards(self, tree: Any, file: Callable[[], Path]) -> SplitTree:
        """Writes the split leaves to a new folder by the leader's `file()`. Returns the rest."""
        if not self._devices.splits:
            return SplitTree(tree)
        suffix = f".{uuid.uuid4().hex[:8]}.orbax"
        folder = self._devices.ask_leader(lambda: str(file().with_suffix(suffix)))
        return write_shards(Path(folder), tree)

    # What the leader does alone

    def _begin_history(self, resumed: Checkpoint | None) -> None:
        assert self.identity is not None
        folder, state, options = self._folder, self._state, self._plan.options
        # With its newest checkpoint gone, a run could otherwise end before its final weights.
        check_length(self._plan, folder.finished_steps() or 0)
        self._manifest: dict[str, Any] = {
            "format": "purenet run",
            "format_version": FORMAT_VERSION,
            "notes": as_json(options.notes) or {},
            **self.identity.manifest,
            "frozen": None,
            "kernels": [],
            "unportable": unportable_processor(),
            "resumes": [],
        }
        trains = state.goes_on(self._plan.steps)
        if resumed:
            self._take_over_manifest(resumed.file.notes, trains=trains)
        folder.tidy(resumed)
        journal = resumed.journal if resumed else b""
        self._history = History(folder, journal, tensorboard=options.tensorboard)
        self._published = len(state.entries)
        # The manifest comes after what may fail, since it marks a finished run as unfinished. It
        # comes before the metrics, which would else pass for a user's own file.
        if trains:
            self._write_manifest()
        self._history.publish(state.entries, anew=True)

        @self._files.push
        def list_the_records_after_an_error(error: object, *_: object) -> None:
            with contextlib.suppress(OSError):
                self._wait_for_frozen()
                if error and trains:
                    self._write_manifest()

    def _take_over_manifest(self, stored: dict[str, Any], *, trains: bool) -> None:
        """Keeps what the stored run says of its past, and adds this resume."""
        manifest = self._manifest
        was, now = last_environment(stored), manifest["environment"]
        kept = ["environment", "kernels", "resumes", "frozen"]
        if not trains:  # The programs stay those that were the last to train.
            kept += ["programs", "inference", "unportable"]
        manifest |= {name: stored[name] for name in kept if name in stored}
        if self._plan.options.notes is None:
            manifest["notes"] = stored["notes"]
            with contextlib.suppress(RunError):  # They may be newer than the checkpoint's.
                manifest["notes"] = self._folder.read_manifest()["notes"]
        if not trains:
            return
        changed = {name: value for name, value in now.items() if was.get(name) != value}
        manifest["resumes"].append({"step": self._state.steps, "environment": changed})
        before = {name: now[name] if name.startswith("git_") else was.get(name) for name in now}
        if clauses := changes_of_bits(before, now, [stored, manifest]):
            message = "the run resumes, but its bits may not be an unbroken run's"
            warnings.warn(f"{'; '.join(clauses)}: {message}", stacklevel=2)

    def _write_manifest(self, result: dict[str, Any] | None = None) -> None:
        self._wait_for_frozen()
        entries = enumerate(self._state.entries[: self._published], 1)
        epochs = [{"epoch": n, "weights_sha256": entry.weights_sha256} for n, entry in entries]
        text = json_text(self._manifest | {"result": result, "epochs": epochs})
        write_atomically(self._folder.manifest, f"{text}\n".encode())

    def _has_frozen(self) -> bool:
        """Whether the folder has the frozen weights, as they were written."""
        stored = self._manifest["frozen"]
        return bool(stored) and stored["files_sha256"] == self._frozen_files_sha256()

    def _frozen_files_sha256(self) -> str:
        return files_sha256([self._folder.frozen, *self._folder.path.glob("frozen.*.orbax")])
