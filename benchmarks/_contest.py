"""Gives contenders turns, round by round, so that a drift in the machine's speed hits all alike.

Each lives in a process of its own, so its peak memory is its own, and a kernel that crashes or
hangs costs one row. All stay alive, and only the one whose turn it is computes.
"""

import concurrent.futures
import dataclasses
import math
import sys
import time
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks._processes import Process, Processes

# Compiling ends this long before the deadline, so that one slow compiler leaves the others timed.
_TIMING_SECONDS = 3


@dataclasses.dataclass(frozen=True, kw_only=True)
class Contender:
    name: str
    library: str
    module: str  # Has `run(turns, **settings)`.
    settings: dict[str, Any] = dataclasses.field(default_factory=dict)
    repeats: int = 1  # How many runs of the thing that is timed a turn's seconds stand for.


@dataclasses.dataclass(frozen=True, kw_only=True)
class Schedule:
    rounds: int
    timeout_seconds: float
    # Idle thread pools spin for a moment, and would steal a core from the next turn.
    settle_seconds: float = 0.2
    deadline: float = math.inf  # On `time.monotonic`'s clock.
    compile_together: bool = False  # Quicker, but compilers and autotuners share the machine.


@dataclasses.dataclass(kw_only=True)
class Outcome:
    name: str
    library: str
    repeats: int = 1
    status: str = "ok"  # Or "missing", "unfit", "skipped" or "failed".
    problem: str = ""
    first_turn_seconds: float | None = None  # Of the turn that compiles, if there is one.
    turn_seconds: list[float] = dataclasses.field(default_factory=list)
    # What it measured itself, with a value for each timed turn.
    measures: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    facts: dict[str, Any] = dataclasses.field(default_factory=dict)  # From its latest turn.


def run_contest(
    contenders: Sequence[Contender], schedule: Schedule, processes: Processes
) -> list[Outcome]:
    """A first turn that compiles, one that warms up, then `schedule.rounds` timed ones."""
    entrants = [_Entrant(contender, schedule, processes) for contender in contenders]
    if schedule.compile_together:
        with concurrent.futures.ThreadPoolExecutor(len(entrants)) as threads:
            list(threads.map(_Entrant.begin, entrants))
    else:
        for entrant in entrants:
            entrant.begin()
    for entrant in entrants:
        entrant.take_turn(schedule.deadline)
    for entrant in _in_rotation(entrants, schedule.rounds):
        entrant.take_timed_turn()
    return [entrant.outcome for entrant in entrants]


def run_cold_contest(contenders: Sequence[Contender], schedule: Schedule) -> list[Outcome]:
    """For what a program does once: every turn is timed, and is the first of a new process."""
    with Processes() as processes:
        entrants = [_Entrant(contender, schedule, processes) for contender in contenders]
        for entrant in _in_rotation(entrants, schedule.rounds):
            entrant.take_timed_turn()
            entrant.let_go()
            processes.end()
    return [entrant.outcome for entrant in entrants]


def _in_rotation(entrants: list["_Entrant"], rounds: int) -> Iterator["_Entrant"]:
    for index in range(rounds):
        start = index % len(entrants)  # Each has its turn at going first.
        yield from entrants[start:] + entrants[:start]


class _Entrant:
    def __init__(self, contender: Contender, schedule: Schedule, processes: Processes) -> None:
        self.outcome = Outcome(
            name=contender.name, library=contender.library, repeats=contender.repeats
        )
        self._contender, self._schedule, self._processes = contender, schedule, processes
        self._process: Process | None = None

    def begin(self) -> None:
        if reply := self.take_turn(self._schedule.deadline - _TIMING_SECONDS):
            self.outcome.first_turn_seconds = reply["seconds"]

    def let_go(self) -> None:
        """Its next turn asks for a process again."""
        self._process = None

    def take_timed_turn(self) -> None:
        if reply := self.take_turn(self._schedule.deadline):
            self.outcome.turn_seconds.append(reply["seconds"])
            for name, value in reply["measures"].items():
                self.outcome.measures.setdefault(name, []).append(value)

    def take_turn(self, deadline: float) -> dict[str, Any] | None:
        """Returns the worker's reply, or None for a contender that is out."""
        if self.outcome.status != "ok":
            return None
        reply = self._ask(deadline)
        if "problem" in reply:
            self.outcome.status = reply.get("status", "failed")
            self.outcome.problem = reply["problem"]
            return None
        self.outcome.facts = reply["facts"]
        return reply

    def _ask(self, deadline: float) -> dict[str, Any]:
        out_of_time = {"status": "skipped", "problem": "the time limit was reached"}
        seconds_left = deadline - time.monotonic() - self._schedule.settle_seconds
        if seconds_left <= 0:
            return out_of_time
        time.sleep(self._schedule.settle_seconds)
        process, timeout = self._assigned(), self._schedule.timeout_seconds
        reply = process.take_turn(min(timeout, seconds_left))
        if reply is None and seconds_left < timeout:
            process.end()
            return out_of_time
        reply = reply or {"problem": f"its turn took over {timeout:g} s"}
        if "problem" in reply and "status" not in reply:
            words = process.last_words()
            print(f"{self.outcome.name} failed: {reply['problem']}\n{words}", file=sys.stderr)
            process.end()  # After a fault on a GPU, the whole process is unusable.
        elif "facts" in reply and process.jobs > 1:
            reply["facts"].pop("peak_bytes", None)  # It may be an earlier job's.
        return reply

    def _assigned(self) -> Process:
        if self._process is None:
            contender = self._contender
            self._process = self._processes.get(contender.name)
            self._process.assign(
                module=contender.module, library=contender.library, settings=contender.settings
            )
        return self._process
