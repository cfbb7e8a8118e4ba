"""Times a training step of purenet, Flax and PyTorch, interleaved, on whatever device is there."""

import argparse
import dataclasses
import json
import sys
from collections.abc import Sequence
from pathlib import Path

from benchmarks import _machine, _report
from benchmarks._contest import Schedule, run_contest
from benchmarks.step import contenders


def main(arguments: Sequence[str] | None = None) -> int:
    """Returns 1 if a contender failed. One that is not installed is only reported."""
    options = _parse(arguments)
    schedule = Schedule(rounds=options.rounds, timeout_seconds=options.timeout)
    machine = _machine.describe_host()
    print(", ".join(machine.values()), flush=True)
    tables: list[_report.Table] = []
    for recipe in dict.fromkeys(options.recipes):
        job = contenders.make_job(recipe, steps=options.steps, kernels=options.kernels)
        title = (
            f"{recipe}: training step at batch {job.batch_size}, float32, "
            f"{job.parameter_count:,} parameters; {options.rounds} rounds of {job.steps} steps"
        )
        print(f"Running {recipe}...", file=sys.stderr, flush=True)
        outcomes = run_contest(contenders.select(options.contenders, job), schedule)
        tables.append(_report.summarize(recipe, title, outcomes, repeats=job.steps))
        print(f"\n{_report.render(tables[-1])}", flush=True)
        if options.json:  # After each table, so that an interrupted run keeps what it has.
            results = {"machine": machine, "tables": list(map(dataclasses.asdict, tables))}
            options.json.write_text(json.dumps(results, indent=2) + "\n")
    return int(any(row.status == "failed" for table in tables for row in table.rows))


def _parse(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        formatter_class=argparse.ArgumentDefaultsHelpFormatter,
    )
    add = parser.add_argument
    recipes, names = contenders.RECIPE_NAMES, contenders.NAMES
    add("--recipes", nargs="+", choices=recipes, default=recipes, help="networks to train")
    add(
        "--contenders",
        nargs="+",
        choices=[*names, "torch"],
        default=names,
        metavar="NAME",
        help="who takes part; torch stands for its three forms",
    )
    add("--rounds", type=_positive, default=7, help="timed turns of each contender")
    add("--steps", type=_positive, default=100, help="training steps in a turn")
    add("--kernels", choices=["auto", "pallas", "xla"], default="auto", help="purenet's kernels")
    add("--timeout", type=_positive, default=900, help="seconds after which a turn has failed")
    add("--json", type=Path, metavar="FILE", help="also write the results, with every turn's time")
    options = parser.parse_args(arguments)
    if options.json and (options.json.is_dir() or not options.json.parent.is_dir()):
        parser.error(f"--json: {options.json} is not a file in an existing folder")
    return options


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a whole number from 1 up, got {text!r}")
    return int(text)
