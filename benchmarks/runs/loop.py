"""The sections `loop` and `history`: what the loop itself costs, and whether that grows."""

import argparse
from collections.abc import Iterator

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_cold_contest, run_contest
from benchmarks._processes import Processes

_STEPS = {"dense": 468, "pooled": 40}
_EARLY, _LATE = 100, 5000


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    for model, steps in _STEPS.items():
        _report.announce(name := f"loop, {model}")
        chosen = [
            Contender(
                name=form,
                library="purenet",
                module="benchmarks.runs._own_step",
                settings={"model": model, "steps": steps, "as_scan": form == "scan"},
                repeats=steps,
            )
            for form in ("purenet", "scan")
        ]
        title = f"{name}: train_loop beside a scan of the same step; turns of {steps} steps"
        with Processes() as processes:
            table = _report.summarize(name, title, run_contest(chosen, schedule, processes))
        yield _report.Page(_report.render(table), [table])


def history_pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    _report.announce("history")
    settings = {"early": _EARLY, "late": _LATE}
    module = "benchmarks.runs._long_fit"
    chosen = [Contender(name="with run_dir", library="purenet", module=module, settings=settings)]
    title = f"history: the median of the 50 epochs up to each; {schedule.rounds} rounds"
    table = _report.summarize("history", title, run_cold_contest(chosen, schedule))
    cells, row = [["fit", f"epoch {_EARLY}, ms", f"epoch {_LATE:,}, ms", "growth"]], table.rows[0]
    figures = [_report.range_cell(values) for values in row.measures.values()]
    cells.append([row.name, *(figures or [row.status])])
    yield _report.Page(_report.markdown(title, cells, _report.footnotes([table])), [table])
