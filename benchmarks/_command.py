"""Runs the sections in turn, prints their pages, and keeps the results."""

import argparse
import dataclasses
import json
import math
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks import _contest, _machine, _options, _report
from benchmarks._contest import Schedule
from benchmarks.models import section as models
from benchmarks.networks import sections as networks
from benchmarks.ops import check
from benchmarks.ops import section as ops
from benchmarks.sprint import section as sprint
from benchmarks.startup import section as startup

_MARGIN = 0.05  # Of the time limit: for the imports before the clock starts, and to end workers.


class _Section(NamedTuple):
    pages: Callable[[argparse.Namespace, Schedule], Iterator[_report.Page]]
    weight: int  # Its share of a time limit.
    rounds: int  # Without --rounds.


_CHECK = _Section(check.pages, weight=5, rounds=1)
_SECTIONS = {
    "step": _Section(networks.step_pages, weight=8, rounds=5),
    "networks": _Section(networks.network_pages, weight=10, rounds=5),
    "ops": _Section(ops.pages, weight=5, rounds=5),
    "sprint": _Section(sprint.pages, weight=4, rounds=10),
    "models": _Section(models.pages, weight=8, rounds=3),
    "startup": _Section(startup.pages, weight=3, rounds=3),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a contender or a check failed. One that is not installed is only reported."""
    started = time.monotonic()
    options = _options.parse(arguments, list(_SECTIONS), on_gpu=_machine.has_gpu())
    machine = _machine.describe_host()
    print(", ".join(machine.values()), flush=True)
    end = started + options.time_limit * (1 - _MARGIN) if options.time_limit else math.inf
    tables: list[_report.Table] = []
    for page in _pages(options, end):
        print(f"\n{page.text}", file=sys.stderr if page.is_detail else sys.stdout, flush=True)
        tables += page.tables
        if options.json:  # After each page, so that an interrupted run keeps what it has.
            results = {"machine": machine, "tables": list(map(dataclasses.asdict, tables))}
            options.json.write_text(json.dumps(results, indent=2) + "\n")
    rows = [row for table in tables for row in table.rows]
    print("", *_report.closing_notes(rows), sep="\n")
    return int(any(row.status == "failed" or row.failed_checks for row in rows))


def _pages(options: argparse.Namespace, end: float) -> Iterator[_report.Page]:
    sections = {"check": _CHECK} if options.check else {}
    sections |= {name: _SECTIONS[name] for name in options.sections}
    weights = {name: section.weight for name, section in sections.items()}
    for name, deadline in _contest.deadlines(weights, end):
        schedule = Schedule(
            rounds=options.rounds or sections[name].rounds,
            timeout_seconds=options.timeout,
            deadline=deadline,
            compile_together=options.on_gpu and bool(options.time_limit),
            settle_seconds=0.01 if options.on_gpu else Schedule.settle_seconds,
        )
        yield from sections[name].pages(options, schedule)
