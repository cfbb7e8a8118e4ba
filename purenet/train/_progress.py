"""What a run shows while it trains: a bar on a terminal, plain lines elsewhere."""

import sys
import time
from typing import Any, Self

from purenet.text import printable
from purenet.train._plan import Plan

_SECONDS_BETWEEN_LINES = 10.0


class Progress:
    """Follows a run on standard output. Each record leaves its scores behind."""

    def __init__(self, show: bool | None, plan: Plan | None = None, members: int = 1) -> None:
        self._bar: Any = None
        if show is not False and getattr(sys.stdout, "isatty", bool)():
            from purenet.train._bar import Bar  # Importing purenet does not load rich.

            self._bar = Bar.on_a_terminal()
        self._show, self._plan, self._members = bool(show or self._bar), plan, members
        self._title = ""
        self._run_from: tuple[float, int] | None = None  # The time and the step.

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

    def start(self, before: int, step: int, last: int) -> None:
        """The next record is of the steps from `before` to `last`, and the run is at `step`."""
        if not self._show or (plan := self._plan) is None:
            return
        if plan.counts_steps:
            self._title, whole = f"steps {before + 1}-{last}", plan.steps
        else:
            self._title, whole = f"epoch {last // (last - before)}", plan.options.epochs
        self._title += f"/{whole}" if whole else ""
        self._before, self._last, self._last_line = before, last, time.perf_counter()
        self._from, self._step = (self._last_line, step), step
        self._sums: dict[str, float] = {}
        self._run_from = self._run_from or self._from
        if self._bar is not None:
            self._bar.show(self._title, (step - before) / (last - before), "")

    def advance(self, step: int, means: dict[str, float]) -> None:
        """`means` are of the steps since the last call. It shows those of all since `start`."""
        if not self._show:
            return
        for name, mean in means.items():
            self._sums[name] = self._sums.get(name, 0) + mean * (step - self._step)
        means = {name: total / (step - self._from[1]) for name, total in self._sums.items()}
        self._step = step
        now, done, steps = time.perf_counter(), step - self._before, self._last - self._before
        pace = self._pace(self._from[1], step, now - self._from[0])
        text = "  ".join([f"{done}/{steps}", *_named(means).values(), pace])
        if self._bar is not None:
            self._bar.show(self._title, done / steps, printable(text, sys.stdout))
        elif done < steps and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            self._print(f"{self._title}  step {text}")

    def validating(self) -> None:
        if self._bar is not None:
            self._bar.show(self._title, 1, "validating")

    def end(self, scores: dict[str, Any], seconds: float) -> None:
        if not self._show:
            return
        self.clear()  # So that on_epoch can print, too.
        texts = _named({name: v for name, v in scores.items() if not isinstance(v, list)})
        held_out = [texts.pop(name) for name in list(texts) if name.startswith("validation_")]
        head = [self._title, f"{seconds:.1f} s", *texts.values()]
        # Off a terminal, a short epoch has no other line to give the speed and the time left.
        pace = [] if self._bar else [self._pace(self._before, self._last, seconds)]
        self._print("  ".join(head + pace))
        if held_out:
            self._print("  ".join([" " * len(self._title), *held_out]))

    def clear(self) -> None:
        if self._bar is not None:
            self._bar.clear()

    def _pace(self, first: int, step: int, seconds: float) -> str:
        """The speed of these steps, and the time left in the whole run."""
        assert self._plan is not None
        assert self._run_from is not None
        order, per_epoch = self._plan.order, self._plan.order.steps_an_epoch
        epoch = min(order.count, per_epoch * order.batch_size)
        seen = [n // per_epoch * epoch + n % per_epoch * order.batch_size for n in (first, step)]
        speed = self._members * (seen[1] - seen[0]) / max(seconds, 1e-9)
        rate = f"{speed:,.0f} examples/s" if speed >= 10 else f"{speed:.2g} examples/s"
        (started, start), steps = self._run_from, self._plan.steps
        if steps is None or step <= start:
            return rate
        left = (time.perf_counter() - started) / (step - start) * (steps - step)
        return f"{rate}  {_duration(left)} left"

    def _print(self, line: str) -> None:
        if self._show:
            print(printable(line, sys.stdout), flush=True)


def _named(scores: dict[str, float]) -> dict[str, str]:
    return {name: f"{name} {_number(value)}" for name, value in scores.items()}


def _number(value: float) -> str:
    return f"{value:.4f}" if value == 0 or 1e-3 <= abs(value) < 1e5 else f"{value:.2e}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
