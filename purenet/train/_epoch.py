"""The host's side of an epoch: it compiles the device loop, feeds it and keeps the time."""

import dataclasses
import functools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from purenet.train._compile import jitted
from purenet.train._device_loop import Task, run_steps
from purenet.train._step import TrainState

# Long enough to hide the cost of a dispatch, short enough for the bar and for Ctrl-C.
_DISPATCH_SECONDS = 1.0


class NonFiniteLossError(FloatingPointError):
    """Training reached NaN or infinity. The message names the step, counted from 1."""


@dataclasses.dataclass(frozen=True)
class EpochValues:
    """The measures of some steps. values: (steps, measures). sizes: (steps,)."""

    values: np.ndarray
    sizes: np.ndarray

    def means(self) -> list[float]:
        """Over examples, so that a short batch weighs less."""
        return ((self.values * self.sizes[:, None]).sum(0) / self.sizes.sum()).tolist()


class EpochRunner:
    """Holds the data on the device, and one compiled program for each shape of block."""

    def __init__(
        self,
        task: Task,
        train_state: TrainState,
        data: Any,
        blocks: list[np.ndarray],
        *,
        deterministic: bool,
        cuda_graph: bool,
        steps_per_dispatch: int | None,
    ) -> None:
        self._data = jax.block_until_ready(jax.device_put(data))
        self._paced = steps_per_dispatch is None
        self._lap = task.lap
        self._stride = self._whole_laps(steps_per_dispatch or 1)
        started = time.perf_counter()
        loop = jitted(run_steps, deterministic=deterministic, cuda_graph=cuda_graph)
        zero = np.int32(0)
        self._programs = {
            # Under jax.disable_jit, a debugger can follow the steps one op at a time.
            rows.shape: functools.partial(run_steps, task)
            if jax.config.values["jax_disable_jit"]
            else loop.lower(task, train_state, self._data, rows, zero, zero).compile()
            for rows in blocks
        }
        self.compile_seconds = time.perf_counter() - started

    def run(
        self,
        train_state: TrainState,
        blocks: list[np.ndarray],
        epoch: int,
        report: Callable[[int, float], None],
    ) -> tuple[TrainState, EpochValues]:
        """Trains on all blocks, and calls `report(steps, mean loss)` after each dispatch."""
        sizes = np.concatenate([np.full(len(block), block.shape[1]) for block in blocks])
        steps_before, done, loss_sum, pieces = int(train_state.step), 0, 0.0, []
        for block in blocks:
            program, rows, start = self._programs[block.shape], jax.device_put(block), 0
            while start < len(block):
                stop, started = min(start + self._stride, len(block)), time.perf_counter()
                train_state, values = jax.block_until_ready(
                    program(train_state, self._data, rows, np.int32(start), np.int32(stop))
                )
                # A dispatch cut short by the block's end would understate the pace.
                if self._paced and stop - start == self._stride:
                    seconds = max(time.perf_counter() - started, 1e-6)
                    self._stride = self._whole_laps(self._stride * _DISPATCH_SECONDS / seconds)
                piece = np.asarray(values)[start:stop].astype(np.float64)
                _check_finite(piece[:, 0], steps_before + done, epoch)
                pieces.append(piece)
                done, start = done + len(piece), stop
                loss_sum += piece[:, 0].sum() * block.shape[1]
                report(done, loss_sum / sizes[:done].sum())
        return train_state, EpochValues(np.concatenate(pieces), sizes)

    def _whole_laps(self, steps: float) -> int:
        return max(1, int(steps / self._lap)) * self._lap


def _check_finite(losses: np.ndarray, steps_before: int, epoch: int) -> None:
    if (bad := np.flatnonzero(~np.isfinite(losses))).size:
        raise NonFiniteLossError(
            f"the loss is {losses[bad[0]]} at step {steps_before + bad[0] + 1}, in epoch {epoch}; "
            "lower the learning rate, or look for NaN and huge values in the data"
        )
