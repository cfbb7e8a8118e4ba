"""The section `startup`. Every turn is the first of a new process."""

import argparse
import dataclasses
import tempfile
from collections.abc import Iterator

import numpy as np

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_cold_contest
from benchmarks._report import Page, Table
from benchmarks.networks import contenders
from benchmarks.networks.sections import make_job

_STATEMENTS = ["import purenet", "from purenet import *"]


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[Page]:
    tables = [_imports(schedule), _first_step(options, schedule), _short_fits(options, schedule)]
    cells = [["Job", "Contender", "Seconds"]]
    for table in tables:
        for row in table.rows:
            name = table.name if row is table.rows[0] else ""
            cells.append([name, row.name, _report.time_cell(row, in_seconds=True)])
    *_, plain, kept = tables[-1].rows
    if plain.status == kept.status == "ok":
        added = np.subtract(kept.milliseconds, plain.milliseconds) / 1e3
        cells.append(["", "what run_dir adds", _report.with_range(list(added))])
    caption = (
        f"Each in a new process; {schedule.rounds} rounds. The first step includes making the "
        "weights and compiling. A warm start finds its compiled programs on disk."
    )
    yield _report.page(caption, cells, tables)


def _imports(schedule: Schedule) -> Table:
    _report.announce(name := "Imports after jax and optax")
    chosen = [
        Contender(
            name=f"`{statement}`",
            library="purenet",
            module="benchmarks.startup._importer",
            settings={"statement": statement},
        )
        for statement in _STATEMENTS
    ]
    return _report.summarize(name, run_cold_contest(chosen, schedule))


def _first_step(options: argparse.Namespace, schedule: Schedule) -> Table:
    job = dataclasses.replace(make_job(options.startup_network, options), steps=1)
    _report.announce(name := f"First step of {job.network}")
    return _report.summarize(name, run_cold_contest(contenders.select(["flax"], job), schedule))


def _short_fits(options: argparse.Namespace, schedule: Schedule) -> Table:
    def contender(name: str, *, cache: str | None, has_folder: bool) -> Contender:
        settings = dataclasses.asdict(job) | {"cache": cache, "has_folder": has_folder}
        module = "benchmarks.startup._short_fit"
        return Contender(name=name, library="purenet", module=module, settings=settings)

    job = make_job("pooled", options)
    _report.announce(name := "Fit of pooled, one step and validation")
    with tempfile.TemporaryDirectory() as cache:
        chosen = [
            contender("cold", cache=None, has_folder=False),
            contender("warm", cache=cache, has_folder=False),
            contender("warm with run_dir", cache=cache, has_folder=True),
        ]
        run_cold_contest(chosen[1:], dataclasses.replace(schedule, rounds=1))  # Fills the cache.
        return _report.summarize(name, run_cold_contest(chosen, schedule))
