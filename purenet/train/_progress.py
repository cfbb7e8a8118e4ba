"""What `fit` shows while it runs: a bar on a terminal, plain lines elsewhere."""

import os
import sys
import time
from typing import TYPE_CHECKING, Self

import numpy as np

if TYPE_CHECKING:
    from purenet.train._bar import Bar

_SECONDS_BETWEEN_LINES = 10.0


class Progress:
    """Follows a run on standard output. Each epoch leaves its scores behind."""

    def __init__(self, show: bool | None, *, epochs: int, blocks: list[np.ndarray]) -> None:
        terminal = _is_terminal()
        self._show = terminal if show is None else show
        self._bar: Bar | None = None
        if self._show and terminal:
            from purenet.train import _bar  # Importing purenet does not load rich.

            self._bar = _bar.Bar()
        self._epochs, self._epoch = epochs, 0
        self._steps = sum(len(block) for block in blocks)
        self._examples = sum(block.size for block in blocks)
        self._run_started = self._epoch_started = self._last_line = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._clear()

    def compiling(self) -> None:
        if self._bar is not None:
            self._bar.show("compiling", 0, "")
        else:
            self._print("compiling the training step")

    def start_epoch(self, epoch: int) -> None:
        self._epoch = epoch
        self._epoch_started = self._last_line = time.perf_counter()
        if epoch == 1:
            self._run_started = self._epoch_started
        if self._bar is not None:
            self._bar.show(self._title, 0, "")

    def advance(self, steps: int, loss: float) -> None:
        now, share = time.perf_counter(), steps / self._steps
        pace = self._pace(share, now - self._epoch_started)
        text = f"{steps}/{self._steps}  loss {_number(loss)}  {pace}"
        if self._bar is not None:
            self._bar.show(self._title, share, text)
        elif share < 1 and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            self._print(f"{self._title}  step {text}")

    def validating(self) -> None:
        if self._bar is not None:
            self._bar.show(self._title, 1, "validating")

    def end_epoch(self, scores: dict[str, float], seconds: float) -> None:
        self._clear()  # So that on_epoch can print, too.
        texts = {name: f"{name} {_number(value)}" for name, value in scores.items()}
        held_out = [texts.pop(name) for name in scores if name.startswith("validation_")]
        head = [self._title, f"{seconds:.1f} s", *texts.values()]
        # Off a terminal, a short epoch has no other line to give the speed and the time left.
        self._print("  ".join(head if self._bar else [*head, self._pace(1, seconds)]))
        if held_out:
            self._print("  ".join([" " * len(self._title), *held_out]))

    @property
    def _title(self) -> str:
        return f"epoch {self._epoch}/{self._epochs}"

    def _pace(self, share: float, seconds: float) -> str:
        """This epoch's speed, and the time left in the whole run."""
        speed = share * self._examples / max(seconds, 1e-9)
        done = self._epoch - 1 + share
        left = (time.perf_counter() - self._run_started) / done * (self._epochs - done)
        rate = f"{speed:,.0f}" if speed >= 10 else f"{speed:.2g}"
        return f"{rate} examples/s  {_duration(left)} left"

    def _clear(self) -> None:
        if self._bar is not None:
            self._bar.clear()

    def _print(self, line: str) -> None:
        if self._show:
            print(line, flush=True)


def _is_terminal() -> bool:
    isatty = getattr(sys.stdout, "isatty", None)
    return isatty is not None and isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.2e}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
