"""Gives contenders turns, round by round, so that a drift in the machine's speed hits all alike.

Each lives in a process of its own, so its peak memory is its own, and a kernel that crashes or
hangs costs one row. All stay alive, and only the one whose turn it is computes.
"""

import concurrent.futures
import dataclasses
import math
import statistics
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeVar

from benchmarks._processes import Process, Processes, Reply

# Compiling ends this long before the deadline, so that one slow compiler leaves the others timed.
_TIMING_SECONDS = 3
_OUT_OF_TIME = {"status": "skipped", "problem": "the time limit was reached"}
Part = TypeVar("Part")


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
    settle_seconds: float = 0.1
    warms_up: bool = True  # Whether an untimed turn follows the one that compiles.
    deadline: float = math.inf  # On `time.monotonic`'s clock.
    compile_together: bool = False  # Quicker, but compilers and autotuners share the machine.


@dataclasses.dataclass(kw_only=True)
class Row:
    """One contender's figures. It has times only if its status is "ok"."""

    name: str
    library: str
    status: str = "ok"  # Or "missing", "unfit", "skipped" or "failed".
    problem: str = ""
    milliseconds: list[float] = dataclasses.field(default_factory=list)  # One for each round.
    median_milliseconds: float | None = None
    compile_seconds: float | None = None  # What the first turn took beyond a median one.
    ratio: float | None = None  # Its time over purenet's. None across devices.
    # What the worker measured itself, with a value for each round.
    measures: dict[str, list[float]] = dataclasses.field(default_factory=dict)
    # The facts that workers report:
    device: str | None = None
    peak_bytes: int | None = None  # Resident on a CPU; the allocator's peak on an accelerator.
    array_bytes: int | None = None  # A compiled op's operands, results and scratch memory.
    paths: str | None = None  # How many of purenet's ops took each path.
    failed_checks: list[str] = dataclasses.field(default_factory=list)
    error: float | None = None  # The kernels' relative distance from the reference.
    versions: dict[str, str] = dataclasses.field(default_factory=dict)


def deadlines(
    weights: Mapping[Part, float], end: float, clock: Callable[[], float] = time.monotonic
) -> Iterator[tuple[Part, float]]:
    """Shares the time until `end` among parts, so that a slow one cannot starve the rest.

    A part's deadline is set when it begins, so time left over goes to the later ones.
    """
    weight_left = sum(weights.values())
    for part, weight in weights.items():
        now = clock()
        yield part, now + (end - now) * weight / weight_left
        weight_left -= weight


def run_contest(
    contenders: Sequence[Contender], schedule: Schedule, processes: Processes
) -> list[Row]:
    """A first turn that compiles, one that warms up, then `schedule.rounds` timed ones."""
    entrants = [_Entrant(contender, schedule, processes) for contender in contenders]
    # Imports and data are not timed, so all set up at once. No turn begins before they have.
    with concurrent.futures.ThreadPoolExecutor(len(entrants)) as threads:
        list(threads.map(_Entrant.set_up, entrants))
        each = threads.map if schedule.compile_together else map
        list(each(_Entrant.begin, entrants))
    if schedule.warms_up:
        for entrant in entrants:
            entrant.take_turn(schedule.deadline)
    for entrant in _in_rotation(entrants, schedule.rounds):
        entrant.take_timed_turn()
    return [entrant.row() for entrant in entrants]


def run_cold_contest(contenders: Sequence[Contender], schedule: Schedule) -> list[Row]:
    """For what a program does once: every turn is timed, and is the first of a new process."""
    with Processes() as processes:
        entrants = [_Entrant(contender, schedule, processes) for contender in contenders]
        for entrant in _in_rotation(entrants, schedule.rounds):
            entrant.set_up()
            entrant.take_timed_turn()
            processes.end()
    return [entrant.row() for entrant in entrants]


def _in_rotation(entrants: list["_Entrant"], rounds: int) -> Iterator["_Entrant"]:
    for index in range(rounds):
        start = index % len(entrants)  # Each has its turn at going first.
        yield from entrants[start:] + entrants[:start]


class _Entrant:
    def __init__(self, contender: Contender, schedule: Schedule, processes: Processes) -> None:
        self._contender, self._schedule, self._processes = contender, schedule, processes
        self._problem: Reply = {}  # Why it is out of the contest, once it is.
        self._first_turn: Reply | None = None
        self._timed_turns: list[Reply] = []

    def set_up(self) -> None:
        """Hands the job to a process, and waits until that is ready for its first turn."""
        contender = self._contender
        job = {"module": contender.module, "library": contender.library}
        self._ask(
            lambda process, timeout: process.assign(timeout, settings=contender.settings, **job),
            self._schedule.deadline,
        )

    def begin(self) -> None:
        self._first_turn = self.take_turn(self._schedule.deadline - _TIMING_SECONDS)

    def take_timed_turn(self) -> None:
        self._timed_turns.append(self.take_turn(self._schedule.deadline))

    def take_turn(self, deadline: float) -> Reply:
        return self._ask(self._settled_turn, deadline - self._schedule.settle_seconds)

    def row(self) -> Row:
        contender, turns = self._contender, self._timed_turns
        if self._problem:
            return Row(name=contender.name, library=contender.library, **self._problem)
        median = statistics.median(turn["seconds"] for turn in turns)
        first = self._first_turn
        return Row(
            name=contender.name,
            library=contender.library,
            milliseconds=[1e3 * turn["seconds"] / contender.repeats for turn in turns],
            median_milliseconds=1e3 * median / contender.repeats,
            compile_seconds=max(0.0, first["seconds"] - median) if first else None,
            measures={name: [t["measures"][name] for t in turns] for name in turns[0]["measures"]},
            **turns[-1]["facts"],
        )

    def _settled_turn(self, process: Process, timeout_seconds: float) -> Reply | None:
        time.sleep(self._schedule.settle_seconds)
        reply = process.take_turn(timeout_seconds)
        if reply and "facts" in reply and process.jobs > 1:
            reply["facts"].pop("peak_bytes", None)  # It may be an earlier job's.
        return reply

    def _ask(self, request: Callable[[Process, float], Reply | None], deadline: float) -> Reply:
        """The worker's reply to `request`. One with a "problem" puts the contender out."""
        name, timeout = self._contender.name, self._schedule.timeout_seconds
        seconds_left = deadline - time.monotonic()
        if self._problem or seconds_left <= 0:
            self._problem = self._problem or _OUT_OF_TIME
            return self._problem
        reply = request(self._processes[name], min(timeout, seconds_left))
        if reply is None:
            late = {"status": "failed", "problem": f"its turn took over {timeout:g} s"}
            reply = _OUT_OF_TIME if seconds_left < timeout else late
        if reply.get("status") == "failed":
            words = self._processes[name].last_words()
            print(f"{name} failed: {reply['problem']}\n{words}", file=sys.stderr)
        if reply.get("status") in ("failed", "skipped"):
            self._processes.discard(name)  # It may hang, or have had a fault on the GPU.
        if "problem" in reply:
            self._problem = reply
        return reply
