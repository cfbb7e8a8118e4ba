"""The one loop: take steps up to the next record, validate, keep it, and ask the stop rule."""

import contextlib
import functools
import signal
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from purenet.core import Keyring, analysing, key_from_seed
from purenet.runs import joined_losses
from purenet.text import printable
from purenet.train._device_loop import Constants, State
from purenet.train._dispatch import Dispatcher, Feed, feed_for
from purenet.train._job import Job, LoopEnd, RunState
from purenet.train._progress import Progress
from purenet.train._result import BaseResult, EpochEnd, NonFiniteLossError
from purenet.train._resume import resume
from purenet.train._signals import HeldSignals
from purenet.train._step import step_key
from purenet.train._writer import Writer


class Loop:
    """`run` does it all. A sweep that trains many at once calls `advance` and `record` itself.

    A large train state must exist only once. So `state` is its one owner: `run` takes it out of the
    job, and nothing else keeps it from one dispatch to the next.
    """

    def __init__(self, job: Job) -> None:
        self._job, self._plan = job, job.plan
        self.state = RunState(job)
        self._signals = HeldSignals()
        self._display = Progress(False, job.plan)
        self._writer: Writer | None = None

    def run(self) -> LoopEnd:
        plan, options = self._plan, self._plan.options
        self._display = Progress(options.progress if plan.devices.leads else False, plan)
        # A refused resume should not first bring all the data to the device.
        get_feed = functools.cache(lambda: feed_for(plan.examples, plan.devices, options.stream))
        # A last signal goes on once the files are closed.
        with self._display, self._signals, contextlib.ExitStack() as files:
            if options.run_dir is not None:
                self._open_folder(files, get_feed)
            feed = get_feed()
            self._job.start = self._job.identity = None  # Both hold the starting state.
            if self._writer or jax.distributed.is_initialized():
                self._signals.hold()
            try:
                while self.state.goes_on(plan.steps):
                    self._run_stage(feed)
                outcome = self.outcome()
            except NonFiniteLossError as error:
                self.name_the_cause(error)
                raise
            if self._writer:
                self._writer.finish(outcome)
        return outcome

    def advance(self, train_state: State, values: np.ndarray) -> None:
        """Takes in some more steps, up to one that is not finite. values: (steps, names)."""
        state, first = self.state, self.state.steps
        bad = np.flatnonzero(~np.isfinite(values[:, : len(self._job.step.losses)]).all(1))
        values = values[: bad[0] + 1] if bad.size else values
        state.train_state = train_state  # The one before may have been donated.
        state.steps = first + len(values)
        state.open_pieces.append(values)
        if bad.size:
            if not self._has_next_stage():  # A tracker must show what led up to the error.
                self._call_on_steps(first, values[:-1])
            raise self._non_finite_step(values[-1])

    def record(self) -> EpochEnd:
        """Adds a record of the open steps to the history, and writes a checkpoint."""
        job, plan, state, stop = self._job, self._plan, self.state, self._plan.options.stop
        number = len(state.entries) + 1
        scores = job.summarize(state.open_values, plan.order.sizes(state.steps_before, state.steps))
        if plan.is_due(number) or state.steps == plan.steps:
            scores |= self._validation()
        self._display.end(scores, state.open_seconds)
        record: dict[str, Any] = {} if plan.counts_steps else {"epoch": number}
        record["step"] = state.steps
        if job.ladder:
            record["stage"] = state.stage
        shown = jax.tree.map(lambda a: a, job.show(state.train_state, job.constants))  # New dicts.
        end = EpochEnd(record=record | scores, seconds=state.open_seconds, **shown)
        is_regular = state.steps - state.steps_before == plan.every
        state.add_record(record | scores)
        if is_regular:
            state.close_steps()
            reason = state.judge(stop) if stop and plan.is_due(number) else None
            if reason == "plateau" and self._has_next_stage():
                self._turn(reason)
            else:
                state.reason = reason
        if self._writer:
            self._writer.add_record()
        return end

    def outcome(self) -> LoopEnd:
        state, options, stop = self.state, self._plan.options, self._plan.options.stop
        history = [entry.record for entry in state.entries]
        weights, opt_state = state.weights, state.train_state.opt_state
        best = state.best_epoch
        # A last record between two checks competes here and not in `judge`, so that a run which is
        # later made longer goes on as if it had always been.
        if stop and stop.beats(history[-1][f"validation_{stop.metric}"], state.best_score):
            best = len(history)
        elif best:
            weights = state.best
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
            history=history,
            step_values=joined_losses(state.entries),
            compile_seconds=state.compile_seconds,
            epoch_seconds=[entry.seconds for entry in state.entries],
            best_epoch=best,
            reason=state.reason or ("steps" if options.steps else "epochs"),
            turns=state.turns,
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

    def _open_folder(self, files: contextlib.ExitStack, get_feed: Callable[[], Feed]) -> None:
        """Takes the state from the newest checkpoint, if there is one."""
        plan, state = self._plan, self.state
        writer = Writer(state, files)
        checkpoint = resume(state, writer.identity, get_feed, self._display.say)
        # A run that is resumed with fewer epochs may now end between two checks.
        has_ended = state.steps == plan.steps and not state.open_pieces
        if has_ended and not plan.is_due(len(state.entries)):
            state.entries[-1].record.update(self._validation())
        writer.begin(checkpoint)
        self._writer = writer

    def _run_stage(self, feed: Feed) -> None:
        """Trains with one optimizer of the ladder, or with the only one."""
        job, plan, state, options = self._job, self._plan, self.state, self._plan.options
        stage, first = state.stage, state.steps
        self._display.compiling()
        with self._signals.released():
            dispatcher = Dispatcher(
                plan,
                job.step_at(stage),
                state.train_state,
                job.device_constants,
                feed,
                note_kernels=self._writer.note_kernels if self._writer else None,
            )
        state.compile_seconds += dispatcher.compile_seconds
        # The user's code or the stop rule may keep the state that a record ends with.
        is_lent = any(each is not None for each in (options.on_epoch, options.validate, state.best))
        while state.goes_on(plan.steps) and state.stage == stage:
            try:
                # A stage begins with arrays that the caller or the best record may hold too.
                self._train(dispatcher, is_shared=is_lent or state.steps == first)
                end = self.record()
            except NonFiniteLossError as error:
                if not self._has_next_stage():
                    raise
                self._turn(error.cause)
                return
            if options.on_epoch is not None:
                with self._signals.released():  # After the checkpoint, an error loses nothing.
                    options.on_epoch(end)
            del end  # It holds the state.

    def _train(self, dispatcher: Dispatcher, *, is_shared: bool) -> None:
        """Takes the steps up to the next record."""
        state = self.state
        last = self._plan.next_record(state.steps_before)
        self._display.start(state.steps_before, state.steps, last)
        if state.steps == last:  # The run was stopped as it validated.
            return
        started = time.perf_counter() - state.open_seconds
        steps = dispatcher.dispatches(state.train_state, state.steps, last, is_shared=is_shared)
        state.train_state = None  # So that it is freed as it is copied.
        with contextlib.closing(steps):
            for train_state, values in steps:
                state.open_seconds = time.perf_counter() - started
                self.advance(train_state, values)
                means = zip(self._job.step.losses[:2], values.mean(0).tolist(), strict=False)
                self._display.advance(state.steps, dict(means))
                with self._saving_on_error():  # Before their checkpoint, so a kill skips none.
                    self._call_on_steps(state.steps - len(values), values)
                self._between_dispatches()
        state.train_state = self._plan.devices.to_default_device(state.train_state)

    def _call_on_steps(self, first: int, values: np.ndarray) -> None:
        if (on_steps := self._plan.options.on_steps) is not None and len(values):
            columns = zip(self._job.step.names, values.T.copy(), strict=True)
            on_steps(first, {name: own for name, own in columns if name not in self._job.hidden})

    def _validation(self) -> dict[str, Any]:
        self._display.validating()
        with self._saving_on_error():
            scores = self._job.scores(self.state.weights, self._between_dispatches)
        for name, score in scores.items():
            if not (finite := np.isfinite(score)).all():
                cause = f"the validation {printable(name)} is {np.asarray(score)[~finite][0]}"
                raise NonFiniteLossError(cause, self._advice_on_score(name))
        return {f"validation_{name}": np.asarray(v).tolist() for name, v in scores.items()}

    @contextlib.contextmanager
    def _saving_on_error(self) -> Iterator[None]:
        """For errors in which the steps since the last checkpoint are not at fault."""
        try:
            yield
        except Exception:
            if self._writer and self._plan.devices.processes == 1 and self.state.open_pieces:
                self._writer.save()
            raise

    def _between_dispatches(self) -> None:
        """Saves if it is time to, and gives way to a signal that any process has got."""
        writer, devices = self._writer, self._plan.devices
        is_due = writer.is_due() if writer else False
        number, is_due = devices.all_gather(self._signals.poll(), is_due).max(0)
        if writer and (number or is_due):
            writer.save()
        if number:
            self._display.clear()
            if devices.leads:
                way_on = f"; the run can be resumed from {self._plan.folder.path}" if writer else ""
                line = f"{signal.Signals(number).name} at step {self.state.steps}{way_on}"
                print(printable(line, sys.stderr), file=sys.stderr, flush=True)
            self._signals.deliver(int(number))

    def _has_next_stage(self) -> bool:
        return self.state.stage + 1 < len(self._job.ladder)

    def _turn(self, reason: str) -> None:
        """Moves down the ladder, and says so."""
        state, stages = self.state, len(self._job.ladder)
        state.turn(reason)
        unit = "record" if self._plan.counts_steps else "epoch"
        best = f"weights of {unit} {state.best_epoch}" if state.best_epoch else "starting weights"
        self._display.say(
            f"{reason}: on with optimizer {state.stage + 1} of {stages}, from the {best}"
        )

    def _non_finite_step(self, values: np.ndarray) -> NonFiniteLossError:
        """The error for the newest step. values: (names,)."""
        state = self.state
        named = zip(self._job.step.names, values, strict=True)
        (name, value), *others = [pair for pair in named if not np.isfinite(pair[1])]
        epoch = "" if self._plan.counts_steps else f", in epoch {len(state.entries) + 1}"
        too = f"also not finite: {', '.join(map(repr, dict(others)))}; " if others else ""
        own = "" if name == self._job.step.names[0] else "look at the function that gives it, "
        return NonFiniteLossError(
            f"the {printable(name)} is {value} at step {state.steps}{epoch}",
            f"{too}{own}lower the learning rate, or look for NaN, huge values, and indices or "
            "lengths out of range in the data; pn.first_nan names the layer",
        )

    def _advice_on_score(self, name: str) -> str:
        if name in self._job.scores_of_data:
            return (
                "look for NaN or huge values in the validation data, or lower the learning rate; "
                "pn.first_nan names the layer"
            )
        function = self._plan.options.validate
        own = printable(getattr(function, "__name__", type(function).__name__))
        origin = f"validate={own} returned it after step {self.state.steps}"
        if found := self.state.blown_up(self.state.weights):
            return f"{origin}, when {found}; lower the learning rate, or look for a NaN gradient"
        return f"{origin}, though the weights were finite; look at how it computes {name!r}"

    def _refusal_of_batch(self, number: int) -> ValueError | None:
        """Layers check the values that `jit` hides. No weight is read, so this costs one trace."""
        job, plan = self._job, self._plan
        block, place, _ = next(plan.order.spans(number, number + 1))
        batch = jax.device_put(plan.examples.read(block[place]))
        keys = Keyring(step_key(key_from_seed(plan.options.seed), jnp.int32(number)))

        def forward(train_state: State, constants: Constants) -> None:
            with analysing(), jax.ensure_compile_time_eval():
                job.forward(train_state, constants, batch, keys)

        try:
            jax.eval_shape(forward, self.state.train_state, job.constants)
        except Exception as error:  # Nothing may hide the error that is being explained.
            return error if isinstance(error, ValueError) else None
        return None
