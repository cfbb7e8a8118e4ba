"""The loop over epochs: train, validate, keep, and ask the stop rule."""

import contextlib
import dataclasses
import time
from collections.abc import Callable

import numpy as np

from purenet.train._epoch import EpochRunner
from purenet.train._feed import feed_for
from purenet.train._plan import Plan
from purenet.train._progress import Progress
from purenet.train._result import EpochEnd, NonFiniteLossError
from purenet.train._standing import Standing
from purenet.train.runs._keeper import Keeper


@dataclasses.dataclass
class Loop:
    plan: Plan
    standing: Standing
    keeper: Keeper | None
    display: Progress
    on_epoch: Callable[[EpochEnd], object] | None

    def run(self) -> None:
        plan, standing, ledger = self.plan, self.standing, self.standing.ledger
        feed, sizes = feed_for(plan.examples, plan.devices, plan.stream), plan.batch_sizes()
        while standing.goes_on(plan.epochs):
            stage = ledger.stage
            self.display.compiling()
            with self._all_saved():
                runner = EpochRunner(plan, stage, standing.train_state, feed)
            ledger.compile_seconds += runner.compile_seconds
            if self.keeper:
                self.keeper.note_kernels(runner.choices)
            while standing.goes_on(plan.epochs) and ledger.stage == stage:
                try:
                    self._train(runner, sizes)
                except NonFiniteLossError as error:
                    if not self._turn(str(error).partition(";")[0]):
                        raise
                else:
                    self._end_epoch(sizes)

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
                self._save_if_due()
        standing.train_state = self.plan.devices.here(standing.train_state)

    def _end_epoch(self, sizes: np.ndarray) -> None:
        plan, standing, ledger = self.plan, self.standing, self.standing.ledger
        scores = dict(zip(dict(plan.measures), standing.means(sizes), strict=True))
        if plan.validates(standing.epoch):
            self.display.validating()
            scores |= plan.validation_scores(*standing.weights, between=self._save_if_due)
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
            with self._all_saved():
                self.on_epoch(end)

    def _save_if_due(self) -> None:
        if self.keeper:
            self.keeper.save_if_due(self.standing)

    def _all_saved(self) -> contextlib.AbstractContextManager[None]:
        """Lets signals through at once."""
        return self.keeper.signals.released() if self.keeper else contextlib.nullcontext()

    def _turn(self, reason: str) -> bool:
        """Moves down the ladder, if it goes on."""
        standing, stage = self.standing, self.standing.ledger.stage + 1
        if stage == len(self.plan.optimizers):
            return False
        standing.train_state = self.plan.devices.here(standing.train_state)
        standing.turn(self.plan.optimizers[stage], reason)
        best = standing.ledger.best_epoch
        self.display.say(
            f"{reason}: on with optimizer {stage + 1} of {len(self.plan.optimizers)}, from "
            f"{f'the weights of epoch {best}' if best else 'the starting weights'}"
        )
        return True
