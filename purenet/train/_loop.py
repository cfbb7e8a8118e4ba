"""The one loop: take steps up to the next record, validate, keep it, and ask the stop rule."""

import contextlib
import functools
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from purenet.runs import Entry, joined_losses
from purenet.text import printable
from purenet.train._checkpoints import Checkpoints
from purenet.train._dispatch import Dispatcher
from purenet.train._feed import Feed, feed_for
from purenet.train._loop_state import FIRST_STEPS, LoopState, blown_up, not_finite
from purenet.train._plan import Plan
from purenet.train._progress import Progress
from purenet.train._rerun import Rerun
from purenet.train._result import EpochEnd, NonFiniteLossError
from purenet.train._signals import HeldSignals
from purenet.train._task import Task


class Loop:
    """`run` does it all. A sweep that trains many at once calls `advance` and `record` itself."""

    def __init__(self, plan: Plan, task: Task) -> None:
        self.plan, self.task, first = plan, task, task.weights(task.start)
        self._at_start = not_finite(first)
        self.state = LoopState(
            train_state=task.start,
            best=first if plan.options.stop else None,
            open_pieces=[np.zeros((0, len(task.step.names)))],
        )
        self._checkpoints: Checkpoints | None = None
        self._signals, self._display = HeldSignals(), Progress(False)

    def run(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """Returns what `outcome` does."""
        plan, options = self.plan, self.plan.options
        self._display = Progress(options.progress if plan.devices.leads else False, plan)
        # A last signal goes on once the files are closed.
        with self._display, self._signals, self._folder() as feed:
            if self._checkpoints or jax.distributed.is_initialized():
                self._signals.hold()
            self.task.forget_start()
            while self.state.goes_on(plan.steps):
                self._run_stage(feed)
            weights, fields = self.outcome()
            if self._checkpoints:
                self._checkpoints.finish(weights, fields)
        return weights, fields

    def advance(self, train_state: Any, values: np.ndarray) -> None:
        """Takes in some more steps. values: (steps, names)."""
        state, losses = self.state, self.task.losses
        state.train_state = train_state  # The one before may be gone.
        if (bad := np.argwhere(~np.isfinite(values[:, : len(losses)]))).size:
            (row, column), step = bad[0], state.steps + bad[0, 0] + 1
            epoch = "" if self.plan.counts_steps else f", in epoch {len(state.entries) + 1}"
            raise NonFiniteLossError(
                f"the {printable(losses[column])} is {values[row, column]} at step {step}{epoch}",
                "lower the learning rate, or look for NaN, huge values, and indices or lengths "
                "out of range in the data; pn.first_nan names the layer",
            )
        state.add(values)

    def record(self) -> EpochEnd:
        """Closes the open steps with a record."""
        plan, state, ledger = self.plan, self.state, self.state.ledger
        number, stop, scores = len(state.entries) + 1, plan.options.stop, self._means()
        if plan.is_due(number) or state.steps == plan.steps:
            scores |= self._validation()
        self._display.end(scores, ledger.open_seconds)
        record: dict[str, Any] = {} if plan.counts_steps else {"epoch": number}
        record |= {"step": state.steps, **({"stage": ledger.stage} if self.task.ladder else {})}
        entry = self._entry(record | scores)
        shown = jax.tree.map(lambda leaf: leaf, self.task.shown(state.train_state))  # New dicts.
        if state.open_steps != plan.every:
            ledger.early_record = entry.record
        else:
            state.entries.append(entry)
            if number == 1:
                first = state.open_values[:FIRST_STEPS].T.tolist()
                ledger.first_values = dict(zip(self.task.step.names, first, strict=True))
            state.clear()
            ledger.open_seconds = 0.0
            if stop and plan.is_due(number):
                weights = self.task.weights(state.train_state)
                reason = state.judge(stop, scores[f"validation_{stop.metric}"], weights)
                if state.best is weights:
                    state.beside_best = self.task.beside(state.train_state)
                if not (reason == "plateau" and self._turn(reason)):
                    ledger.reason = reason
        if self._checkpoints:
            self._checkpoints.add(state, entry)
        return EpochEnd(record=dict(entry.record), seconds=entry.seconds, **shown)

    def outcome(self) -> tuple[dict[str, Any], dict[str, Any]]:
        """The final weights, and the fields that all results have."""
        state, ledger, stop = self.state, self.state.ledger, self.plan.options.stop
        entries, weights, best = self._entries(), self.task.weights(state.train_state), None
        # A last record between two checks competes here and not in `judge`, so that a run which is
        # later made longer goes on as if it had always been.
        if stop and stop.beats(entries[-1].record[f"validation_{stop.metric}"], ledger.best_score):
            best = len(entries)
        elif state.best is not None and ledger.best_epoch is not None:
            weights, best = state.best, ledger.best_epoch
        # A bad gradient shows in the next step's loss, but the last step has no next.
        if found := blown_up(self._at_start, weights):
            raise NonFiniteLossError(
                f"{found} after the last step, step {state.steps}, though the loss was finite",
                "lower the learning rate, or look for a NaN gradient, such as that of a square "
                "root at 0",
            )
        return weights, {
            "seed": self.plan.options.seed,
            "history": [entry.record for entry in entries],
            "step_values": joined_losses(entries),
            "compile_seconds": ledger.compile_seconds,
            "epoch_seconds": [entry.seconds for entry in entries],
            "best_epoch": best,
            "reason": ledger.reason or ("steps" if self.plan.options.steps else "epochs"),
            "turns": ledger.turns,
        }

    @contextlib.contextmanager
    def _folder(self) -> Iterator[Feed]:
        """Locks the run's folder, if it has one, and takes the state from its checkpoint."""
        plan = self.plan
        feed = functools.cache(lambda: feed_for(plan.examples, plan.devices, plan.options.stream))
        if plan.options.run_dir is None:
            yield feed()
            return
        with contextlib.ExitStack() as files:
            self._checkpoints = Checkpoints(plan, self.task, files, self._at_start)
            if restored := self._checkpoints.restored(self.state):
                self.state = state = restored
                self._display.say(f"resuming {self._checkpoints.path} after step {state.steps}")
                if (doubt := self._checkpoints.doubt()).names:
                    self._display.say("after an upgrade: running its first steps again")
                    Rerun(plan, self.task, state, doubt, self._checkpoints.path).check(feed())
                if state.best is not None and (score := state.ledger.best_score) is not None:
                    self.task.check_best(state.best, score)
                # A run that is resumed with fewer epochs may now end between two checks.
                if state.steps_before == plan.steps and not plan.is_due(len(state.entries)):
                    state.entries[-1].record.update(self._validation())
            self._checkpoints.begin(self.state, self._entries())
            yield feed()

    def _run_stage(self, feed: Feed) -> None:
        state, stage, on_epoch = self.state, self.state.ledger.stage, self.plan.options.on_epoch
        self._display.compiling()
        with self._signals.released():
            step, frozen = self.task.step_at(stage), self.task.frozen_on_devices
            dispatcher = Dispatcher(self.plan, step, state.train_state, frozen, feed)
        state.ledger.compile_seconds += dispatcher.compile_seconds
        if self._checkpoints:
            self._checkpoints.note_kernels(dispatcher.choices)
        dispatcher.forget_state()
        first = state.steps
        records_share = bool(on_epoch or self.plan.options.stop or self.task.shows_state)
        while state.goes_on(self.plan.steps) and state.ledger.stage == stage:
            try:
                self._train(dispatcher, is_shared=records_share or state.steps == first)
                end = self.record()
            except NonFiniteLossError as error:
                if not self._turn(error.cause):
                    raise
            else:
                if on_epoch is not None:  # After the checkpoint, so an error here loses nothing.
                    with self._signals.released():
                        on_epoch(end)
                del end  # It holds the state.

    def _train(self, dispatcher: Dispatcher, *, is_shared: bool) -> None:
        state, last = self.state, self.plan.next_record(self.state.steps_before)
        self._display.start(state.steps_before, state.steps, last)
        if state.steps == last:  # The run was stopped as it validated.
            return
        started = time.perf_counter() - state.ledger.open_seconds
        steps = dispatcher.dispatches(state.train_state, state.steps, last, is_shared=is_shared)
        state.train_state = None  # So that it is freed as it is copied.
        with contextlib.closing(steps):
            for train_state, values in steps:
                state.ledger.open_seconds = time.perf_counter() - started
                self.advance(train_state, values)
                means = zip(self.task.losses[:2], values.mean(0).tolist(), strict=False)
                self._display.advance(state.steps, dict(means))
                self._between_dispatches()
        state.train_state = self.plan.devices.here(state.train_state)

    def _means(self) -> dict[str, Any]:
        """Of the open steps."""
        sizes = self.plan.order.sizes(self.state.steps_before, self.state.steps)
        return self.task.means(self.state.open_values, sizes)

    def _validation(self) -> dict[str, Any]:
        self._display.validating()
        try:
            scores = self.task.validation(self.state.train_state, self._between_dispatches)
        except Exception:  # The steps since the last checkpoint are not at fault.
            if self._checkpoints and self.plan.devices.processes == 1 and self.state.open_steps:
                self._checkpoints.save(self.state)
            raise
        for name, score in scores.items():
            if not (finite := np.isfinite(score)).all():
                raise NonFiniteLossError(
                    f"the validation {printable(name)} is {np.asarray(score)[~finite][0]}",
                    "look for NaN or huge values in the validation data, or lower the learning "
                    "rate; pn.first_nan names the layer",
                )
        return {f"validation_{name}": np.asarray(v).tolist() for name, v in scores.items()}

    def _entry(self, record: dict[str, Any]) -> Entry:
        state, kept = self.state, self._checkpoints
        digest = kept.digest(self.task.weights(state.train_state)) if kept else None
        return Entry(
            record=record,
            seconds=state.ledger.open_seconds,
            losses=dict(zip(self.task.losses, state.open_values.T, strict=False)),
            weights_sha256=digest,
        )

    def _entries(self) -> list[Entry]:
        early = self.state.ledger.early_record
        return [*self.state.entries, self._entry(early)] if early else self.state.entries

    def _between_dispatches(self) -> None:
        """Saves if it is time to, and gives way to a signal that any process has got."""
        kept, devices = self._checkpoints, self.plan.devices
        number, due = devices.gathered(self._signals.poll(), bool(kept and kept.is_due())).max(0)
        if kept and (number or due):
            kept.save(self.state)
        if number:
            self._display.clear()
            if devices.leads:
                way_on = f"; the run can be resumed from {kept.path}" if kept else ""
                line = f"{signal.Signals(number).name} at step {self.state.steps}{way_on}"
                print(printable(line, sys.stderr), file=sys.stderr, flush=True)
            self._signals.deliver(int(number))

    def _turn(self, reason: str) -> bool:
        """Moves down the ladder, if it goes on."""
        state, stage, best = self.state, self.state.ledger.stage + 1, self.state.ledger.best_epoch
        if stage >= self.task.ladder or state.best is None:
            return False
        here = self.plan.devices.here(state.train_state)
        state.turn(self.task.restarted(here, state.best, state.steps_before, stage), reason)
        unit = "record" if self.plan.counts_steps else "epoch"
        self._display.say(
            f"{reason}: on with optimizer {stage + 1} of {self.task.ladder}, from "
            f"{f'the weights of {unit} {best}' if best else 'the starting weights'}"
        )
        return True
