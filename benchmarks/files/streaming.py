"""The section `streaming`: its speed beside arrays in memory, and its memory as the data grows."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_cold_contest, run_contest
from benchmarks._processes import Processes
from benchmarks.files import _folder, _sizes
from benchmarks.step import contenders

_STREAMED = ("memory map", "source")
_MEMORY_COLUMNS = ("examples, data", "file MB", "peak MB", "epoch s", "peak grows")
_FORMS_LEGEND = (
    "The pictures are float32 in a .npy file, which is in the system's cache. The source reads "
    "one picture from it at each __getitem__."
)
_SPEED_LEGEND = (
    "A turn is one shuffled epoch inside fit. The share is the arrays' time over the contender's "
    "in the same round. The last loss shows that all trained on the same batches."
)
_MEMORY_LEGEND = (
    "Each row is a new process that trains one dense layer for one shuffled epoch at batch 128. "
    "Its peak is that of the whole process's resident memory, mapped pages included. Growth is "
    "over the smallest size."
)


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    yield _speed_page(options, schedule)
    yield _memory_page(options, schedule)


def _contender(form: str, folder: str, count: int, job: dict[str, Any] | None) -> Contender:
    return Contender(
        name=form,
        library="purenet",
        module="benchmarks.files._streams",
        settings={"form": form, "folder": folder, "count": count, "job": job},
        repeats=job["steps"] if job else 1,
    )


def _speed_page(options: argparse.Namespace, schedule: Schedule) -> _report.Page:
    job = contenders.job_for(options, "pooled", steps=options.steps, deterministic=True)
    name, count = "streaming speed", job.steps * job.batch_size
    with _folder.written(name, "npy", [count], schedule) as folders, Processes() as processes:
        if isinstance(folders, _report.Page):
            return folders
        chosen = [
            _contender(form, folders[count], count, dataclasses.asdict(job))
            for form in ("arrays", *_STREAMED)
        ]
        outcomes = run_contest(chosen, schedule, processes)
    title = (
        f"{name}: {job.recipe}'s training step at batch {job.batch_size}, {job.arithmetic}; "
        f"{schedule.rounds} rounds of {job.steps} steps"
    )
    table = _report.summarize(name, title, outcomes)
    return _report.Page(render_speed(table), [table])


def render_speed(table: _report.Table) -> str:
    arrays = table.rows[0]
    cells = [["data", "ms", "share of the arrays' speed", "last loss"]]
    for row in table.rows:
        cells.append([row.name, _report.time_cell(row)])
        if row.status == arrays.status == "ok":
            shares = list(np.divide(arrays.milliseconds, row.milliseconds))
            share = "-" if row is arrays else _report.range_cell(shares, ".0%")
            cells[-1] += [share, f"{row.measures['loss'][-1]:.6f}"]
    notes = [_FORMS_LEGEND, _SPEED_LEGEND, *_report.footnotes([table])]
    return _report.markdown(table.title, cells, notes)


def _memory_page(options: argparse.Namespace, schedule: Schedule) -> _report.Page:
    name, counts = "streaming memory", sorted(set(options.stream_examples))
    with _folder.written(name, "npy", counts, schedule) as folders:
        if isinstance(folders, _report.Page):
            return folders
        chosen = [
            _contender(form, folder, count, None)
            for count, folder in folders.items()
            for form in _STREAMED
        ]
        outcomes = run_cold_contest(chosen, dataclasses.replace(schedule, rounds=1))
    tables = _sizes.by_count(name, chosen, outcomes)
    notes = [_FORMS_LEGEND, _MEMORY_LEGEND]
    return _sizes.page(name, _MEMORY_COLUMNS, tables, _memory_figures, notes)


def _memory_figures(row: _report.Row, first: _report.Row | None) -> list[str]:
    peak = row.median_of("resident_bytes")
    cells = [*map(_report.megabytes_cell, (row.median_of("file_bytes"), peak))]
    cells.append(_report.seconds_cell(row))
    if first:
        cells.append(_report.factor_cell(peak, first.median_of("resident_bytes")))
    return cells
