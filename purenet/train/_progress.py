"""What a run shows while it trains: a bar on a terminal or in a notebook, plain lines elsewhere."""

import contextvars
import html
import importlib
import sys
import time
from collections.abc import Mapping
from typing import Any, Self

from purenet.text import notebook_shell, printable
from purenet.train._plan import Plan

_SECONDS_BETWEEN_LINES = 10.0
_SECONDS_BETWEEN_DRAWINGS = 0.2  # A notebook drops output that comes too fast.
_WIDEST_BAR = 40
_TEXT_WIDTH = 64  # Room for the title and the figures, so that the bar keeps its width.
HEADING = contextvars.ContextVar[str | None]("heading", default=None)
"""A line that a run shows first, to tell it from the others of its grid."""


class Progress:
    """Follows a run on standard output. Each record leaves its scores behind."""

    def __init__(self, show: bool | None, plan: Plan, members: int = 1) -> None:
        """`members` is the number of runs that train at once."""
        self._bar = None if show is False else _bar()
        self._show, self._plan, self._members = bool(show or self._bar), plan, members
        self._title = ""
        self._run_from: tuple[float, int] | None = None  # The time and step of the first `start`.

    def __enter__(self) -> Self:
        if heading := HEADING.get():
            self.say(heading)
        return self

    def __exit__(self, *_: object) -> None:
        if self._bar is not None:
            self._bar.close()

    def say(self, line: str) -> None:
        self.clear()
        if self._show:
            print(printable(line, sys.stdout), flush=True)

    def compiling(self) -> None:
        self._draw("compiling", 0)
        if self._bar is None:
            self.say("compiling the training step")

    def start(self, before: int, step: int, last: int) -> None:
        """The next record is of the steps from `before` to `last`, and the run is at `step`."""
        if not self._show:
            return
        plan = self._plan
        if plan.counts_steps:
            self._title, whole = f"steps {before + 1}-{last}", plan.steps
        else:
            self._title, whole = f"epoch {last // (last - before)}", plan.options.epochs
        self._title += f"/{whole}" if whole else ""
        self._before, self._last, self._last_line = before, last, time.perf_counter()
        self._from, self._step = (self._last_line, step), step
        self._sums: dict[str, float] = {}
        self._run_from = self._run_from or self._from
        self._draw(self._title, (step - before) / (last - before))

    def advance(self, step: int, means: Mapping[str, float]) -> None:
        """`means` are of the steps since the last call. It shows those of all since `start`."""
        if not self._show:
            return
        (started, first), now = self._from, time.perf_counter()
        for name, mean in means.items():
            self._sums[name] = self._sums.get(name, 0) + mean * (step - self._step)
        self._step, done, steps = step, step - self._before, self._last - self._before
        scores = [_score(name, total / (step - first)) for name, total in self._sums.items()]
        text = "  ".join([f"{done}/{steps}", *scores, self._pace(first, step, now - started)])
        self._draw(self._title, done / steps, text)
        if self._bar is None and done < steps and now - self._last_line >= _SECONDS_BETWEEN_LINES:
            self._last_line = now
            self.say(f"{self._title}  step {text}")

    def validating(self) -> None:
        self._draw(self._title, 1, "validating")

    def end(self, scores: Mapping[str, Any], seconds: float) -> None:
        if not self._show:
            return
        self._draw(self._title, 1)
        texts = {name: _score(name, v) for name, v in scores.items() if not isinstance(v, list)}
        held_out = [texts.pop(name) for name in list(texts) if name.startswith("validation_")]
        # Off a terminal, a short epoch has no other line to give the speed and the time left.
        pace = [] if self._bar else [self._pace(self._before, self._last, seconds)]
        self.say("  ".join([self._title, f"{seconds:.1f} s", *texts.values(), *pace]))
        if held_out:
            self.say("  ".join([" " * len(self._title), *held_out]))

    def clear(self) -> None:
        """Removes the bar, so that others can print."""
        if isinstance(self._bar, _TerminalBar):
            self._bar.close()

    def _draw(self, title: str, share: float, text: str = "") -> None:
        if self._bar is not None:
            self._bar.draw(title, share, printable(text, sys.stdout))

    def _pace(self, first: int, step: int, seconds: float) -> str:
        """The speed of these steps, and the time left in the whole run."""
        assert self._run_from is not None
        started, start = self._run_from
        order, steps = self._plan.order, self._plan.steps
        speed = self._members * (order.seen(step) - order.seen(first)) / max(seconds, 1e-9)
        rate = f"{speed:,.0f} examples/s" if speed >= 10 else f"{speed:.2g} examples/s"
        if steps is None or step <= start:
            return rate
        left = (time.perf_counter() - started) / (step - start) * (steps - step)
        return f"{rate}  {_duration(left)} left"


class _TerminalBar:
    """One line that is redrawn in place. No thread redraws it, and prints do not pass rich."""

    def __init__(self) -> None:
        from rich.console import Console  # Importing purenet does not load rich.

        self.console = Console()
        self._live: Any = None

    def draw(self, title: str, share: float, text: str) -> None:
        from rich.live import Live
        from rich.progress_bar import ProgressBar
        from rich.table import Table
        from rich.text import Text  # Unlike str, it is never read as markup.

        width = max(4, min(_WIDEST_BAR, self.console.width - _TEXT_WIDTH))
        line = Table.grid(padding=(0, 1))
        line.add_row(Text(title, "bold"), ProgressBar(1, share, width), Text(text))
        self._live = self._live or Live(
            console=self.console,
            auto_refresh=False,
            transient=True,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        self._live.start()
        self._live.update(line, refresh=True)

    def close(self) -> None:
        if self._live is not None:
            self._live.stop()
            self._live = None  # If started again, it would erase as many lines as it last drew.


class _NotebookBar:
    """One output of the cell, which is updated in place and stays above the printed lines."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._content: dict[str, str] = {}
        self._drawn_at = 0.0

    def draw(self, title: str, share: float, text: str) -> None:
        bar = f'<b>{title}</b> <progress value="{share:.3f}"></progress>'
        self._content = {
            "text/html": f"{bar} <code>{html.escape(text)}</code>",
            "text/plain": f"{title} {share:.0%} {text}",
        }
        if self._handle is None:
            display = importlib.import_module("IPython.display").display
            self._handle = display(self._content, raw=True, display_id=True)
        elif time.perf_counter() - self._drawn_at >= _SECONDS_BETWEEN_DRAWINGS:
            self._drawn_at = time.perf_counter()
            self.close()

    def close(self) -> None:
        """Shows the newest state, which stays."""
        if self._handle is not None:
            self._handle.update(self._content, raw=True)


def _bar() -> _TerminalBar | _NotebookBar | None:
    if notebook_shell():
        return _NotebookBar()
    if not getattr(sys.stdout, "isatty", bool)():
        return None
    bar = _TerminalBar()
    return bar if bar.console.is_interactive else None


def _score(name: str, value: float) -> str:
    is_plain = value == 0 or 1e-3 <= abs(value) < 1e5
    return f"{name} {value:.4f}" if is_plain else f"{name} {value:.2e}"


def _duration(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"
