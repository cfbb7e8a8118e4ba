"""A contender's process.

A line of JSON on stdin starts a job and ends the one before. An empty line starts a turn. One
line of JSON answers each.
"""

import gc
import importlib
import importlib.util
import json
import math
import os
import sys
import time
import traceback
from collections.abc import Callable
from typing import Any, NoReturn, TextIO

_SHORT_TURN_SECONDS = 0.03


class _JobOver(BaseException):
    """Unwinds a contender's loop. It carries the next job's line, or "" if there is none."""


class Turns:
    """Lets a contender keep its own loop, as `fit` does, and pauses it between turns."""

    def __init__(self, replies: TextIO) -> None:
        self._replies = replies
        self._started = 0.0

    def start(self) -> None:
        """Waits for the first turn. Call this after imports and data, and before all else."""
        self._answer(ready=True)

    def _answer(self, **reply: Any) -> None:
        """Sends the reply and waits for a turn."""
        print(json.dumps(reply), file=self._replies, flush=True)
        if (line := sys.stdin.readline()) != "\n":
            raise _JobOver(line)
        self._started = time.perf_counter()

    def stop(self) -> float:
        """Call this once the device has finished. Returns the turn's seconds."""
        return time.perf_counter() - self._started

    def report(self, seconds: float, facts: dict[str, Any], **measures: float) -> None:
        """Hands in a turn and waits for the next. `_contest.Row` names the facts."""
        self._answer(seconds=seconds, facts=facts, measures=measures)

    def repeat(
        self,
        call: Callable[[], Any],
        wait: Callable[[Any], object],
        facts: dict[str, Any],
        *,
        on_gpu: bool,
        applications: int = 1,
    ) -> NoReturn:
        """Takes all turns at an op that is too short to time once. The first turn has begun.

        It reports the seconds of one application, of which a call makes `applications`. On a GPU a
        turn's calls are awaited together, so the host dispatches one while the device computes.
        """
        wait(call())
        self.report(self.stop(), facts)
        calls = 8 if on_gpu else 1
        while True:
            for _ in range(calls - 1):
                if on_gpu:
                    call()
                else:
                    wait(call())
            wait(call())
            seconds = self.stop() / calls
            calls = math.ceil(_SHORT_TURN_SECONDS / seconds)
            self.report(seconds / applications, facts)

    def decline(self, status: str, problem: str) -> NoReturn:
        """Leaves the contest without having failed: as "missing" or as "unfit"."""
        while True:
            self._answer(status=status, problem=problem)


def _run(turns: Turns, *, module: str, library: str, settings: dict[str, Any]) -> None:
    if importlib.util.find_spec(library) is None:
        turns.decline("missing", f'{library} is not installed (pip install ".[benchmark]")')
    importlib.import_module(module).run(turns, **settings)


def main() -> None:
    # Whatever a library prints, from C too, goes to the log and stays out of the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    line = sys.stdin.readline()
    while line:
        gc.collect()  # Frees the arrays of the job before.
        try:
            _run(Turns(replies), **json.loads(line))
            raise RuntimeError("it stopped taking turns")
        except _JobOver as over:
            [line] = over.args
        except Exception as error:
            traceback.print_exc()
            first_line = str(error).strip().partition("\n")[0]
            reply = {"status": "failed", "problem": f"{type(error).__name__}: {first_line}"}
            print(json.dumps(reply), file=replies, flush=True)
            return


if __name__ == "__main__":
    main()
