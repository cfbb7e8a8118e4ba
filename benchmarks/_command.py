"""Runs the sections in turn, prints their pages, and keeps the results."""

import argparse
import dataclasses
import json
import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from benchmarks import _budget, _machine, _options
from benchmarks._contest import Schedule
from benchmarks._report import Page, Table
from benchmarks.files import lazy, loading, streaming
from benchmarks.models import sections as models
from benchmarks.networks import section as networks
from benchmarks.ops import attention, check, fold, timings
from benchmarks.runs import checkpoints, depth, folder, imports, loop, memory, refit, sweep
from benchmarks.sprint import section as sprint
from benchmarks.step import lstm, parts, sections


class _Section(NamedTuple):
    pages: Callable[[argparse.Namespace, Schedule], Iterator[Page]]
    weight: int  # In a time limit.


_SECTIONS = {
    "check": _Section(check.pages, 5),
    "step": _Section(sections.step_pages, 5),
    "networks": _Section(networks.pages, 10),
    "ops": _Section(timings.pages, 4),
    "fold": _Section(fold.pages, 1),
    "attention": _Section(attention.pages, 2),
    "batches": _Section(sections.batch_pages, 3),
    "examples": _Section(sections.example_pages, 2),
    "parts": _Section(parts.pages, 1),
    "sprint": _Section(sprint.pages, 4),
    "imports": _Section(imports.pages, 1),
    "refit": _Section(refit.pages, 1),
    "init": _Section(depth.pages, 1),
    "blocks": _Section(depth.block_pages, 3),
    "lora": _Section(models.lora_pages, 4),
    "generation": _Section(models.generation_pages, 8),
    "loop": _Section(loop.pages, 2),
    "history": _Section(loop.history_pages, 2),
    "lstm": _Section(lstm.pages, 3),
    "checkpoints": _Section(checkpoints.pages, 4),
    "folder": _Section(folder.pages, 2),
    "memory": _Section(memory.pages, 2),
    "streaming": _Section(streaming.pages, 4),
    "sweep": _Section(sweep.pages, 4),
    "loading": _Section(loading.pages, 4),
    "lazy": _Section(lazy.pages, 2),
}


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a contender or a check failed. One that is not installed is only reported."""
    started = time.monotonic()
    options = _options.parse(arguments, list(_SECTIONS), on_gpu=_machine.has_gpu())
    machine = _machine.describe_host()
    print(", ".join(machine.values()), flush=True)
    weights = {name: _SECTIONS[name].weight for name in options.sections}
    tables: list[Table] = []
    for name, deadline in _budget.deadlines(weights, _budget.end_of(options.time_limit, started)):
        schedule = Schedule(
            rounds=options.own_rounds.get(name, options.rounds),
            timeout_seconds=options.timeout,
            deadline=deadline,
            compile_together=options.on_gpu and bool(options.time_limit),
            settle_seconds=0.01 if options.on_gpu else Schedule.settle_seconds,
        )
        for page in _SECTIONS[name].pages(options, schedule):
            print(f"\n{page.text}", flush=True)
            tables += page.tables
            if options.json:  # After each page, so that an interrupted run keeps what it has.
                results = {"machine": machine, "tables": list(map(dataclasses.asdict, tables))}
                options.json.write_text(json.dumps(results, indent=2) + "\n")
    rows = [row for table in tables for row in table.rows]
    if skipped := sum(row.status == "skipped" for row in rows):
        print(f"\n{skipped} of {len(rows)} entries were skipped; --time-limit 0 runs them all.")
    return int(any(row.status == "failed" or row.failed_checks for row in rows))
