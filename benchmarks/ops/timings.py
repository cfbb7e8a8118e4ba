"""The section `ops`: each op's time, and its share of what the device was measured to do."""

import argparse
import dataclasses
from collections.abc import Iterator

from benchmarks import _report
from benchmarks._contest import Schedule
from benchmarks._processes import Processes
from benchmarks.ops import cases
from benchmarks.ops._case import Case
from benchmarks.ops._field import Field

_LEGEND = (
    "A time is the median for one application of the op, with half the rounds' range. In brackets "
    "is its share of the copy bandwidth or the matrix rate, whichever the case names. A cache, or "
    "a method with fewer products, can take it over 100%."
)


@dataclasses.dataclass(frozen=True)
class Limits:
    bytes_a_second: float
    flops_a_second: float

    def least_time(self, case: Case) -> tuple[float, str]:
        """The seconds that the case needs at these rates, and the rate that decides them."""
        copying = case.bytes_moved / self.bytes_a_second
        return max((copying, "copy"), (case.flops / self.flops_a_second, "matrix"))


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    with Processes() as processes:
        field = Field(options, schedule, processes)
        limits, page = _measure_limits(field)
        yield page
        for mode in dict.fromkeys(options.modes):
            tables = [
                _time(field, dataclasses.replace(case, mode=mode, backward=backward), limits)
                for case in cases.select(options)
                if case.has_weights or mode != "vmap-shared"
                for backward in sorted({name != "forward" for name in options.passes})
            ]
            if tables:
                title = f"ops, {mode}: {options.dtype}; {options.rounds} rounds"
                yield _report.side_by_side(title, "case", tables, [_LEGEND])


def _time(field: Field, case: Case, limits: Limits | None) -> _report.Table:
    # Eager PyTorch has no counterpart of a compiled loop.
    names = ["purenet", "pallas", "lax", *(["torch"] if case.mode == "alone" else [])]
    title = f"{case.name}, {cases.PASSES[case.backward]}"
    if limits is None:
        return field.time(case, title, names)
    seconds, bound = limits.least_time(case)
    table = field.time(case, f"{title} ({bound})", names)
    for row in table.rows:
        if row.median_milliseconds:
            row.share = 1e3 * seconds / row.median_milliseconds
    return table


def _measure_limits(field: Field) -> tuple[Limits | None, _report.Page]:
    """Each rate is that of the faster library."""
    copy, product, _ = yardsticks = cases.yardsticks(field.options)
    tables = [field.time(case, case.name, ["lax", "torch"]) for case in yardsticks]
    copying, multiplying, _ = (
        min((row.median_milliseconds for row in table.rows if row.median_milliseconds), default=0)
        for table in tables
    )
    limits, notes = None, ["An op whose time is near that of the dispatch measures the host."]
    if copying and multiplying:
        limits = Limits(1e3 * copy.bytes_moved / copying, 1e3 * product.flops / multiplying)
        notes.append(
            f"Copy bandwidth, read plus written: {limits.bytes_a_second / 1e9:,.1f} GB/s. "
            f"Matrix rate: {limits.flops_a_second / 1e9:,.0f} GFLOP/s."
        )
    cells = [["case", "lax ms", "torch ms"]]
    cells += [[table.title, *map(_report.time_cell, table.rows)] for table in tables]
    title = f"yardsticks: {field.options.dtype}"
    text = _report.markdown(title, cells, [*notes, *_report.footnotes(tables)])
    return limits, _report.Page(text, tables)
