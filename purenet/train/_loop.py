"""The one loop: take steps up to the next record, validate, keep it, and ask the stop rule."""

import contextlib
import dataclasses
import functools
import math
import signal
import sys
import time
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Keyring, analysing, key_from_seed
from purenet.runs import Entry, RunError, joined_losses
from purenet.text import printable
from purenet.train._device_loop import Constants, State
from purenet.train._dispatch import Dispatcher, Feed, feed_for
from purenet.train._job import FIRST_STEPS, Job, LoopEnd, RunState, Weights
from purenet.train._progress import Progress
from purenet.train._result import BaseResult, EpochEnd, NonFiniteLossError
from purenet.train._signals import HeldSignals
from purenet.train._step import step_key
from purenet.train._writer import Writer, open_writer


class Loop:
    """`run` does it all. A sweep that trains many at once calls `advance` and `record` itself.

    A large train state must exist only once. So `state` is its one owner: `run` takes it out of the
    job, and nothing else keeps it from one dispatch to the next. The caller must not keep the job.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._plan, self.state = job, job.plan, RunState.starting(job)
        self._writer, self._signals, self._display = Writer(), HeldSignals(), Progress(False)

    def run(self) -> LoopEnd:
        plan = self._plan
        self._display = Progress(plan.options.progress if plan.devices.leads else False, plan)
        # A last signal goes on once the files are closed.
        with self._display, self._signals, open_writer(self._job) as self._writer:
            feed = self._begin()
            self._job = dataclasses.replace(self._job, start=None, identity=None)
            if self._writer.path or jax.distributed.is_initialized():
                self._signals.hold()
            try:
                while self.state.goes_on(plan.steps):
                    self._run_stage(feed)
                outcome = self.outcome()
            except NonFiniteLossError as error:
                self.name_the_cause(error)
                raise
            self._writer.finish(outcome)
        return outcome

    def advance(self, train_state: State, values: np.ndarray) -> None:
        """Takes in some more steps. values: (steps, names)."""
        state, losses = self.state, self._job.step.losses
        state.train_state = train_state  # The one before may be gone.
        if (bad := np.argwhere(~np.isfinite(values[:, : len(losses)]))).size:
            state.add(values[: bad[0, 0] + 1])
            raise self._non_finite_step(values[bad[0, 0]])
        state.add(values)

    def record(self) -> EpochEnd:
        """Closes the open steps with a record of the history, and writes a checkpoint."""
        job, plan, state, counters = self._job, self._plan, self.state, self.state.counters
        number, weights = len(state.entries) + 1, job.weights(state.train_state)
        scores = job.summarize(state.open_values, plan.order.sizes(state.steps_before, state.steps))
        if plan.is_due(number) or state.steps == plan.steps:
            scores |= self._validation(weights)
        self._display.end(scores, counters.open_seconds)
        record: dict[str, Any] = {} if plan.counts_steps else {"epoch": number}
        record["step"] = state.steps
        if job.ladder:
            record["stage"] = counters.stage
        entry = self._entry(record | scores, weights)
        shown = jax.tree.map(lambda a: a, job.show(state.train_state, job.constants))  # New dicts.
        if state.open_steps == plan.every:
            self._close(entry, weights)
        else:
            counters.early_record = entry.record
        self._writer.add(state, entry)
        return EpochEnd(record=dict(entry.record), seconds=entry.seconds, **shown)

    def outcome(self) -> LoopEnd:
        state, counters, options = self.state, self.state.counters, self._plan.options
        entries, stop, best = self._entries(), options.stop, None
        weights, opt_state = self._job.weights(state.train_state), state.train_state.opt_state
        # A last record between two checks competes here and not in `judge`, so that a run which is
        # later made longer goes on as if it had always been.
        if stop and stop.beats(
            entries[-1].record[f"validation_{stop.metric}"], counters.best_score
        ):
            best = len(entries)
        elif state.best is not None and counters.best_epoch is not None:
            weights, best = state.best, counters.best_epoch
            if state.best_opt_state is not None:  # A checkpoint of purenet 0.1 has none.
                opt_state = state.best_opt_state
        # A bad gradient shows in the next step's loss, but the last step has no next.
        if found := state.blown_up(weights):
            raise NonFiniteLossError(
                f"{found} after the last step, step {state.steps}, though the loss was finite",
                "lower the learning rate, or look for a NaN gradient, such as that of a square "
                "root at 0",
            )
        result = BaseResult(
            seed=options.seed,
            history=[entry.record for entry in entries],
            step_values=joined_losses(entries),
            compile_seconds=counters.compile_seconds,
            epoch_seconds=[entry.seconds for entry in entries],
            best_epoch=best,
            reason=counters.reason or ("steps" if options.steps else "epochs"),
            turns=counters.turns,
        )
        return LoopEnd(weights, self._job.constants, opt_state, result)

    def name_the_cause(self, error: NonFiniteLossError) -> None:
        """If a layer refuses one of the last two batches, its words replace the error's advice.

        An index that is out of range where the loss ignores it spoils only the gradient, and so
        shows one step late. If the batch before them is refused too, the model masks such values.
        """
        steps = self.state.steps
        if steps > 2 and self._refusal_of_batch(steps - 3):
            return
        for number in range(max(steps - 2, 0), steps):
            if refusal := self._refusal_of_batch(number):
                error.args = (f"{error.cause}; in the batch of step {number + 1}, {refusal}",)
                return

    def _non_finite_step(self, values: np.ndarray) -> NonFiniteLossError:
        """The error for the newest step. values: (names,)."""
        state, named = self.state, zip(self._job.step.names, values, strict=True)
        (name, value), *others = [pair for pair in named if not np.isfinite(pair[1])]
        epoch = "" if self._plan.counts_steps else f", in epoch {len(state.entries) + 1}"
        too = (
            f"also not finite: {', '.join(repr(other) for other, _ in others)}; " if others else ""
        )
        own = "" if name == self._job.step.names[0] else "look at the function that gives it, "
        return NonFiniteLossError(
            f"the {printable(name)} is {value} at step {state.steps}{epoch}",
            f"{too}{own}lower the learning rate, or look for NaN, huge values, and indices or "
            "lengths out of range in the data; pn.first_nan names the layer",
        )

    def _refusal_of_batch(self, number: int) -> ValueError | None:
        """Layers check the values that `jit` hides. No weight is read, so this costs one trace."""
        job, plan = self._job, self._plan
        block, place, _ = next(plan.order.spans(number, number + 1))
        batch = jax.device_put(plan.examples.read(block[place]))
        keys = Keyring(step_key(key_from_seed(plan.options.seed), jnp.int32(number)))

        def forward(train_state: State, constants: Constants) -> None:
            with analysing(), jax.ensure_compile_time_eval():
                job.forward(train_state, constants, batch, keys)

        with contextlib.suppress(Exception):  # Nothing may hide the error that is being explained.
            try:
                jax.eval_shape(forward, self.state.train_state, job.constants)
            except ValueError as refusal:
                return refusal
        return None

    def _begin(self) -> Feed:
        """Takes the state from the newest checkpoint, if there is one, and readies the data."""
        plan, writer = self._plan, self._writer
        # A refused resume should not first bring all the data to the device.
        feed = functools.cache(lambda: feed_for(plan.examples, plan.devices, plan.options.stream))
        self._job, self.state = writer.restore(self._job, self.state, feed, self._display.say)
        self._check_validate()
        state = self.state
        # A run that is resumed with fewer epochs may now end between two checks.
        if state.steps_before == plan.steps and not plan.is_due(len(state.entries)):
            state.entries[-1].record.update(self._validation(self._job.weights(state.train_state)))
        writer.begin(self._job, state, self._entries())
        return feed()

    def _check_validate(self) -> None:
        """The user's `validate` has no digest, so on a resume it must repeat the best score."""
        job, options = self._job, self._plan.options
        best, was = self.state.best, self.state.counters.best_score
        if options.validate is None or options.stop is None or best is None or was is None:
            return
        now = job.validate(best, job.device_constants, lambda: None)[options.stop.metric]
        if not math.isclose(now, was, rel_tol=1e-3):
            raise RunError(
                f"cannot resume, as validate changed: the {options.stop.metric} of the best "
                f"record was {was:g} and is {now:g}. Go back to what it was, or use another folder"
            )

    def _run_stage(self, feed: Feed) -> None:
        """Trains with one optimizer of the ladder, or with the only one."""
        plan, state = self._plan, self.state
        stage, first = state.counters.stage, state.steps
        self._display.compiling()
        with self._signals.released():
            dispatcher = Dispatcher(
                plan,
                self._job.step_at(stage),
                state.train_state,
                self._job.device_constants,
                feed,
                note_kernels=self._writer.note_kernels,
            )
        state.counters.compile_seconds += dispatcher.compile_seconds
        while state.goes_on(plan.steps) and state.counters.stage == stage:
            # A stage begins with arrays that the caller or the best record may hold too.
            self._run_record(dispatcher, is_shared=plan.options.lends_state or state.steps == first)

    def _run_record(self, dispatcher: Dispatcher, *, is_shared: bool) -> None:
        try:
            self._train(dispatcher, is_shared=is_shared)
            end = self.record()
        except NonFiniteLossError as error:
            if not self._turn(error.cause):
                raise
            return
        if (on_epoch := self._plan.options.on_epoch) is not None:
            with self._signals.released():  # The checkpoint is written, so an error loses nothing.
                on_epoch(end)

    def _train(self, dispatcher: Dispatcher, *, is_shared: bool) -> None:
        """Takes the steps up to the next record."""
        state, last = self.state, self._plan.next_record(self.state.steps_before)
        self._display.start(state.steps_before, state.steps, last)
        if state.steps == last:  # The run was stopped as it validated.
            return
        started = time.perf_counter() - state.counters.open_seconds
        steps = dispatcher.dispatches(state.train_state, state.steps, last, is_shared=is_shared)
        state.train_state = None  # So that it is freed as it is copied.
        with contextlib.closing(steps):
            for train_state, values in steps:
                state.counters.open_seconds = time.perf_counter() - started
                self.advance(train_state, values)
                means = zip(self._job.step.losses[:2], values.mean(0).tolist(), strict=False)
                self._display.advance(state.steps, dict(means))
                self._report(values)
                self._between_dispatches()
        state.train_state = self._plan.devices.to_default_device(state.train_state)

    def _report(self, values: np.ndarray) -> None:
        """Calls `on_steps` before any checkpoint holds these steps, so that a kill skips none."""
        if (on_steps := self._plan.options.on_steps) is not None:
            columns = zip(self._job.step.names, values.T.copy(), strict=True)
            shown = {name: column for name, column in columns if name not in self._job.hidden}
            with self._saving_on_error():
                on_steps(self.state.steps - len(values), shown)

    @contextlib.contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """For errors in which the steps since the last checkpoint are not at fault."""
        try:
            yield
        except Exception:
            if self._plan.devices.processes == 1 and self.state.open_steps:
                self._writer.save(self.state)
            raise

    def _validation(self, weights: Weights) -> dict[str, Any]:
        job = self._job
        self._display.validating()
        with self._saving_on_error():
            scores = job.validate(weights, job.device_constants, self._between_dispatches)
        for name, score in scores.items():
            if not (finite := np.isfinite(score)).all():
                raise NonFiniteLossError(
                    f"the validation {printable(name)} is {np.asarray(score)[~finite][0]}",
                    self._advice_on_score(name, weights),
                )
        return {f"validation_{name}": np.asarray(v).tolist() for name, v in scores.items()}

    def _advice_on_score(self, name: str, weights: Weights) -> str:
        if name in self._job.scores_of_data:
            return (
                "look for NaN or huge values in the validation data, or lower the learning rate; "
                "pn.first_nan names the layer"
            )
        function = self._plan.options.validate
        own = printable(getattr(function, "__name__", type(function).__name__))
        origin = f"validate={own} returned it after step {self.state.steps}"
        if found := self.state.blown_up(weights):
            return f"{origin}, when {found}; lower the learning rate, or look for a NaN gradient"
        return f"{origin}, though the weights were finite; look at how it computes {name!r}"

    def _close(self, entry: Entry, weights: Weights) -> None:
        """Adds a regular record, and asks the stop rule."""
        state, stop = self.state, self._plan.options.stop
        if not state.entries:
            first = state.open_values[:FIRST_STEPS].T.tolist()
            state.counters.first_values = dict(zip(self._job.step.names, first, strict=True))
        state.entries.append(entry)
        state.clear()
        state.counters.open_seconds = 0.0
        if stop and self._plan.is_due(len(state.entries)):
            reason = state.judge(stop, entry.record[f"validation_{stop.metric}"], weights)
            if not (reason == "plateau" and self._turn(reason)):
                state.counters.reason = reason

    def _entry(self, record: dict[str, Any], weights: Weights) -> Entry:
        return Entry(
            record=record,
            seconds=self.state.counters.open_seconds,
            losses=dict(zip(self._job.step.losses, self.state.open_values.T, strict=False)),
            weights_sha256=self._writer.digest(weights),
        )

    def _entries(self) -> list[Entry]:
        """The whole history, with a last record that came early."""
        state = self.state
        if not (early := state.counters.early_record):
            return state.entries
        return [*state.entries, self._entry(early, self._job.weights(state.train_state))]

    def _between_dispatches(self) -> None:
        """Saves if it is time to, and gives way to a signal that any process has got."""
        writer, devices = self._writer, self._plan.devices
        number, is_due = devices.all_gather(self._signals.poll(), writer.is_due()).max(0)
        if number or is_due:
            writer.save(self.state)
        if number:
            self._display.clear()
            if devices.leads:
                way_on = f"; the run can be resumed from {writer.path}" if writer.path else ""
                line = f"{signal.Signals(number).name} at step {self.state.steps}{way_on}"
                print(printable(line, sys.stderr), file=sys.stderr, flush=True)
            self._signals.deliver(int(number))

    def _turn(self, reason: str) -> bool:
        """Moves down the ladder, from the best weights. Returns False if there is no next stage."""
        job, state = self._job, self.state
        stage, best = state.counters.stage + 1, state.counters.best_epoch
        if stage >= len(job.ladder) or state.best is None:
            return False
        last = self._plan.devices.to_default_device(state.train_state)
        start = job.ladder[stage].restart(last, state.best, job.constants, state.steps_before)
        state.turn(start, reason)
        unit = "record" if self._plan.counts_steps else "epoch"
        origin = f"the weights of {unit} {best}" if best else "the starting weights"
        self._display.say(
            f"{reason}: on with optimizer {stage + 1} of {len(job.ladder)}, from {origin}"
        )
        return True
