"""What `fit` shows while it runs: a bar on a terminal, plain lines elsewhere."""

import os
import sys
import time
from typing import TYPE_CHECKING, Any, Self

from purenet.text import printable

if TYPE_CHECKING:
    from purenet.train._bar import Bar

_SECONDS_BETWEEN_LINES = 10.0


class Progress:
    """Follows a run on standard output. Each epoch leaves its scores behind."""

    def __init__(self, show: bool | None, *, epochs: int | None, sizes: Any) -> None:
        """sizes: the examples in each batch of an epoch."""
        terminal = _is_terminal()
        self._show = terminal if show is None else show
        self._bar: Bar | None = None
        if self._show and terminal:
            from purenet.train import _bar  # Importing purenet does not load rich.

            self._bar = _bar.Bar()
        self._epochs, self._epoch = epochs, 0
        self._steps, self._examples = len(sizes), int(sum(sizes))
        self._run_started = self._epoch_started = self._last_line = 0.0
        # Where a resumed run, and its present epoch, began: in epochs.
        self._run_from: float | None = None
        self._epoch_from = 0.0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.clear()

    def compiling(self) -> None:
        if self._bar is not None:
            self._bar.show("compiling", 0, "")
        else:
            self._print("compiling the training step")

    def say(self, line: str) -> None:
        self.clear()
        self._print(line)

    def start_epoch(self, epoch: int, steps_done: int) -> None:
        self._epoch, self._epoch_from = epoch, steps_done / self._steps
        self._epoch_started = self._last_line = time.perf_counter()
        if self._run_from is None:
            self._run_started, self._run_from = self._epoch_started, epoch - 1 + self._epoch_from
        if self._bar is not None:
            self._bar.show(self._title, self._epoch_from, "")

    def advance(self, steps: int, loss: float) -> None:
        now, share = time.perf_counter(), steps / self._steps
        pace = self._pace(self._epoch_from, share, now - self._epoch_started)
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
        self.clear()  # So that on_epoch can print, too.
        texts = {name: f"{name} {_number(value)}" for name, value in scores.items()}
        held_out = [texts.pop(name) for name in scores if name.startswith("validation_")]
        head = [self._title, f"{seconds:.1f} s", *texts.values()]
        # Off a terminal, a short epoch has no other line to give the speed and the time left.
        self._print("  ".join(head if self._bar else [*head, self._pace(0, 1, seconds)]))
        if held_out:
            self._print("  ".join([" " * len(self._title), *held_out]))

    @property
    def _title(self) -> str:
        return f"epoch {self._epoch}" + (f"/{self._epochs}" if self._epochs else "")

    def _pace(self, start: float, share: float, seconds: float) -> str:
        """This epoch's speed, and the time left in the whole run."""
        speed = (share - start) * self._examples / max(seconds, 1e-9)
        rate = f"{speed:,.0f}" if speed >= 10 else f"{speed:.2g}"
        done = self._epoch - 1 + share
        done_here = done - (self._run_from or 0)
        if self._epochs is None or done_here <= 0:
            return f"{rate} examples/s"
        left = (time.perf_counter() - self._run_started) / done_here * (self._epochs - done)
        return f"{rate} examples/s  {_duration(left)} left"

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.clear()

    def _print(self, line: str) -> None:
        if self._show:
            print(printable(line, sys.stdout), flush=True)


def _is_terminal() -> bool:
    isatty = getattr(sys.stdout, "isatty", None)
    return isatty is not None and isatty() and os.environ.get("TERM") not in ("dumb", "unknown")


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.2e}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
