"""The section `sweep`: one call of `sweep` beside a call of `fit` for each member."""

import argparse
import dataclasses
from collections.abc import Iterator

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_cold_contest
from benchmarks.step import contenders

AXES = ["seeds", "rates"]
_FORMS = {  # name: what it does
    "sweep-serial": "is sweep(..., vectorize=False), a CPU's default",
    "sweep-vectorized": "is sweep(..., vectorize=True), a GPU's default",
    "fit-new-optimizer": "writes optax.adam(...) in each call of fit",
    "fit-shared-optimizer": "passes one optimizer to all calls of fit",
}
_COLUMNS = ("contender", "s", "/ serial", "compiling s", "training s", "last loss", "peak MB")
_LEGEND = (
    "A turn is the wall time of all members in a new process, compilation included, with JAX's "
    "cache on disk off, as it is by default. Compiling and training are sums over the members' "
    "results. The last loss is their mean, and shows that all did the same work."
)


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    job = contenders.job_for(options, "pooled", steps=options.sweep_steps, deterministic=True)
    count = options.sweep_members
    for axis in dict.fromkeys(options.sweep_over):
        _report.announce(name := f"sweep of {count} {axis}")
        chosen = [
            Contender(
                name=form,
                library="purenet",
                module="benchmarks.runs._members",
                settings=dataclasses.asdict(job) | {"form": form, "axis": axis, "count": count},
            )
            for form in _FORMS
            if axis == "seeds" or form != "fit-shared-optimizer"  # It has only one rate.
        ]
        title = (
            f"{name}: {job.recipe}, {job.steps} steps each at batch {job.batch_size}, "
            f"{job.arithmetic}; {schedule.rounds} rounds"
        )
        table = _report.summarize(name, title, run_cold_contest(chosen, schedule))
        yield _report.Page(render(table), [table])


def render(table: _report.Table) -> str:
    serial = table.rows[0].median_milliseconds
    cells = [list(_COLUMNS)]
    for row in table.rows:
        if row.median_milliseconds is None:
            cells.append([row.name, row.status])
            continue
        cells.append(
            [
                row.name,
                _report.seconds_cell(row),
                _report.factor_cell(row.median_milliseconds, serial),
                f"{row.median_of('compile_seconds'):.2f}",
                f"{row.median_of('train_seconds'):.2f}",
                f"{row.median_of('loss'):.4f}",
                _report.megabytes_cell(row.peak_bytes),
            ]
        )
    forms = "; ".join(f"{row.name} {_FORMS[row.name]}" for row in table.rows)
    return _report.markdown(table.title, cells, [f"{forms}.", _LEGEND, *_report.footnotes([table])])
