"""The section `checkpoints`: what `run_dir` adds to `pooled`.

Two whole runs differ by more through the machine's drift than through their checkpoints. So the
share comes from one run, in which a clock is on everything that `fit` does for its folder.
"""

import argparse
import dataclasses
import tempfile
from collections.abc import Iterator

import numpy as np

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_cold_contest
from benchmarks.step import contenders
from experiments.recipes import RECIPES

_RECIPE = "pooled"
_PARTS = {  # The worker's measure: (its text, whether each epoch has it)
    "opening_seconds": ("opening: lock, digest of the data, fingerprints, environment", False),
    "choices_seconds": ("kernel choices", False),
    "in_epoch_seconds": ("between dispatches: signals, and a checkpoint a minute", True),
    "epoch_end_seconds": ("an epoch's end: journal, checkpoint, metrics", True),
    "closing_seconds": ("final files, and closing", False),
}


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    job = contenders.job_for(options, _RECIPE, steps=1, deterministic=True)
    (training, validation), epochs = options.checkpoint_examples, options.checkpoint_epochs
    title = (
        f"checkpoints: {_RECIPE} on {training:,} + {validation:,} examples, {job.arithmetic}; "
        f"{schedule.rounds} rounds of one fit with epochs={epochs}, each in a new process"
    )
    _report.announce("checkpoints")
    sizes = {"training": training, "validation": validation, "epochs": epochs}
    with tempfile.TemporaryDirectory() as folder:
        chosen = [
            Contender(
                name=name,
                library="purenet",
                module="benchmarks.runs._kept_fit",
                settings=dataclasses.asdict(job) | sizes | {"parent": parent},
            )
            for name, parent in {"with run_dir": folder, "without": None}.items()
        ]
        table = _report.summarize("checkpoints", title, run_cold_contest(chosen, schedule))
    yield _report.Page(render(table, epochs), [table])


def render(table: _report.Table, epochs: int) -> str:
    """`epochs` are those of one turn."""
    cells = [["fit", "whole call s", "training s", "compiling s", "the rest s"]]
    for row in table.rows:
        cells.append([row.name, *(_whole_call(row) if row.status == "ok" else [row.status])])
    notes = [
        "The rest is the call's wall time outside Result.train_seconds and compile_seconds: "
        "initial weights, validation, and what run_dir adds. The rows differ by drift too, so they "
        "are only a rough check of the table below. Figures are medians, with their extremes.",
        *_report.footnotes([table]),
    ]
    whole = _report.markdown(table.title, cells, notes)
    kept = table.rows[0]
    return f"{whole}\n\n{_render_parts(kept, epochs)}" if kept.status == "ok" else whole


def _whole_call(row: _report.Row) -> list[str]:
    parts = [row.measures["train_seconds"], row.measures["compile_seconds"]]
    rest = np.divide(row.milliseconds, 1e3) - np.sum(parts, axis=0)
    return [_report.seconds_cell(row), *map(_report.range_cell, [*parts, list(rest)])]


def _render_parts(row: _report.Row, epochs: int) -> str:
    whole = RECIPES[_RECIPE].epochs
    assert whole is not None
    measures = {name: np.array(values) for name, values in row.measures.items()}
    training = (measures["train_seconds"] - measures["in_epoch_seconds"]) * whole / epochs
    cells = [["part", "ms each time", "times", "s in the recipe", "share of training"]]
    total = np.zeros_like(training)

    def in_recipe(seconds: np.ndarray) -> list[str]:
        return [
            _report.range_cell(list(seconds), ".3f"),
            _report.range_cell(list(seconds / training), ".2%"),
        ]

    for name, (text, each_epoch) in _PARTS.items():
        once, times = (measures[name] / epochs, whole) if each_epoch else (measures[name], 1)
        total += once * times
        milliseconds = _report.range_cell(list(1e3 * once), ".1f")
        cells.append([text, milliseconds, str(times), *in_recipe(once * times)])
    cells.append(["all", "-", "-", *in_recipe(total)])
    step = _report.range_cell(list(1e3 * training * epochs / whole / measures["steps"]), ".1f")
    notes = [
        "Each part is the wall time of fit's own calls for its folder, first imports and waits for "
        f"the disk included; the folder is in {tempfile.gettempdir()}. A share is of {whole} "
        f"epochs' steps alone, without compilation or validation, at the pace of the same call: "
        f"{step} ms a step, {_report.range_cell(list(training), '.1f')} s in all."
    ]
    return _report.markdown(f"What run_dir adds to the recipe's {whole} epochs", cells, notes)
