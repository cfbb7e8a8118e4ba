"""The section `fold`: how the program for all gradients grows with the number of inputs."""

import argparse
from collections.abc import Iterator

from benchmarks import _report
from benchmarks._contest import Schedule
from benchmarks._processes import Processes
from benchmarks.ops import cases
from benchmarks.ops._field import Field

_FOLDS = ("mul", "max")  # The gradients of a sum are only copies.
_LEGEND = "Instructions are those of the compiled program. Linear growth keeps ms an input level."


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    cells = [["case, contender", "instructions", "ms", "ms an input", "compile s", "/ purenet"]]
    tables = []
    with Processes() as processes:
        field = Field(options, schedule, processes)
        for fold in _FOLDS:
            for inputs in dict.fromkeys(options.fold_inputs):
                case = cases.long_fold(fold, inputs, options)
                tables.append(field.time(case, case.label, ["purenet", "reduce"]))
                cells += [
                    [f"{case.label}, {row.name}", *_figures(row, inputs)] for row in tables[-1].rows
                ]
    title = f"fold, forward+backward: {options.dtype}; {options.rounds} rounds"
    yield _report.Page(
        _report.markdown(title, cells, [_LEGEND, *_report.footnotes(tables)]), tables
    )


def _figures(row: _report.Row, inputs: int) -> list[str]:
    if row.median_milliseconds is None:
        return [row.status]
    return [
        str(row.instructions),
        _report.time_cell(row),
        f"{row.median_milliseconds / inputs:.4f}",
        f"{row.compile_seconds:.1f}",
        _report.ratio_cell(row),
    ]
