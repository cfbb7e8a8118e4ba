"""The loop over epochs: train, validate, keep, and ask the stop rule."""

import contextlib
import dataclasses
import signal
import sys
import time
from collections.abc import Callable

import numpy as np

from purenet.text import printable
from purenet.train._epoch import EpochRunner
from purenet.train._feed import feed_for
from purenet.train._plan import Plan
from purenet.train._progress import Progress
from purenet.train._result import EpochEnd, NonFiniteLossError
from purenet.train._signals import HeldSignals
from purenet.train._standing import Standing
from purenet.train.runs._keeper import Keeper


@dataclasses.dataclass
class Loop:
    plan: Plan
    standing: Standing
    keeper: Keeper | None
    signals: HeldSignals
    display: Progress
    on_epoch: Callable[[EpochEnd], object] | None

    def run(self) -> None:
        plan, standing, ledger = self.plan, self.standing, self.standing.ledger
        feed, sizes = feed_for(plan.examples, plan.devices, plan.stream), plan.batch_sizes()
        while standing.goes_on(plan.epochs):
            stage = ledger.stage
            self.display.compiling()
            with self.signals.released():
                explained = self.keeper is not None
                runner = EpochRunner(plan, stage, standing.train_state, feed, explained=explained)
            ledger.compile_seconds += runner.compile_seconds
            if self.keeper:
                self.keeper.note_kernels(runner.choices)
            while standing.goes_on(plan.epochs) and ledger.stage == stage:
                try:
                    self._train(runner, sizes)
                    scores = self._scores(sizes)
                except NonFiniteLossError as error:
                    if not self._turn(str(error).partition(";")[0]):
                        raise
                else:
                    self._end_epoch(scores)

    def _train(self, runner: EpochRunner, sizes: np.ndarray) -> None:
        standing, ledger = self.standing, self.standing.ledger
        done = len(standing.open_values)
        self.display.start_epoch(standing.epoch, done)
        started = time.perf_counter() - ledger.open_seconds
        steps = runner.dispatches(standing.train_state, self.plan.blocks(standing.epoch), done)
        with contextlib.closing(steps):
            for train_state, values in steps:
                ledger.open_seconds = time.perf_counter() - started
                standing.advance(train_state, values)
                self.display.advance(len(standing.open_values), standing.means(sizes)[0])
                self._between_dispatches()
        standing.train_state = self.plan.devices.here(standing.train_state)

    def _scores(self, sizes: np.ndarray) -> dict[str, float]:
        plan, standing = self.plan, self.standing
        scores = dict(zip(dict(plan.measures), standing.means(sizes), strict=True))
        if plan.validates(standing.epoch):
            self.display.validating()
            scores |= plan.validation_scores(*standing.weights, between=self._between_dispatches)
        return scores

    def _end_epoch(self, scores: dict[str, float]) -> None:
        plan, standing, ledger = self.plan, self.standing, self.standing.ledger
        self.display.end_epoch(scores, ledger.open_seconds)
        record = standing.end_epoch({"stage": ledger.stage, **scores} if plan.is_ladder else scores)
        end = EpochEnd(
            record=dict(record), train_state=standing.train_state, seconds=ledger.epoch_seconds[-1]
        )
        verdict = standing.judge(plan.stop)
        if not (verdict == "plateau" and self._turn(verdict)):
            ledger.reason = verdict
        if self.keeper:  # First, so that an error in on_epoch loses nothing.
            self.keeper.after_epoch(standing, end)
        if self.on_epoch is not None:
            with self.signals.released():
                self.on_epoch(end)

    def _between_dispatches(self) -> None:
        """Saves if it is time to, and gives way to a signal that any process has got."""
        keeper, devices = self.keeper, self.plan.devices
        number, due = devices.gathered(self.signals.poll(), bool(keeper and keeper.is_due())).max(0)
        if keeper and (number or due):
            keeper.save(self.standing)
        if number:
            self.display.clear()
            if devices.leads:
                way_on = f"; the run can be resumed from {keeper.folder.path}" if keeper else ""
                name = signal.Signals(number).name
                line = printable(f"{name} at step {self.standing.steps}{way_on}", sys.stderr)
                print(line, file=sys.stderr, flush=True)
            self.signals.deliver(int(number))

    def _turn(self, reason: str) -> bool:
        """Moves down the ladder, if it goes on."""
        standing, stage = self.standing, self.standing.ledger.stage + 1
        if stage == len(self.plan.optimizers):
            return False
        standing.train_state = self.plan.devices.here(standing.train_state)
        standing.turn(self.plan.optimizers[stage], self.plan.frozen, reason)
        best = standing.ledger.best_epoch
        self.display.say(
            f"{reason}: on with optimizer {stage + 1} of {len(self.plan.optimizers)}, from "
            f"{f'the weights of epoch {best}' if best else 'the starting weights'}"
        )
        return True
