"""Between the loop and its folder: when to save, and a `LoopState` to and from a checkpoint.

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
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import jax
import numpy as np

from purenet import kernels
from purenet.core import Batches, TreeFile, in_background, leaf_name, tree_sha256, widened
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
    environment,
    orbax,
    read_frozen,
    shards_beside,
    with_shards,
    write_shards,
)
from purenet.train._loop_state import Ledger, LoopState, blown_up
from purenet.train._plan import Plan
from purenet.train._task import Task

_WEIGHT = re.compile("(train_state/)?(params|state)/")


def params_as_stored(plan: Plan, params: Any) -> Any:
    """Without the adapters' scales, to resume a run of purenet 0.2.0, which had no such leaves."""

    def lacks_scales() -> bytes:
        found = Folder(Path(plan.options.run_dir or "").expanduser()).checkpoint_headers()
        return b"1" if b"lora_a" in found and b"lora_scale" not in found else b""

    if plan.options.resume and isinstance(params, Mapping):
        return without_adapter_scales(params) if plan.devices.from_leader(lacks_scales) else params
    return params


class Checkpoints:
    def __init__(self, plan: Plan, task: Task, files: contextlib.ExitStack, at_start: Any) -> None:
        """`files` gets the lock, and all that is open. `at_start` is for `blown_up`."""
        self._plan, self._task, self._files = plan, task, files
        self._lead, self._at_start = plan.devices.from_leader, at_start
        self.path = Path(plan.options.run_dir or "").expanduser().absolute()
        self._saved_at = self._seen_at = time.monotonic()
        self._skipped = 0
        if plan.devices.splits:
            self._check_splitting()
        # The digest of a split array takes all processes, which must ask in one order.
        now, frozen = plan.devices.splits, task.frozen_weights
        given = in_background(task.given_sha256, now=now)
        digest = in_background(lambda: tree_sha256(frozen) if frozen else "", now=now)
        self._lead(functools.partial(self._open, given))
        self._frozen_sha256 = digest.result()
        if plan.devices.splits:
            self._check_shared_folder()

    def digest(self, weights: Any) -> str:
        """For a record. The frozen weights are not read again."""
        return "-".join(filter(None, [tree_sha256(weights), self._frozen_sha256]))

    def restored(self, start: LoopState) -> LoopState | None:
        plan, task, checkpoint = self._plan, self._task, self._shared_checkpoint()
        if checkpoint is None:
            return None
        file, entries = self._with_shards(checkpoint.file), checkpoint.entries
        ledger = dict(file.notes["ledger"])
        names = ledger.pop("names", task.step.names)
        self._check_batches(ledger.pop("batch", None))

        def at_stage(stage: int) -> Any:
            restart = functools.partial(task.restarted, step=0, stage=stage)
            return jax.eval_shape(restart, task.start, start.best) if stage else task.start

        like = dataclasses.replace(start, open_pieces=[file.leaves["open_values"]])
        like.train_state = at_stage(ledger["stage"])
        if "beside_best" in dict(file.structure["dict"]):
            best = entries[ledger["best_epoch"] - 1].record
            like.beside_best = task.beside(at_stage(best.get("stage", 0) if task.ladder else 0))
        if task.frozen_weights:
            self._restore_frozen(checkpoint)
        tree = self._matched(file, _tree(like), among_others=checkpoint.holds_frozen)
        if set(names) != set(task.step.names):
            raise another_run(self.path, "the loss or a metric changed")
        values = tree.pop("open_values")[:, [names.index(name) for name in task.step.names]]
        opened: Any = {"open_pieces": [values], "open_steps": len(values)}
        state = LoopState(**tree, **opened, entries=entries, ledger=Ledger(**ledger))
        self._check_length(state.steps)
        if state.steps != plan.steps:
            state.ledger.early_record = None
        for number, entry in enumerate(entries, 1):
            if not plan.is_due(number):  # It may have been validated as it was once the last.
                for name in [name for name in entry.record if name.startswith("validation_")]:
                    del entry.record[name]
        return state

    def doubt(self) -> Doubt:
        """Of a restored run."""
        return Doubt(*json.loads(self._lead(lambda: json.dumps(self._writer.doubt()).encode())))

    def begin(self, state: LoopState, entries: list[Entry]) -> None:
        def begin() -> None:
            # With its newest checkpoint gone, a run could otherwise end before its final weights.
            self._check_length(self._writer.folder.finished_steps() or 0)
            goes_on, tensorboard = state.goes_on(self._plan.steps), self._plan.options.tensorboard
            self._files.enter_context(
                self._writer.begin(
                    entries, step=state.steps, goes_on=goes_on, tensorboard=tensorboard
                )
            )

        self._lead(begin)
        if self._frozen_sha256 and not self._lead(lambda: b"1" * self._writer.has_frozen()):
            parted = self._parted(self._task.frozen_weights, lambda folder: folder.frozen)
            self._lead(lambda: self._writer.keep_frozen(parted, self._frozen_sha256))

    def note_kernels(self, choices: Callable[[], list[kernels.Choice]]) -> None:
        self._lead(lambda: self._writer.note_kernels(choices()))
        self._seen_at = time.monotonic()

    def is_due(self) -> bool:
        """Whether the next dispatch, taking as long as this one, would end too late to save."""
        before, now = self._seen_at, time.monotonic()
        self._seen_at = now
        return 2 * now - before - self._saved_at >= self._plan.options.checkpoint_seconds

    def save(self, state: LoopState) -> None:
        # Weights that have just blown up must not push out the last good checkpoint.
        if not (found := blown_up(self._at_start, self._task.weights(state.train_state))):
            parted = self._parted(_tree(state), lambda folder: folder.next_checkpoint)
            self._lead(lambda: self._writer.save(parted, self._ledger(state)))
        elif self._skipped and self._skipped != state.steps:  # No loss has shown it since.
            warnings.warn(f"no checkpoint is written, since {found}", stacklevel=2)
        self._skipped = state.steps if found else 0
        self._saved_at = self._seen_at = time.monotonic()

    def add(self, state: LoopState, entry: Entry) -> None:
        if state.ledger.early_record is None:
            self._lead(lambda: self._writer.journal(entry))
        self.save(state)
        self._lead(lambda: self._writer.publish(entry))

    def finish(self, weights: Any, fields: Mapping[str, Any]) -> None:
        result = {name: fields[name] for name in ("reason", "best_epoch", "turns")}
        result["weights_sha256"] = tree_sha256(self._task.whole(weights))
        losses = self._task.stored_values(fields["step_values"])
        losses["steps"] = fields["history"][-1]["step"]
        parted = self._parted(weights, lambda folder: folder.weights)
        self._lead(lambda: self._writer.finish(parted, losses, result))

    def _open(self, given: Future[dict[str, Any]]) -> None:
        plan, options = self._plan, self._plan.options
        settings = {
            "seed": options.seed,
            "batch_size": plan.order.batch_size,
            "epochs": options.epochs,
            "steps": options.steps,
            "records": "by step" if plan.counts_steps else "by epoch",
            "validate_every": plan.every if plan.counts_steps else None,
            "shuffle": bool(plan.order.shuffle),
            "drop_remainder": bool(plan.order.drop_remainder),
            "stop": options.stop and dataclasses.asdict(options.stop),
            "kernels": kernels.current_implementation(),
            "deterministic": bool(options.deterministic),
        }
        around = environment(plan.devices.mesh, splits=plan.devices.splits)
        identity = self._task.identity(as_json(settings), around)
        identity.settings.update(given.result())
        how: Any = {"resume": options.resume, "notes": as_json(options.notes), "steps": plan.steps}
        self._writer = self._files.enter_context(
            RunWriter.opened(Folder(self.path), identity, **how)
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

    def _restore_frozen(self, checkpoint: Checkpoint) -> None:
        """Those that the run began with. A seed may draw other last bits on another machine."""
        task, notes = self._task, checkpoint.file.notes
        if checkpoint.holds_frozen:
            file = checkpoint.file.under("train_state")
        elif notes["frozen"]["weights_sha256"] != self._frozen_sha256:
            file = self._with_shards(self._shared(lambda: read_frozen(Folder(self.path), notes)))
        else:
            return
        task.freeze(self._matched(file, task.frozen_weights, among_others=True))
        self._frozen_sha256 = tree_sha256(task.frozen_weights)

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

    def _ledger(self, state: LoopState) -> dict[str, Any]:
        more: dict[str, Any] = {"names": self._task.step.names}
        if isinstance(examples := self._plan.examples, Batches) and examples.newest:
            step, batch = examples.newest[0]
            more["batch"] = {"step": step, "sha256": tree_sha256(batch)}
        return vars(state.ledger) | more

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


def _tree(state: LoopState) -> dict[str, Any]:
    tree = {"train_state": state.train_state, "best": state.best, "open_values": state.open_values}
    return tree if state.beside_best is None else tree | {"beside_best": state.beside_best}


def _on_devices(function: Callable[[Any], Any], tree: Any) -> Any:
    return jax.tree.map(lambda a: a if isinstance(a, np.ndarray) else function(a), tree)
