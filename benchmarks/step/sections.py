"""The sections `step`, at each recipe's own batch size, `batches` and `examples`."""

import argparse
import dataclasses
from collections.abc import Iterator

from benchmarks import _budget, _report
from benchmarks._contest import Schedule, run_contest
from benchmarks._processes import Processes
from benchmarks.step import contenders
from benchmarks.step._job import Job

# A large batch gets fewer steps, so that a turn has at most this many examples.
_CPU_EXAMPLES, _GPU_EXAMPLES = 2**13, 2**17


def step_pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    usual = contenders.NAMES if options.on_gpu else ["purenet", "flax", "torch"]
    with Processes() as processes:
        for deterministic in (False, True) if options.on_gpu else (False,):
            for recipe in dict.fromkeys(options.recipes):
                job = contenders.job_for(
                    options, recipe, steps=options.steps, deterministic=deterministic
                )
                name = f"{recipe}, deterministic" if deterministic else recipe
                title = (
                    f"{recipe}: training step at batch {job.batch_size}, {job.arithmetic}, "
                    f"{job.parameter_count:,} parameters; "
                    f"{options.rounds} rounds of {job.steps} steps"
                )
                _report.announce(name)
                chosen = contenders.select(options.contenders or usual, job)
                table = _report.summarize(name, title, run_contest(chosen, schedule, processes))
                notes = [
                    f"{contender.name} takes {contender.repeats} steps a round."
                    for contender in chosen
                    if contender.repeats != job.steps
                ]
                if schedule.compile_together:
                    notes.append("All compiled at once; with --time-limit 0 they do so in turn.")
                yield _report.Page("\n".join([_report.render(table), *notes]), [table])
                if not options.time_limit:  # Only a new process has a peak memory of its own.
                    processes.end()


def batch_pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    usual = ["purenet", "flax", "torch-channels-last"]
    if options.on_gpu:
        usual.append("flax-scan")  # Compiling PyTorch for every size would not fit in the time.
    with Processes() as processes:
        for recipe, end in _budget.deadlines(dict.fromkeys(options.recipes, 1), schedule.deadline):
            tables = {}
            for size in dict.fromkeys(options.batch_sizes):
                job = _job_at(options, recipe, size)
                name = f"{recipe} at batch {size}"
                _report.announce(name)
                chosen = contenders.select(options.contenders or usual, job)
                outcomes = run_contest(
                    chosen, dataclasses.replace(schedule, deadline=end), processes
                )
                tables[size] = _report.summarize(name, f"{size} ({job.steps})", outcomes)
            title = f"{recipe}: training step, {job.arithmetic}; {options.rounds} rounds"
            in_order = [tables[size] for size in sorted(tables)]
            yield _report.side_by_side(title, "batch (steps a round)", in_order, [])


def example_pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    """Here the batch sizes take the turns. In `batches` they meet different drift."""
    for recipe in dict.fromkeys(options.recipes):
        _report.announce(name := f"an example of {recipe}")
        jobs = [_job_at(options, recipe, size) for size in sorted(set(options.batch_sizes))]
        chosen = [
            dataclasses.replace(ours, name=str(job.batch_size), repeats=job.steps * job.batch_size)
            for job in jobs
            for ours in contenders.select(["purenet"], job)
        ]
        with Processes() as processes:
            outcomes = run_contest(chosen, schedule, processes)
        table = _report.summarize(name, f"{name}; {schedule.rounds} rounds", outcomes)
        cells = [["batch", "microseconds", "time / the first's"]]
        for row in table.rows:
            times = [1e3 * milliseconds for milliseconds in row.milliseconds]
            factor = _report.factor_cell(row.median_milliseconds, table.rows[0].median_milliseconds)
            cells.append([row.name, _report.range_cell(times) if times else row.status, factor])
        text = _report.markdown(table.title, cells, _report.footnotes([table]))
        yield _report.Page(text, [table])


def _job_at(options: argparse.Namespace, recipe: str, batch_size: int) -> Job:
    examples = _GPU_EXAMPLES if options.on_gpu else _CPU_EXAMPLES
    steps = max(1, min(options.steps, examples // batch_size))
    return contenders.job_for(options, recipe, steps=steps, batch_size=batch_size)
