"""The section `init`: how the time of `init` grows with the number of layers."""

import argparse
from collections.abc import Iterator

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_cold_contest


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    _report.announce("init")
    module = "benchmarks.runs._initializer"
    chosen = [
        Contender(
            name=f"{count} layers", library="purenet", module=module, settings={"count": count}
        )
        for count in (100, 1000)
    ]
    title = (
        f"init: dense layers of 8 features, each model in a new process; {schedule.rounds} rounds"
    )
    table = _report.summarize("init", title, run_cold_contest(chosen, schedule))
    cells = [["model", "ms"]]
    for row in table.rows:
        is_ok = row.status == "ok"
        cells.append(
            [row.name, _report.range_cell(row.milliseconds, ".0f") if is_ok else row.status]
        )
    yield _report.Page(_report.markdown(title, cells, _report.footnotes([table])), [table])
