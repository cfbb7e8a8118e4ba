"""The section `networks`: each network's training step, inference, compile time and memory."""

import argparse
import dataclasses
import statistics
from collections.abc import Iterator, Sequence
from typing import Any

from benchmarks import _budget, _report
from benchmarks._contest import Contender, Schedule, run_contest
from benchmarks._processes import Processes
from benchmarks.networks import _purenet
from benchmarks.networks.catalogue import NETWORKS, Job

_ENTRIES: dict[str, tuple[str, dict[str, Any]]] = {  # name: (library, options)
    "purenet": ("purenet", {}),
    "purenet-nondeterministic": ("purenet", {"deterministic": False}),
    "flax": ("flax", {}),
    "torch": ("torch", {"channels_last": False}),
    "torch-channels-last": ("torch", {"channels_last": True}),
    "torch-compile": ("torch", {"channels_last": True, "mode": "default"}),
    "torch-cuda-graph": ("torch", {"channels_last": True, "mode": "reduce-overhead"}),
}
NAMES = list(_ENTRIES)
_GPU_ONLY = {"purenet-nondeterministic", "torch-cuda-graph"}
_GPU_STEPS = 10
_COLUMNS = (
    "contender",
    "step ms",
    "/ purenet",
    "inference ms",
    "/ purenet",
    "compile s",
    "peak MB",
)


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    dtypes = dict.fromkeys(options.network_dtypes, 1)
    for dtype, until in _budget.deadlines(dtypes, schedule.deadline):
        tables = []
        for name, end in _budget.deadlines(dict.fromkeys(options.networks, 1), until):
            job = make_job(name, options, dtype)
            _report.announce(label := f"{name} in {dtype}")
            title = (
                f"{label}: width {job.width}, batch {job.batch_size}, {job.parameter_count:,} "
                f"parameters, Adam; {schedule.rounds} rounds of {job.steps} steps"
            )
            with Processes() as processes:
                timed = dataclasses.replace(schedule, deadline=end)
                outcomes = run_contest(_select(options.network_contenders, job), timed, processes)
            tables.append(table := _report.summarize(label, title, outcomes))
            cells = [_COLUMNS, *(_cells(row, table.rows[0]) for row in table.rows)]
            yield _report.Page(_report.markdown(title, cells, _report.footnotes([table])), [table])
        yield _report.Page(_summary(tables), [])


def make_job(name: str, options: argparse.Namespace, dtype: str) -> Job:
    network, on_gpu = NETWORKS[name], options.on_gpu
    job = Job(
        network=name,
        width=options.network_width or network.width,
        batch_size=options.network_batch
        or (network.gpu_batch_size if on_gpu else network.batch_size),
        steps=_GPU_STEPS if on_gpu else network.steps,
        on_gpu=on_gpu,
        dtype=dtype,
    )
    one_example = dataclasses.replace(job, batch_size=1, steps=1)
    return dataclasses.replace(job, parameter_count=_purenet.parameter_count(one_example))


def _select(wanted: Sequence[str], job: Job) -> list[Contender]:
    unfit = set() if job.on_gpu else set(_GPU_ONLY)
    if job.rank < 2:
        unfit.add("torch-channels-last")
    return [
        Contender(
            name=name,
            library=library,
            module=f"benchmarks.networks._{library}",
            settings=dataclasses.asdict(job) | own,
            repeats=job.steps,
        )
        for name, (library, own) in _ENTRIES.items()
        if name == "purenet" or (name in wanted and name not in unfit)
    ]


def _inference(row: _report.Row) -> float | None:
    return 1e3 * row.median_of("inference") if row.measures else None


def _cells(row: _report.Row, ours: _report.Row) -> list[str]:
    if row.status != "ok":
        return [row.name, row.status]
    return [
        row.name,
        _report.time_cell(row),
        _report.ratio_cell(row),
        f"{_inference(row):.3f}",
        _report.factor_cell(_inference(row), _inference(ours)),
        f"{row.compile_seconds:.1f}",
        _report.megabytes_cell(row.peak_bytes),
    ]


def _summary(tables: Sequence[_report.Table]) -> str:
    lines = []
    for library in ("torch", "flax"):
        ratios = {
            table.name: row.ratio
            for table in tables
            for row in table.rows
            if row.ratio and row.name == table.best.get(library)
        }
        if ratios:
            mean, least = (
                statistics.geometric_mean(ratios.values()),
                min(ratios, key=ratios.__getitem__),
            )
            lines.append(
                f"The step of {library} at its best takes {mean:.2f}x purenet's time (the "
                f"geometric mean of {len(ratios)}), and at least {ratios[least]:.2f}x ({least})."
            )
    return "\n".join(lines)
