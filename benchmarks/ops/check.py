"""The section `check`: every kernel that the tables use, forward and backward, in both types."""

import argparse
import concurrent.futures
import contextlib
import dataclasses
import queue
from collections.abc import Iterator
from typing import Any

from benchmarks import _machine, _report
from benchmarks._contest import Contender, Schedule, run_contest
from benchmarks._processes import Processes
from benchmarks.ops import cases
from experiments.recipes import RECIPES

_MOST_WORKERS = 6  # Compiling takes most of the time, and each worker holds memory on the card.
_SMALL_BATCH = 3  # For the type that is not timed. It is odd, to leave ragged tiles.
_LEGEND = (
    'Paths are those of "auto", which checks each kernel that it chooses. The error is the largest '
    'relative distance of "pallas" from "xla", among the result and the gradients; a recipe, and '
    "a case that no kernel fits, have none."
)


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    schedule = dataclasses.replace(schedule, rounds=1, settle_seconds=0, compile_together=False)
    count = max(1, min(_MOST_WORKERS, _machine.core_count() // 2))
    idle: queue.SimpleQueue[Processes] = queue.SimpleQueue()

    def check(name: str, settings: dict[str, Any]) -> _report.Table:
        _report.announce(f"the check of {name}")
        module, processes = "benchmarks.ops._checker", idle.get()
        contender = Contender(name="check", library="purenet", module=module, settings=settings)
        try:
            table = _report.summarize(name, name, run_contest([contender], schedule, processes))
        finally:
            idle.put(processes)
        if table.rows[0].status == "skipped":  # A kernel that hangs looks the same.
            table.rows[0].failed_checks.append("to finish its check within the time limit")
        return table

    subjects = _subjects(options)
    with contextlib.ExitStack() as stack:
        for _ in range(count):
            idle.put(stack.enter_context(Processes()))
        threads = stack.enter_context(concurrent.futures.ThreadPoolExecutor(count))
        tables = list(threads.map(check, subjects, subjects.values()))
    cells = [["case", "verdict", "paths", "error"], *map(_cells, tables)]
    notes = [_LEGEND, *_report.footnotes(tables)]
    yield _report.Page(_report.markdown("check of the kernels", cells, notes), tables)


def _subjects(options: argparse.Namespace) -> dict[str, dict[str, Any]]:
    """The timed type is checked at the timed sizes, so that `ops` finds the verdicts cached."""
    subjects: dict[str, dict[str, Any]] = {
        f"recipe {name}": {"recipe": name, "batch_size": RECIPES[name].batch_size}
        for name in options.recipes
    }
    [other] = set(cases.DTYPES) - {options.dtype}
    changes = {"dtype": other, "op_batch": options.op_batch or _SMALL_BATCH}
    for case in cases.select(options) + cases.select(argparse.Namespace(**vars(options) | changes)):
        subjects[f"{case.name}, {case.dtype}"] = dataclasses.asdict(case)
    return subjects


def _cells(table: _report.Table) -> list[str]:
    [row] = table.rows
    if row.status != "ok":
        return [table.title, row.status]
    error = "-" if row.error is None else f"{row.error:.1e}"
    return [table.title, "failed" if row.failed_checks else "ok", row.paths or "-", error]
