"""The section `lstm`: the training step of `experiments.mnist_lstm`, at a constant rate."""

import argparse
import dataclasses
from collections.abc import Iterator
from typing import Any

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_contest
from benchmarks._processes import Processes
from benchmarks.step._job import CLASS_COUNT, PICTURE_SHAPE, Job

EXPERIMENT_UNITS = 96
_ENTRIES: dict[str, tuple[str, dict[str, Any]]] = {  # name: (library, options)
    "purenet": ("purenet", {}),
    "flax": ("flax", {}),
    "flax-scan": ("flax", {"scanned": True}),
    "flax-unrolled": ("flax", {"unrolled": True}),
    "torch": ("torch", {"channels_last": False}),
}
NAMES = list(_ENTRIES)
_LEGEND = (
    "purenet's figure is the step inside fit. Flax has nn.RNN(nn.OptimizedLSTMCell): one jit a "
    "step, all steps in a scan, or one jit a step with the rows unrolled. PyTorch has nn.LSTM, "
    "with its second bias held at zero and, as in XLA, denormal numbers flushed."
)


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    for units in dict.fromkeys(options.lstm_units):
        job = make_job(units, steps=options.steps, kernels=options.kernels, on_gpu=options.on_gpu)
        _report.announce(name := f"lstm of {units} units")
        chosen = [
            Contender(
                name=entry,
                library=library,
                module=f"benchmarks.step._{library}",
                settings=dataclasses.asdict(job) | own,
                repeats=job.steps,
            )
            for entry, (library, own) in _ENTRIES.items()
            if entry in options.lstm_contenders
        ]
        title = (
            f"{name}: training step on 28 rows of 28 pixels, RMSProp at batch {job.batch_size}, "
            f"{job.arithmetic}, {job.parameter_count:,} parameters; "
            f"{schedule.rounds} rounds of {job.steps} steps"
        )
        with Processes() as processes:
            table = _report.summarize(name, title, run_contest(chosen, schedule, processes))
        yield _report.Page(f"{_report.render(table)}\n{_LEGEND}", [table])


def make_job(units: int, *, steps: int, kernels: str, on_gpu: bool = False) -> Job:
    width = PICTURE_SHAPE[1]
    return Job(
        recipe="lstm",
        kernels=kernels,
        on_gpu=on_gpu,
        deterministic=False,
        batch_size=128,
        optimizer="rmsprop",
        learning_rate=1e-2,
        steps=steps,
        parameter_count=(width + units + 1) * 4 * units + (units + 1) * CLASS_COUNT,
        layers=[
            {"kind": "lstm", "inputs": width, "outputs": units},
            {"kind": "dense", "inputs": units, "outputs": CLASS_COUNT},
        ],
    )
