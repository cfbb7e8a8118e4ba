"""Gives contenders turns, round by round, so that a drift in the machine's speed hits all alike.

Each lives in a process of its own, so its peak memory is its own. All stay alive, and only the one
whose turn it is computes. The other side of the conversation is `_worker`.
"""

import contextlib
import dataclasses
import json
import os
import queue
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

_ROOT = Path(__file__).resolve().parents[1]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contender:
    name: str
    library: str
    module: str  # Has `run(turns, **settings)`.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    rounds: int
    timeout_seconds: float
    # Idle thread pools spin for a moment, and would steal a core from the next turn.
    settle_seconds: float = 0.2


@dataclasses.dataclass(kw_only=True)
class Outcome:
    name: str
    library: str
    status: str = "ok"  # Or "missing", or "failed".
    problem: str = ""
    first_turn_seconds: float = 0.0
    turn_seconds: list[float] = dataclasses.field(default_factory=list)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # From its latest turn.


def run_contest(contenders: Sequence[Contender], schedule: Schedule) -> list[Outcome]:
    """A first turn that compiles, one that warms up, then `schedule.rounds` timed ones."""
    with contextlib.ExitStack() as stack:
        workers = []
        for contender in contenders:
            scratch = stack.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
            worker = _Worker(contender, schedule, Path(scratch))
            workers.append(stack.enter_context(contextlib.closing(worker)))
            worker.outcome.first_turn_seconds = worker.take_turn() or 0.0
        for worker in workers:
            worker.take_turn()
        for index in range(schedule.rounds):
            start = index % len(workers)  # Each has its turn at going first.
            for worker in workers[start:] + workers[:start]:
                if (seconds := worker.take_turn()) is not None:
                    worker.outcome.turn_seconds.append(seconds)
    return [worker.outcome for worker in workers]


class _Worker:
    def __init__(self, contender: Contender, schedule: Schedule, scratch: Path) -> None:
        self.outcome = Outcome(name=contender.name, library=contender.library)
        self._schedule = schedule
        self._log = scratch / "log"
        self._replies: queue.SimpleQueue[str] = queue.SimpleQueue()
        arguments = [contender.module, contender.library, json.dumps(contender.settings)]
        with self._log.open("wb") as log:
            self._process = subprocess.Popen(
                [sys.executable, "-m", "benchmarks._worker", *arguments],
                cwd=_ROOT,
                env=os.environ | _environment(scratch),
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                bufsize=0,
            )
        threading.Thread(target=self._listen, daemon=True).start()

    def take_turn(self) -> float | None:
        """Returns the turn's seconds, or None for a contender that is out."""
        if self.outcome.status != "ok":
            return None
        time.sleep(self._schedule.settle_seconds)
        reply = self._ask()
        if "problem" in reply:
            self.outcome.status = reply.get("status", "failed")
            self.outcome.problem = reply["problem"]
            self.close()
            if self.outcome.status == "failed":
                log = self._log.read_text(errors="replace")[-3000:]
                print(f"{self.outcome.name} failed: {reply['problem']}\n{log}", file=sys.stderr)
            return None
        self.outcome.facts = reply["facts"]
        return reply["seconds"]

    def close(self) -> None:
        assert self._process.stdin
        self._process.stdin.close()
        # A waiting worker now leaves by itself, and takes its compiler's processes along.
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(min(10, self._schedule.timeout_seconds))
        self._process.kill()
        self._process.wait()

    def _ask(self) -> dict[str, Any]:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError):  # Its last words may still be waiting.
            self._process.stdin.write(b"\n")
        try:
            line = self._replies.get(timeout=self._schedule.timeout_seconds)
        except queue.Empty:
            return {"problem": f"its turn took over {self._schedule.timeout_seconds:g} s"}
        if not line:
            return {"problem": f"its process ended with status {self._process.wait()}"}
        return json.loads(line)

    def _listen(self) -> None:
        assert self._process.stdout
        with self._process.stdout as lines:
            for line in lines:
                self._replies.put(line.decode())
        self._replies.put("")


def _environment(scratch: Path) -> dict[str, str]:
    return {
        "XLA_PYTHON_CLIENT_PREALLOCATE": "false",  # All workers share the GPU.
        # Everyone compiles from cold.
        "JAX_ENABLE_COMPILATION_CACHE": "false",
        "TORCHINDUCTOR_CACHE_DIR": str(scratch / "inductor"),
        "TRITON_CACHE_DIR": str(scratch / "triton"),
    }
