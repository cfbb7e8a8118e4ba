"""Between the loop and its folder: when to save, and a `RunState` to and from a checkpoint.

Of many processes, only the first reads and writes, except for the shards of split weights.
"""

import contextlib
import dataclasses
import functools
import json
import os
import re
import time
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purenet import kernels
from purenet.core import Batches, TreeFile, in_background, joined, leaf_name, tree_sha256, widened
from purenet.layers.extend import without_adapter_scales
from purenet.runs import (
    Checkpoint,
    Doubt,
    Entry,
    Folder,
    Parted,
    RunError,
    RunWriter,
    another_run,
    as_json,
    orbax,
    read_frozen,
    shards_beside,
    with_shards,
    write_shards,
)
from purenet.train._dispatch import Feed
from purenet.train._job import Counters, Job, Outcome, RunState, Weights
from purenet.train._plan import Plan
from purenet.train._rerun import Rerun

_WEIGHT = re.compile("(train_state/)?(params|state)/")


def params_as_stored(plan: Plan, params: Any) -> Any:
    """Without the adapters' scales, to resume a run of purenet 0.2.0, which had no such leaves."""

    def lacks_scales() -> bytes:
        found = Folder(Path(plan.options.run_dir or "").expanduser()).checkpoint_headers()
        return b"1" if b"lora_a" in found and b"lora_scale" not in found else b""

    if plan.options.resume and isinstance(params, Mapping):
        return without_adapter_scales(params) if plan.devices.from_leader(lacks_scales) else params
    return params


def has_checkpoint(plan: Plan) -> bool:
    """Whether the call resumes a run from one."""
    if not plan.options.resume:
        return False
    folder = Folder(Path(plan.options.run_dir or "").expanduser())
    return bool(plan.devices.from_leader(lambda: b"yes" if folder.checkpoints() else None))


class Writer:
    """What the loop asks of a run's folder. This one is for a run that has none."""

    path: Path | None = None

    def restore(
        self, job: Job, state: RunState, feed: Callable[[], Feed], say: Callable[[str], None]
    ) -> tuple[Job, RunState]:
        return job, state

    def digest(self, weights: Weights) -> str | None:
        return None

    def is_due(self) -> bool:
        return False

    def begin(self, job: Job, state: RunState, entries: list[Entry]) -> None: ...
    def note_kernels(self, choices: Callable[[], list[kernels.Choice]]) -> None: ...
    def save(self, state: RunState) -> None: ...
    def add(self, state: RunState, entry: Entry) -> None: ...
    def finish(self, outcome: Outcome) -> None: ...


def open_writer(job: Job) -> contextlib.AbstractContextManager[Writer]:
    """Locks the job's folder. The writer keeps neither the job nor its state."""
    if job.plan.options.run_dir is None:
        return contextlib.nullcontext(Writer())
    with contextlib.ExitStack() as files:
        writer = Checkpoints(job, files)
        writer.files = files.pop_all()
    return writer


class Checkpoints(Writer):
    path: Path

    def __enter__(self) -> Writer:
        return self

    def __exit__(self, *error: Any) -> None:
        self.files.__exit__(*error)

    def __init__(self, job: Job, files: contextlib.ExitStack) -> None:
        """`files` gets the lock, and all that is open."""
        plan = job.plan
        self._plan, self.files, self._lead = plan, files, plan.devices.from_leader
        self._names, self._weights = job.step.names, job.weights
        self.path = Path(plan.options.run_dir or "").expanduser().absolute()
        self._saved_at = self._seen_at = time.monotonic()
        self._skipped = 0
        if plan.devices.splits:
            self._check_splitting()
        # The digest of a split array takes all processes, which must ask in one order.
        now, frozen = plan.devices.splits, job.constants
        digest = in_background(lambda: tree_sha256(frozen) if frozen else "", now=now)
        self._lead(functools.partial(self._open, job))
        self._frozen_sha256 = digest.result()
        if plan.devices.splits:
            self._check_shared_folder()

    def digest(self, weights: Any) -> str:
        """For a record. The frozen weights are not read again."""
        return "-".join(filter(None, [tree_sha256(weights), self._frozen_sha256]))

    def restore(
        self, job: Job, state: RunState, feed: Callable[[], Feed], say: Callable[[str], None]
    ) -> tuple[Job, RunState]:
        if (checkpoint := self._shared_checkpoint()) is None:
            return job, state
        job, state = self._restored(job, state, checkpoint)
        del checkpoint
        say(f"resuming {self.path} after step {state.steps}")
        if (doubt := self.doubt()).names:
            say("after an upgrade: running its first steps again")
            Rerun(self._plan, job, state, doubt, self.path).check(feed())
        return job, state

    def _restored(self, job: Job, start: RunState, checkpoint: Checkpoint) -> tuple[Job, RunState]:
        plan = self._plan
        file, entries = self._with_shards(checkpoint.file), checkpoint.entries
        ledger = dict(file.notes["ledger"])
        names = ledger.pop("names", self._names)
        self._check_batches(ledger.pop("batch", None))

        def at_stage(stage: int) -> Any:
            if not stage:
                return job.start
            return jax.eval_shape(
                job.ladder[stage].restart, job.start, start.best, job.constants, 0
            )

        like = dataclasses.replace(start, open_pieces=[file.leaves["open_values"]])
        like.train_state = at_stage(ledger["stage"])
        if "beside_best" in dict(file.structure["dict"]):
            best = entries[ledger["best_epoch"] - 1].record
            like.best_opt_state = at_stage(best.get("stage", 0) if job.ladder else 0).opt_state
        if job.constants:
            job = self._restore_frozen(job, checkpoint)
        tree = self._matched(file, _tree(like), among_others=checkpoint.holds_frozen)
        if set(names) != set(self._names):
            raise another_run(self.path, "the loss or a metric changed")
        values = tree.pop("open_values")[:, [names.index(name) for name in self._names]]
        opened: Any = {"open_pieces": [values], "open_steps": len(values)}
        tree["best_opt_state"] = tree.pop("beside_best", None)
        state = dataclasses.replace(
            start, **tree, **opened, entries=entries, counters=Counters(**ledger)
        )
        self._check_length(state.steps)
        if state.steps != plan.steps:
            state.counters.early_record = None
        for number, entry in enumerate(entries, 1):
            if not plan.is_due(number):  # It may have been validated as it was once the last.
                for name in [name for name in entry.record if name.startswith("validation_")]:
                    del entry.record[name]
        return job, state

    def doubt(self) -> Doubt:
        """Of a restored run."""
        return Doubt(*json.loads(self._lead(lambda: json.dumps(self._writer.doubt()).encode())))

    def begin(self, job: Job, state: RunState, entries: list[Entry]) -> None:
        def begin() -> None:
            # With its newest checkpoint gone, a run could otherwise end before its final weights.
            self._check_length(self._writer.folder.finished_steps() or 0)
            goes_on, tensorboard = state.goes_on(self._plan.steps), self._plan.options.tensorboard
            self.files.enter_context(
                self._writer.begin(
                    entries, step=state.steps, goes_on=goes_on, tensorboard=tensorboard
                )
            )

        self._lead(begin)
        if self._frozen_sha256 and not self._lead(lambda: b"1" * self._writer.has_frozen()):
            parted = self._parted(job.constants, lambda folder: folder.frozen)
            self._lead(lambda: self._writer.keep_frozen(parted, self._frozen_sha256))

    def note_kernels(self, choices: Callable[[], list[kernels.Choice]]) -> None:
        self._lead(lambda: self._writer.note_kernels(choices()))
        self._seen_at = time.monotonic()

    def is_due(self) -> bool:
        """Whether the next dispatch, taking as long as this one, would end too late to save."""
        before, now = self._seen_at, time.monotonic()
        self._seen_at = now
        return 2 * now - before - self._saved_at >= self._plan.options.checkpoint_seconds

    def save(self, state: RunState) -> None:
        # Weights that have just blown up must not push out the last good checkpoint.
        if not (found := state.blown_up(self._weights(state.train_state))):
            parted = self._parted(_tree(state), lambda folder: folder.next_checkpoint)
            self._lead(lambda: self._writer.save(parted, self._ledger(state)))
        elif self._skipped and self._skipped != state.steps:  # No loss has shown it since.
            warnings.warn(f"no checkpoint is written, since {found}", stacklevel=2)
        self._skipped = state.steps if found else 0
        self._saved_at = self._seen_at = time.monotonic()

    def add(self, state: RunState, entry: Entry) -> None:
        if state.counters.early_record is None:
            self._lead(lambda: self._writer.journal(entry))
        self.save(state)
        self._lead(lambda: self._writer.publish(entry))

    def finish(self, outcome: Outcome) -> None:
        weights, frozen, fields = outcome.weights, outcome.constants, vars(outcome.result)
        result = {name: fields[name] for name in ("reason", "best_epoch", "turns")}
        result["weights_sha256"] = tree_sha256(joined(weights, frozen) if frozen else weights)
        values = fields["step_values"]
        losses = {"step_values": values} if "carry" in weights else {"step_losses": values["loss"]}
        losses["steps"] = fields["history"][-1]["step"]
        parted = self._parted(weights, lambda folder: folder.weights)
        self._lead(lambda: self._writer.finish(parted, losses, result))

    def _open(self, job: Job) -> None:
        plan, options = self._plan, self._plan.options
        assert job.identity is not None
        how: Any = {"resume": options.resume, "notes": as_json(options.notes), "steps": plan.steps}
        self._writer = self.files.enter_context(
            RunWriter.opened(Folder(self.path), job.identity(), **how)
        )

    def _shared_checkpoint(self) -> Checkpoint | None:
        if self._plan.devices.processes == 1:
            return self._writer.checkpoint
        own = self._writer.checkpoint if self._plan.devices.leads else None
        journal = self._lead(lambda: own.journal if own else None)
        file = self._shared(lambda: own.file if own else None)
        return file and Checkpoint.of(file, journal)

    def _shared(self, read: Callable[[], TreeFile | None]) -> Any:
        """The leader's file. The other processes need not see the folder."""
        if self._plan.devices.processes == 1:
            return read()
        source = os.fsdecode(self._lead(lambda: os.fsencode(f.source) if (f := read()) else None))
        return TreeFile.decode(self._lead(Path(source).read_bytes), source) if source else None

    def _restore_frozen(self, job: Job, checkpoint: Checkpoint) -> Job:
        """Those that the run began with. A seed may draw other last bits on another machine."""
        notes = checkpoint.file.notes
        if checkpoint.holds_frozen:
            file = checkpoint.file.under("train_state")
        elif notes["frozen"]["weights_sha256"] != self._frozen_sha256:
            file = self._with_shards(self._shared(lambda: read_frozen(Folder(self.path), notes)))
        else:
            return job
        constants = self._matched(file, job.constants, among_others=True)
        self._frozen_sha256 = tree_sha256(constants)
        return dataclasses.replace(job, constants=constants)

    def _with_shards(self, file: TreeFile) -> TreeFile:
        devices = self._plan.devices
        return with_shards(file, devices.sharding if devices.splits else None)

    def _matched(self, file: TreeFile, wanted: Any, *, among_others: bool) -> Any:
        named = {leaf_name(path): leaf for path, leaf in jax.tree.leaves_with_path(wanted)}
        types = {name: leaf.dtype for name, leaf in named.items()}
        # The first release trained weights in the types that they came in.
        leaves = {
            name: widened(leaf) if types.get(name) == np.float32 else leaf
            for name, leaf in file.leaves.items()
            if name in types or not among_others
        }
        if (devices := self._plan.devices).splits:  # They are placed below.
            wanted = _on_devices(lambda a: jax.ShapeDtypeStruct(a.shape, a.dtype), wanted)
        try:
            tree = dataclasses.replace(file, leaves=leaves).like(wanted)
        except ValueError as error:
            was, now = (
                {name: np.shape(leaf) for name, leaf in own.items() if _WEIGHT.match(name)}
                for own in (leaves, named)
            )
            part = "optimizer" if was == now else "model"
            raise another_run(self.path, f"the {part} changed", str(error)) from None
        return _on_devices(devices.placed, tree) if devices.splits else tree

    def _parted(self, tree: Any, file: Callable[[Folder], Path]) -> Parted:
        """Each process writes its shards beside the leader's file."""
        if not self._plan.devices.splits:
            return Parted(tree)
        folder = self._lead(lambda: os.fsencode(shards_beside(file(self._writer.folder))))
        return write_shards(Path(os.fsdecode(folder)), tree)

    def _ledger(self, state: RunState) -> dict[str, Any]:
        more: dict[str, Any] = {"names": self._names}
        if isinstance(examples := self._plan.examples, Batches) and examples.newest:
            step, batch = examples.newest[0]
            more["batch"] = {"step": step, "sha256": tree_sha256(batch)}
        return vars(state.counters) | more

    def _check_splitting(self) -> None:
        orbax()
        if self._plan.devices.processes != jax.process_count():
            raise ValueError(
                "with shard_params and run_dir, mesh must hold devices of every process, since "
                "they all take part in each save"
            )

    def _check_shared_folder(self) -> None:
        path = Path(os.fsdecode(self._lead(lambda: os.fsencode(self.path))))
        if not (sees := self._plan.devices.gathered((path / ".lock").exists())).all():
            raise RunError(
                f"process {sees.argmin()} does not see {path}; with shard_params each process "
                "writes its own shards, so run_dir must be on a file system that they share"
            )

    def _check_batches(self, last: dict[str, Any] | None) -> None:
        """The manifest knows a function by its first batch, and a checkpoint by its newest."""
        examples, step = self._plan.examples, last["step"] if last else 0
        if last and step < (self._plan.steps or step + 1):
            batch = examples.values(np.arange(examples.count) + step * examples.count)
            if tree_sha256(batch) != last["sha256"]:
                raise RunError(f"cannot resume the run in {self.path}, as data({step}) changed")

    def _check_length(self, steps: int) -> None:
        plan = self._plan
        if plan.steps is not None and plan.steps < steps:
            unit, each = ("step", 1) if plan.options.steps else ("epoch", plan.order.steps_an_epoch)
            raise RunError(
                f"cannot resume with {plan.steps // each} {unit}s, as the run has reached {unit} "
                f"{-(-steps // each)}; ask for that many or more"
            )


def _tree(state: RunState) -> dict[str, Any]:
    tree = {"train_state": state.train_state, "best": state.best, "open_values": state.open_values}
    return tree if state.best_opt_state is None else tree | {"beside_best": state.best_opt_state}


def _on_devices(function: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(lambda a: a if isinstance(a, np.ndarray) else function(a), tree)
