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


def _contender(name: str, worker: str, **settings: object) -> Contender:
    module = f"benchmarks.startup.{worker}"
    return Contender(name=name, library="purenet", module=module, settings=settings)


def _imports(schedule: Schedule) -> Table:
    _report.announce(name := "Imports after jax and optax")
    chosen = [_contender(f"`{line}`", "_importer", statement=line) for line in _STATEMENTS]
    return _report.summarize(name, run_cold_contest(chosen, schedule))


def _first_step(options: argparse.Namespace, schedule: Schedule) -> Table:
    job = dataclasses.replace(make_job(options.startup_network, options), steps=1)
    _report.announce(name := f"First step of {job.network}")
    return _report.summarize(name, run_cold_contest(contenders.select(["flax"], job), schedule))


def _short_fits(options: argparse.Namespace, schedule: Schedule) -> Table:
    job = dataclasses.asdict(make_job("pooled", options))
    _report.announce(name := "Fit of pooled, one step and validation")
    with tempfile.TemporaryDirectory() as cache:
        chosen = [
            _contender("cold", "_short_fit", cache=None, has_folder=False, **job),
            _contender("warm", "_short_fit", cache=cache, has_folder=False, **job),
            _contender("warm with run_dir", "_short_fit", cache=cache, has_folder=True, **job),
        ]
        run_cold_contest(chosen[1:], dataclasses.replace(schedule, rounds=1))  # Fills the cache.
        return _report.summarize(name, run_cold_contest(chosen, schedule))
