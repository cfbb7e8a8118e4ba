"""The section `folder`: how much later the first step ends with `run_dir` than without."""

import argparse
import dataclasses
import tempfile
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_cold_contest

_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def add_options(add: Callable[..., object]) -> None:
    add("--folder-model", default=_MODEL, metavar="NAME", help="a name on the hub, or a folder")


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    _report.announce("folder")
    jobs = {
        "mnist_cnn": {"examples": options.checkpoint_examples},
        f"LoRA on {options.folder_model}": {"model": options.folder_model},
    }
    tables = [_contest(name, settings, schedule) for name, settings in jobs.items()]
    cells = [["job", "without, s", "with run_dir, s", "added, s"]]
    for table in tables:
        if all(row.status == "ok" for row in table.rows):
            plain, kept = (np.divide(row.milliseconds, 1e3) for row in table.rows)
            figures = (_report.range_cell(list(s)) for s in (plain, kept, kept - plain))
            cells.append([table.title, *figures])
        else:
            cells.append([table.title, *(row.status for row in table.rows)])
    title = (
        "folder: from the call of fit to the end of its first step, each in a new process that "
        f"finds its compiled programs in the cache; {schedule.rounds} rounds"
    )
    yield _report.Page(_report.markdown(title, cells, _report.footnotes(tables)), tables)


def _contest(name: str, settings: dict[str, Any], schedule: Schedule) -> _report.Table:
    with tempfile.TemporaryDirectory() as scratch:
        chosen = [
            Contender(
                name=contender,
                library="purenet",
                module="benchmarks.runs._first_step",
                settings=settings | {"scratch": scratch, "has_folder": has_folder},
            )
            for contender, has_folder in {"without": False, "with run_dir": True}.items()
        ]
        run_cold_contest(chosen, dataclasses.replace(schedule, rounds=1))  # It fills the cache.
        return _report.summarize(f"folder for {name}", name, run_cold_contest(chosen, schedule))
