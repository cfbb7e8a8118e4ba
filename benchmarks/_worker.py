"""A contender's process.

A line of JSON on stdin starts a job and ends the one before. An empty line starts a turn, and one
line of JSON answers it.
"""

import gc
import importlib
import importlib.util
import json
import os
import sys
import time
import traceback
from typing import Any, NoReturn, TextIO


class _JobOver(BaseException):
    """Unwinds a contender's loop. It carries the next job's line, or "" if there is none."""


class Turns:
    """Lets a contender keep its own loop, as `fit` does, and pauses it between turns."""

    def __init__(self, replies: TextIO) -> None:
        self._replies = replies
        self._started = 0.0

    def start(self) -> None:
        """Waits for a turn. The first call follows imports and data, and precedes all set-up."""
        if (line := sys.stdin.readline()) != "\n":
            raise _JobOver(line)
        self._started = time.perf_counter()

    def stop(self) -> float:
        """Call this once the device has finished. Returns the turn's seconds."""
        return time.perf_counter() - self._started

    def report(self, seconds: float, facts: dict[str, Any], **measures: float) -> None:
        """Hands in a turn and waits for the next. `_report.Row` names the facts."""
        _send(self._replies, seconds=seconds, facts=facts, measures=measures)
        self.start()

    def decline(self, status: str, problem: str) -> NoReturn:
        """Leaves the contest without having failed: as "missing" or as "unfit"."""
        _send(self._replies, status=status, problem=problem)
        while True:
            self.start()


def _send(replies: TextIO, **message: Any) -> None:
    print(json.dumps(message), file=replies, flush=True)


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
            _send(replies, problem=f"{type(error).__name__}: {first_line}")
            return


if __name__ == "__main__":
    main()
