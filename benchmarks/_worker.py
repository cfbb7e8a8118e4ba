"""A contender's process: each line on stdin starts a turn, and one line of JSON answers it."""

import importlib
import importlib.util
import json
import os
import sys
import time
import traceback
from typing import Any, TextIO


class Turns:
    """Lets a contender keep its own loop, as `fit` does, and pauses it between turns."""

    def __init__(self, replies: TextIO) -> None:
        self._replies = replies
        self._started = 0.0

    def start(self) -> None:
        """Waits for a turn. The first call follows imports and data, and precedes all set-up."""
        if not sys.stdin.readline():
            sys.exit()
        self._started = time.perf_counter()

    def stop(self) -> float:
        """Call this once the device has finished. Returns the turn's seconds."""
        return time.perf_counter() - self._started

    def report(self, seconds: float, facts: dict[str, Any]) -> None:
        """Hands in a turn and waits for the next. `_report.Row` names the facts."""
        _send(self._replies, seconds=seconds, facts=facts)
        self.start()


def _send(replies: TextIO, **message: Any) -> None:
    print(json.dumps(message), file=replies, flush=True)


def main(module: str, library: str, settings: str) -> None:
    # Whatever a library prints, from C too, goes to the log and stays out of the replies.
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    if importlib.util.find_spec(library) is None:
        problem = f'{library} is not installed (pip install ".[benchmark]")'
        _send(replies, status="missing", problem=problem)
        return
    try:
        importlib.import_module(module).run(Turns(replies), **json.loads(settings))
    except Exception as error:
        traceback.print_exc()
        first_line = str(error).strip().partition("\n")[0]
        _send(replies, problem=f"{type(error).__name__}: {first_line}")


if __name__ == "__main__":
    main(*sys.argv[1:])
