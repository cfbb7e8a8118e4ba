"""Runs the sections in turn, prints their pages, and keeps the results."""

import dataclasses
import json
import time
from collections.abc import Sequence

from benchmarks import _budget, _machine, _options
from benchmarks._contest import Schedule
from benchmarks._report import Table
from benchmarks.ops import check, fold, timings
from benchmarks.step import sections

_SECTIONS = {  # name: (function, its weight in a time limit)
    "check": (check.pages, 5),
    "step": (sections.step_pages, 5),
    "ops": (timings.pages, 4),
    "fold": (fold.pages, 1),
    "batches": (sections.batch_pages, 3),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a contender or a check failed. One that is not installed is only reported."""
    started = time.monotonic()
    options = _options.parse(arguments, list(_SECTIONS), on_gpu=_machine.has_gpu())
    machine = _machine.describe_host()
    print(", ".join(machine.values()), flush=True)
    weights = {name: _SECTIONS[name][1] for name in options.sections}
    tables: list[Table] = []
    for name, deadline in _budget.deadlines(weights, _budget.end_of(options.time_limit, started)):
        schedule = Schedule(
            rounds=options.rounds,
            timeout_seconds=options.timeout,
            deadline=deadline,
            compile_together=options.on_gpu and bool(options.time_limit),
            settle_seconds=0.01 if options.on_gpu else Schedule.settle_seconds,
        )
        for page in _SECTIONS[name][0](options, schedule):
            print(f"\n{page.text}", flush=True)
            tables += page.tables
            if options.json:  # After each page, so that an interrupted run keeps what it has.
                results = {"machine": machine, "tables": list(map(dataclasses.asdict, tables))}
                options.json.write_text(json.dumps(results, indent=2) + "\n")
    rows = [row for table in tables for row in table.rows]
    if skipped := sum(row.status == "skipped" for row in rows):
        print(f"\n{skipped} of {len(rows)} entries were skipped; --time-limit 0 runs them all.")
    return int(any(row.status == "failed" or row.failed_checks for row in rows))
