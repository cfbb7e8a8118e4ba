"""The section `sprint`: the time to train in a warm process, and that of a whole program."""

import argparse
import dataclasses
import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import purenet as pn
from benchmarks import _report
from benchmarks._contest import Contender, Outcome, Schedule, run_contest
from benchmarks._processes import Processes
from benchmarks.sprint import _digits

_MOST_PROGRAM_ROUNDS = 5
_TRAINING_LEGEND = (
    "A turn makes new weights and trains them, in a process that has done so before. Its seed is "
    "the round's number, from 0. Testing is not timed."
)
_PROGRAM_LEGEND = (
    "A turn starts Python, imports, reads one .npz file, trains and tests. purenet's is "
    "experiments.mnist_cnn, which also writes its checkpoint, curves and report; cold, it finds "
    "no compiled program on disk."
)


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    try:
        data = pn.data.mnist() if options.sprint_data == "mnist" else pn.data.mnist_sample()
    except pn.data.DataUnavailableError as error:
        missing = Outcome(name="MNIST", library="purenet", status="missing", problem=str(error))
        yield _page("sprint", "sprint", [missing], "Or pass --sprint-data sample.")
        return
    with tempfile.TemporaryDirectory() as folder, Processes() as processes:
        file = Path(folder, "digits.npz")
        _digits.write(file, data.train, data.test)  # type: ignore[arg-type]
        fewer = dataclasses.replace(schedule, rounds=min(schedule.rounds, _MOST_PROGRAM_ROUNDS))
        for name, chosen, turns, legend in (
            ("sprint, training", _trainers(options, str(file)), schedule, _TRAINING_LEGEND),
            ("sprint, whole program", _programs(options, str(file)), fewer, _PROGRAM_LEGEND),
        ):
            _report.announce(name)
            title = f"{name}: {len(data.train[0]):,} digits; {turns.rounds} rounds"
            yield _page(name, title, run_contest(chosen, turns, processes), legend)
            processes.end()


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


def _page(name: str, title: str, outcomes: list[Outcome], legend: str) -> _report.Page:
    table = _report.summarize(name, title, outcomes)
    cells = [["contender", "s", "time / purenet's"]]
    if any(row.measures for row in table.rows):
        cells[0].append("mean test accuracy")
    for row in table.rows:
        if row.status != "ok":
            cells.append([row.name, row.status])
            continue
        cells.append([row.name, _report.seconds_cell(row), _report.ratio_cell(row)])
        if scores := row.measures.get("accuracy"):
            cells[-1].append(
                f"{statistics.mean(scores):.2%} ({min(scores):.2%} to {max(scores):.2%})"
            )
    text = _report.markdown(title, cells, [legend, *_report.footnotes([table])])
    return _report.Page(text, [table])
