"""The sections `step` and `networks`, which train networks of the same catalogue.

`step` shows every form of every library on two small networks. `networks` adds inference, and sums
up many networks by each library's fastest form.
"""

import argparse
import dataclasses
import statistics
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

from benchmarks import _contest, _report
from benchmarks._contest import Row, Schedule, run_contest
from benchmarks._processes import Processes
from benchmarks._report import Page, Table
from benchmarks.networks import _purenet, contenders
from benchmarks.networks.catalogue import NETWORKS, Job

_CPU_CONTENDERS = ["flax", "torch", "torch-compile"]
_GPU_NETWORK_CONTENDERS = [*_CPU_CONTENDERS, "purenet-nondeterministic", "torch-cuda-graph"]
_GPU_STEP_CONTENDERS = {name for name in contenders.NAMES if not name.startswith("purenet")}
_GPU_STEP_CONTENDERS |= {"purenet-no-graph"}
# Compiling PyTorch for every batch size would not fit in the time limit.
_GPU_BATCH_CONTENDERS = ["flax", "flax-scan", "torch-channels-last"]
_GPU_BATCH_SIZES = [32, 4096, 256, 1024]  # The extremes come first, since time may run out.
_MOST_EXAMPLES, _MOST_GPU_EXAMPLES = 2**13, 2**17  # In a turn, so a large batch gets fewer steps.
_PEERS = {"torch": "PyTorch", "flax": "Flax"}


def make_job(
    name: str, options: argparse.Namespace, batch_size: int | None = None, **settings: Any
) -> Job:
    network, on_gpu = NETWORKS[name], options.on_gpu
    batch_size = batch_size or (network.gpu_batch_size if on_gpu else network.batch_size)
    steps = network.gpu_steps if on_gpu else network.steps
    most_steps = max(2, (_MOST_GPU_EXAMPLES if on_gpu else _MOST_EXAMPLES) // batch_size)
    job = Job(
        network=name,
        width=options.network_width or network.width,
        batch_size=batch_size,
        steps=options.steps or min(steps, most_steps),
        kernels=options.kernels,
        on_gpu=on_gpu,
        **settings,
    )
    return dataclasses.replace(job, parameter_count=_purenet.parameter_count(job))


def step_pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[Page]:
    def timed(sizes: Sequence[int | None], usual: Collection[str], deterministic: bool) -> Page:
        tables = []
        for size in dict.fromkeys(sizes):
            for recipe in dict.fromkeys(options.recipes):
                job = make_job(recipe, options, size, deterministic=deterministic)
                name = f"{recipe}, batch {job.batch_size}"
                if options.on_gpu and deterministic:
                    name += ", deterministic"
                tables.append(_run(name, job, options.contenders or usual, schedule, processes))
                if not options.time_limit:  # Only a new process has a peak memory of its own.
                    processes.end()
        arithmetic = "float32 with tf32 products" if options.on_gpu else "float32"
        caption = f"A training step with Adam, in {arithmetic}; {schedule.rounds} rounds."
        if schedule.compile_together:
            caption += " All compiled at once; with --time-limit 0 they do so in turn."
        return _report.contender_page(caption, "Network", tables)

    sizes = options.batch_sizes or [None]
    with Processes() as processes:
        if not options.on_gpu:
            yield timed(sizes, _CPU_CONTENDERS, deterministic=True)
            return
        yield timed(sizes, _GPU_STEP_CONTENDERS, deterministic=False)
        yield timed(sizes, _GPU_STEP_CONTENDERS, deterministic=True)
        if not options.batch_sizes:
            yield timed(_GPU_BATCH_SIZES, _GPU_BATCH_CONTENDERS, deterministic=False)


def network_pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[Page]:
    wanted = options.contenders or (_GPU_NETWORK_CONTENDERS if options.on_gpu else _CPU_CONTENDERS)
    dtypes = dict.fromkeys(options.network_dtypes, 1)
    for dtype, until in _contest.deadlines(dtypes, schedule.deadline):
        jobs = [
            make_job(name, options, size, dtype=dtype, infers=True)
            for size in options.batch_sizes or [None]
            for name in options.networks
        ]
        results = []
        for job, end in _contest.deadlines(dict.fromkeys(jobs, 1), until):
            name = f"{job.network}, batch {job.batch_size}, {dtype}"
            with Processes() as processes:
                limited = dataclasses.replace(schedule, deadline=end)
                table = _run(name, job, wanted, limited, processes)
            results.append((job, table))
            caption = f"{job.parameter_count:,} parameters, {job.steps} steps a turn."
            detail = _report.contender_page(caption, "Network", [table])
            yield dataclasses.replace(detail, is_detail=True)
        caption = (
            f"A training step with Adam, and inference, in {dtype}; {schedule.rounds} rounds. "
            "After each time come the peers' times over it, in their fastest forms."
        )
        yield dataclasses.replace(summary(caption, results), tables=[])


def _run(
    name: str, job: Job, wanted: Collection[str], schedule: Schedule, processes: Processes
) -> Table:
    _report.announce(name)
    return _report.summarize(name, run_contest(contenders.select(wanted, job), schedule, processes))


def summary(caption: str, results: Sequence[tuple[Job, Table]]) -> Page:
    """A line for each network. The first row of each table is purenet's."""
    peers = list(_PEERS.values())
    times = ["Step, ms", *peers, "Inference, ms", *peers]
    costs = ["Compiling, s", "Flax's", "Peak MB", *(f"{peer}'s" for peer in peers)]
    cells = [["Network", "Batch", *times, *costs]]
    cells += [[job.network, str(job.batch_size), *_figures(table)] for job, table in results]
    tables = [table for _, table in results]
    steps = [_mean(_step_ratio(table, library) for table in tables) for library in _PEERS]
    inference = [_mean(_inference_ratio(table, library) for table in tables) for library in _PEERS]
    cells.append(["Geometric mean", "", "", *steps, "", *inference])
    return _report.page(caption, cells, tables)


def _figures(table: Table) -> list[str]:
    ours, flax = table.rows[0], table.best("flax")
    peers = [table.best(library) for library in _PEERS]
    compiling = [row.compile_seconds if row else None for row in (ours, flax)]
    return [
        _report.time_cell(ours),
        *map(_report.ratio_cell, peers),
        _report.figure(_inference_milliseconds(ours)),
        *(_report.figure(_inference_ratio(table, library)) for library in _PEERS),
        *("" if seconds is None else f"{seconds:.1f}" for seconds in compiling),
        *(_report.megabytes(row.peak_bytes if row else None) for row in (ours, *peers)),
    ]


def _step_ratio(table: Table, library: str) -> float | None:
    best = table.best(library)
    return best.ratio if best else None


def _inference_milliseconds(row: Row) -> float | None:
    return 1e3 * statistics.median(row.measures["inference"]) if row.measures else None


def _inference_ratio(table: Table, library: str) -> float | None:
    """The form that is fastest at inference need not be the one that trains fastest."""
    ours = _inference_milliseconds(table.rows[0])
    comparable = [row for row in table.rows if row.library == library and row.ratio]
    theirs = min(filter(None, map(_inference_milliseconds, comparable)), default=None)
    return theirs / ours if ours and theirs else None


def _mean(ratios: Iterable[float | None]) -> str:
    known = list(filter(None, ratios))
    return _report.figure(statistics.geometric_mean(known)) if known else ""
