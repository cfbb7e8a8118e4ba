"""The section `sprint`: the time to train in a warm process, and that of a whole program."""

import argparse
import dataclasses
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import purenet as pn
from benchmarks import _report
from benchmarks._contest import Contender, Row, Schedule, run_contest
from benchmarks._processes import Processes
from benchmarks.networks import contenders
from benchmarks.sprint import _digits

_MOST_PROGRAM_ROUNDS = 5
_TRAINING = "Training new weights, in a process that has done so before, with seeds from 0"
_PROGRAM = (
    "A whole program, which starts Python, reads one file, trains and tests. purenet's is "
    "`mnist_cnn --recipe sprint`, which also writes its run folder. Cold, it finds no compiled "
    "program on disk"
)


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    try:
        data = pn.data.mnist() if options.sprint_data == "mnist" else pn.data.mnist_sample()
    except pn.data.DataUnavailableError as error:
        missing = Row(name="MNIST", library="purenet", status="missing", problem=str(error))
        yield _page("sprint", "sprint needs MNIST, or --sprint-data sample.", [missing])
        return
    schedule = dataclasses.replace(schedule, warms_up=False)  # A first turn has hundreds of steps.
    fewer = dataclasses.replace(schedule, rounds=min(schedule.rounds, _MOST_PROGRAM_ROUNDS))
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "digits.npz")
        _digits.write(file, data.train, data.test)  # type: ignore[arg-type]
        for name, chosen, turns, text in (
            ("sprint, training", _trainers(options, str(file)), schedule, _TRAINING),
            ("sprint, whole program", _programs(options, str(file)), fewer, _PROGRAM),
        ):
            _report.announce(name)
            with Processes() as processes:
                rows = run_contest(chosen, turns, processes)
            caption = f"{text}; {len(data.train[0]):,} digits, {turns.rounds} rounds."
            yield _page(name, caption, rows)


def _trainers(options: argparse.Namespace, file: str) -> list[Contender]:
    settings = {
        "purenet": {"kernels": options.kernels},
        "torch-channels-last": {"channels_last": True, "on_gpu": options.on_gpu},
        "torch-nchw": {"channels_last": False, "on_gpu": options.on_gpu},
    }
    return [
        Contender(
            name=name,
            library=(library := name.partition("-")[0]),
            module=f"benchmarks.sprint._{library}",
            settings=own | {"file": file},
        )
        for name, own in settings.items()
        if name in contenders.expand(options.contenders or ["torch"])
    ]


def _programs(options: argparse.Namespace, file: str) -> list[Contender]:
    device = "cuda" if options.on_gpu else "cpu"
    ours = ["-m", "experiments.mnist_cnn", "--recipe", "sprint", "--data", file, "--out", "OUT"]
    ours += ["--kernels", options.kernels]
    theirs = ["-m", "benchmarks.sprint._torch", file, device]
    return [
        Contender(
            name=name,
            library=name.partition("-")[0],
            module="benchmarks.sprint._program",
            settings={"arguments": arguments, "is_cold": name.endswith("cold"), "device": device},
        )
        for name, arguments in {"purenet": ours, "purenet-cold": ours, "torch": theirs}.items()
    ]


def _page(name: str, caption: str, rows: list[Row]) -> _report.Page:
    table = _report.summarize(name, rows)
    cells = [["Contender", "Seconds", "Over purenet's", "Mean test accuracy"]]
    for row in table.rows:
        cells.append([row.name, _report.time_cell(row, in_seconds=True), _report.figure(row.ratio)])
        if scores := row.measures.get("accuracy"):
            cells[-1].append(f"{statistics.mean(scores):.2%} ({min(scores):.2%}-{max(scores):.2%})")
    return _report.page(caption, cells, [table])
