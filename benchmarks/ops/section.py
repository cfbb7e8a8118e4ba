"""The section `ops`: each op's time, and its share of what the device was measured to do."""

import argparse
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_contest
from benchmarks._processes import Processes
from benchmarks._report import Page, Table
from benchmarks.ops import cases
from benchmarks.ops.cases import Case

_SETTLE_SECONDS = 0.03  # Less than for the step: there are thousands of turns.
_OTHERS = {"pallas": "Pallas", "lax": "jax.lax", "torch": "PyTorch"}


@dataclasses.dataclass(frozen=True)
class Limits:
    bytes_a_second: float
    flops_a_second: float

    def least_time(self, case: Case) -> tuple[float, str]:
        """The seconds that the case needs at these rates, and the rate that decides them."""
        copying = case.bytes_moved / self.bytes_a_second
        return max((copying, "copy"), (case.flops / self.flops_a_second, "matrix"))


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[Page]:
    def timed(case: Case, names: Sequence[str]) -> Table:
        _report.announce(name := f"{case.name}, {cases.PASSES[case.backward]}, {case.mode}")
        chosen = [_contender(name, case, options) for name in names]
        return _report.summarize(name, run_contest(chosen, schedule, processes))

    settle_seconds = 0 if options.on_gpu else _SETTLE_SECONDS
    schedule = dataclasses.replace(schedule, settle_seconds=settle_seconds)
    with Processes() as processes:
        limits, page = _measure_limits(options, timed)
        yield page
        for mode in dict.fromkeys(options.modes):
            names = ["purenet", "pallas", "lax"] if options.on_gpu else ["purenet", "lax"]
            if mode == "alone":  # Eager PyTorch has no counterpart of a compiled loop.
                names.append("torch")
            for backward in sorted({name != "forward" for name in options.passes}):
                chosen = [
                    dataclasses.replace(case, mode=mode, backward=backward)
                    for case in cases.select(options)
                    if case.has_weights or mode != "vmap-shared"
                ]
                caption = (
                    f"Ops, {cases.PASSES[backward]}, {mode}, in {options.dtype}; "
                    f"{schedule.rounds} rounds. After purenet's time come the others' over it."
                )
                if results := [(case, timed(case, names)) for case in chosen]:
                    yield _page(caption, results, limits, shows_paths=options.on_gpu)


def _contender(name: str, case: Case, options: argparse.Namespace) -> Contender:
    settings = dataclasses.asdict(case) | {"on_gpu": options.on_gpu}
    if name == "torch":
        library, module = "torch", "benchmarks.ops._torch"
    else:
        settings["kernels"] = {"purenet": options.kernels, "pallas": "pallas"}.get(name)
        library, module = "purenet" if settings["kernels"] else "jax", "benchmarks.ops._jax"
    return Contender(name=name, library=library, module=module, settings=settings)


def _page(
    caption: str, results: list[tuple[Case, Table]], limits: Limits | None, *, shows_paths: bool
) -> Page:
    cells = [["Op", "ms", *_OTHERS.values(), "Share of the rate", "Paths"]]
    for case, table in results:
        rows = {row.name: row for row in table.rows}
        ours, share = rows["purenet"], ""
        if limits and ours.median_milliseconds:
            seconds, rate = limits.least_time(case)
            share = f"{1e3 * seconds / ours.median_milliseconds:.0%} {rate}"
        ratios = [_report.ratio_cell(rows.get(name)) for name in _OTHERS]
        cells.append([case.name, _report.time_cell(ours), *ratios, share])
        if shows_paths:
            cells[-1].append(ours.paths or "")
    return _report.page(caption, cells, [table for _, table in results])


def _measure_limits(
    options: argparse.Namespace, timed: Callable[[Case, Sequence[str]], Table]
) -> tuple[Limits | None, Page]:
    """Each rate is that of the faster library."""
    copy, product, _ = yardsticks = cases.yardsticks(options)
    tables = [timed(case, ["lax", "torch"]) for case in yardsticks]
    copying, multiplying, dispatch = (
        min((row.median_milliseconds for row in table.rows if row.median_milliseconds), default=0)
        for table in tables
    )
    if not (copying and multiplying):
        return None, _report.contender_page("The device's rates are unknown.", "Op", tables)
    limits = Limits(1e3 * copy.bytes_moved / copying, 1e3 * product.flops / multiplying)
    text = (
        f"The copy rate, read plus written, is {limits.bytes_a_second / 1e9:,.1f} GB/s, the matrix "
        f"rate {limits.flops_a_second / 1e9:,.0f} GFLOP/s, and a dispatch takes {dispatch:.3f} ms."
    )
    return limits, Page(text, tables)
