"""The section `memory`: the peak of a process that trains a large dense network under Adam."""

import argparse
from collections.abc import Callable, Iterator

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_cold_contest

LAYERS = 24


def add_options(add: Callable[..., object]) -> None:
    add("--memory-width", type=int, default=2048, metavar="N", help=f"of each of {LAYERS} layers")


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    _report.announce("memory")
    entries = [("purenet", "purenet"), ("purenet, on_epoch", "purenet"), ("torch", "torch")]
    chosen = [
        Contender(
            name=name,
            library=library,
            module="benchmarks.runs._large_fit",
            settings={"name": name, "layers": LAYERS, "width": options.memory_width},
        )
        for name, library in entries
    ]
    weights = LAYERS * options.memory_width * (options.memory_width + 1)
    title = f"memory: {weights:,} weights under Adam, in new processes; {schedule.rounds} rounds"
    table = _report.summarize("memory", title, run_cold_contest(chosen, schedule))
    cells = [["contender", "peak MB"]]
    for row in table.rows:
        peak = _report.megabytes_cell(row.peak_bytes) if row.status == "ok" else row.status
        cells.append([row.name, peak])
    yield _report.Page(_report.markdown(title, cells, _report.footnotes([table])), [table])
