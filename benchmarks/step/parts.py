"""The section `parts`: where the step's time goes, beside the floor of each part."""

import argparse
import collections
import math
from collections.abc import Iterator
from typing import NamedTuple

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_contest
from benchmarks._processes import Processes
from benchmarks.step import contenders
from benchmarks.step._job import PICTURE_SHAPE, Job

_FLOAT_BYTES = 4
_ADAM_PASSES = 7  # It reads weights, gradients and two moments, and writes three of them.
_LEGEND = (
    "Times are those of the ops in a profiler's trace. Ops may overlap, and XLA fuses some into a "
    "neighbour's. A convolution's row includes its ReLU and pool. A floor is the longer of two "
    "times: the direct method's products at the matrix rate, or one pass over inputs, weights "
    "and outputs at the copy rate."
)


class Work(NamedTuple):
    flops: int
    floats: int  # Read and written.


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    for recipe in dict.fromkeys(options.recipes):
        job = contenders.job_for(options, recipe, steps=1)
        _report.announce(name := f"parts of {recipe}")
        module = "benchmarks.step._profiler"
        ours = Contender(name="purenet", library="purenet", module=module, settings=vars(job))
        with Processes() as processes:
            outcomes = run_contest([ours], schedule, processes)
        title = f"{name}: one step at batch {job.batch_size}; {schedule.rounds} rounds"
        table = _report.summarize(name, title, outcomes)
        text = _render(table, job) if table.rows[0].status == "ok" else _report.render(table)
        yield _report.Page(text, [table])


def least_work(job: Job) -> dict[str, Work]:
    """By part, as the profile names it: `conv_0 forward`."""
    *extent, _ = PICTURE_SHAPE
    work, numbers = dict[str, Work](), collections.Counter[str]()
    for place, layer in enumerate(job.layers):
        if (kind := layer["kind"]) not in ("conv", "dense"):
            continue
        rows = job.batch_size * (math.prod(extent) if kind == "conv" else 1)
        pools = [n["size"] for n in job.layers[place + 1 : place + 3] if n["kind"] == "max_pool"]
        shrink = pools[0] if pools else (1, 1)
        extent = [size // by for size, by in zip(extent, shrink, strict=True)]
        weights = math.prod(layer.get("size", ())) * layer["inputs"] * layer["outputs"]
        floats = rows * layer["inputs"] + weights + rows * layer["outputs"] // math.prod(shrink)
        gradients = 2 if work else 1  # The pictures need none.
        path = f"{kind}_{numbers[kind]}"
        work[f"{path} forward"] = Work(2 * rows * weights, floats)
        work[f"{path} backward"] = Work(2 * rows * weights * gradients, floats * gradients)
        numbers[kind] += 1
    return work | {"(optimizer) forward": Work(0, _ADAM_PASSES * job.parameter_count)}


def _render(table: _report.Table, job: Job) -> str:
    [row] = table.rows
    seconds = {part: row.median_of(part) for part in row.measures}
    flop_rate, byte_rate = seconds.pop("flops_a_second"), seconds.pop("bytes_a_second")
    traced, floors = sum(seconds.values()), 0.0
    cells = [["part", "ms", "floor ms", "bound by"]]
    for part, work in least_work(job).items():
        copying = _FLOAT_BYTES * work.floats / byte_rate
        floor, bound = max((work.flops / flop_rate, "matrix"), (copying, "copy"))
        name = part.replace("(optimizer) forward", "Adam")
        cells.append([name, f"{1e3 * seconds.pop(part, 0):.2f}", f"{1e3 * floor:.2f}", bound])
        floors += floor
    cells.append(["the rest", f"{1e3 * sum(seconds.values()):.2f}"])
    cells.append(["all", f"{1e3 * traced:.2f}", f"{1e3 * floors:.2f}"])
    rates = (
        f"Matrix rate: {flop_rate / 1e9:,.0f} GFLOP/s. Copy rate on 8 MB, read plus written: "
        f"{byte_rate / 1e9:,.0f} GB/s. Untraced, in a dispatch of its own, the step takes "
        f"{row.median_milliseconds:.2f} ms."
    )
    return _report.markdown(table.title, cells, [rates, _LEGEND, *_report.footnotes([table])])
