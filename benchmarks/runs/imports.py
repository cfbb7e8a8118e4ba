"""The section `imports`: what purenet adds to importing jax and optax."""

import argparse
from collections.abc import Iterator

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_cold_contest

_STATEMENTS = [
    "import purenet",
    "from purenet import Conv, fit",
    "from purenet import *",
]


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    _report.announce("imports")
    module = "benchmarks.runs._importer"
    chosen = [
        Contender(name=line, library="purenet", module=module, settings={"statement": line})
        for line in _STATEMENTS
    ]
    title = f"imports: each in a new process, after jax and optax; {schedule.rounds} rounds"
    table = _report.summarize("imports", title, run_cold_contest(chosen, schedule))
    cells = [["statement", "ms", "jax and optax, ms"]]
    for row in table.rows:
        if row.status != "ok":
            cells.append([row.name, row.status])
            continue
        before = 1e3 * row.median_of("before_seconds")
        cells.append([row.name, _report.range_cell(row.milliseconds, ".0f"), f"{before:.0f}"])
    yield _report.Page(_report.markdown(title, cells, _report.footnotes([table])), [table])
