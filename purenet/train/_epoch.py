"""The host's side of an epoch: it compiles the device loop, and calls it about once a second."""

import contextlib
import functools
import time
from collections.abc import Generator
from typing import Any

import jax
import numpy as np

from purenet import kernels
from purenet.core import up_to_date
from purenet.kernels.extend import checks_kernels, trace_for_both
from purenet.train._device_loop import run_steps
from purenet.train._feed import Feed
from purenet.train._plan import Plan
from purenet.train._step import TrainState

# Long enough to hide the cost of a dispatch, short enough for the bar and for Ctrl-C.
_DISPATCH_SECONDS = 1.0
# On a CPU each dispatch gets its scratch memory anew from the system, which for a large batch costs
# half a step. So slow steps go several at a time.
_LEAST_STEPS, _LONGEST_SECONDS = 8, 4.0


class Pace:
    """How many steps to take in one dispatch."""

    def __init__(self, plan: Plan) -> None:
        self._devices, self._inner_steps = plan.devices, plan.inner_steps
        self._is_fixed = plan.steps_per_dispatch is not None
        self._stride = plan.steps_per_dispatch or plan.inner_steps

    def spans(self, steps: int) -> Generator[tuple[int, int], None, None]:
        start = 0
        while start < steps:
            stop = min(start + self._stride, steps)
            yield start, stop
            start = stop

    def note(self, steps: int, seconds: float) -> None:
        # A dispatch cut short by its chunk's end would understate the pace.
        if not self._is_fixed and steps == self._stride:
            rate = min(steps / max(seconds, 1e-6), 1e6)
            wanted = max(rate * _DISPATCH_SECONDS, min(_LEAST_STEPS, rate * _LONGEST_SECONDS))
            stride = max(1, int(wanted / self._inner_steps)) * self._inner_steps
            self._stride = int(self._devices.gathered(stride).min())


class EpochRunner:
    """One optimizer's compiled programs, one for each size of batch."""

    def __init__(
        self, plan: Plan, stage: int, train_state: TrainState, feed: Feed, *, explained: bool
    ) -> None:
        """`explained` says that `choices` will be called, which then needs no trace of its own."""
        self._devices, self._feed, self._pace = plan.devices, feed, Pace(plan)
        steps = functools.partial(run_steps, plan.task(stage))
        loop = plan.loop(steps)
        self._jitted = loop.jitted
        train_state, zero = plan.devices.everywhere(train_state), np.int32(0)
        self._arguments = {
            chunk.size: (train_state, chunk.data, chunk.rows, zero, zero)
            for chunk in map(feed.blank, plan.blocks(None))
        }
        started = time.perf_counter()
        if checks_kernels():  # All at once, where the compiler would come upon one after another.
            self.choices()
            explained = True
        trace = functools.partial(trace_for_both, loop.jitted) if explained else loop.jitted.trace
        self._programs: dict[int, Any] = {
            # Under jax.disable_jit, a debugger can follow the steps one op at a time.
            size: steps
            if jax.config.values["jax_disable_jit"]
            else loop.compile(up_to_date(trace, *arguments), *arguments)
            for size, arguments in self._arguments.items()
        }
        self.compile_seconds = time.perf_counter() - started

    def choices(self) -> list[kernels.Choice]:
        """The path that each op of the step takes."""
        explained = (kernels.explain(self._jitted, *given) for given in self._arguments.values())
        return list(dict.fromkeys(choice for choices in explained for choice in choices))

    def dispatches(
        self, train_state: TrainState, blocks: list[np.ndarray], done: int
    ) -> Generator[tuple[TrainState, np.ndarray], None, None]:
        """Trains on the batches after the first `done`. Yields the state and (steps, measures)."""
        train_state = self._devices.everywhere(train_state)
        with contextlib.closing(self._feed.chunks(blocks, done)) as chunks:
            for data, rows, steps, size in chunks:
                for start, stop in self._pace.spans(steps):
                    started, bounds = time.perf_counter(), (np.int32(start), np.int32(stop))
                    train_state, values = jax.block_until_ready(
                        self._programs[size](train_state, data, rows, *bounds)
                    )
                    self._pace.note(stop - start, time.perf_counter() - started)
                    yield train_state, np.asarray(values)[start:stop].astype(np.float64)
