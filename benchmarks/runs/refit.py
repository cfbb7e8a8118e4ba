"""The section `refit`: how long a first and a second `fit` of a small model take to start."""

import argparse
from collections.abc import Iterator

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_cold_contest


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    _report.announce("refit")
    module = "benchmarks.runs._refitter"
    chosen = [
        Contender(name=name, library="purenet", module=module, settings={"folder": folder})
        for name, folder in {"no folder": False, "with run_dir": True}.items()
    ]
    title = f"refit: a fit without its steps, each pair in a new process; {schedule.rounds} rounds"
    table = _report.summarize("refit", title, run_cold_contest(chosen, schedule))
    cells = [["run", "first, ms", "second, ms"]]
    for row in table.rows:
        if row.status != "ok":
            cells.append([row.name, row.status])
            continue
        first = 1e3 * row.median_of("first_seconds")
        cells.append([row.name, f"{first:.0f}", _report.range_cell(row.milliseconds, ".0f")])
    yield _report.Page(_report.markdown(title, cells, _report.footnotes([table])), [table])
