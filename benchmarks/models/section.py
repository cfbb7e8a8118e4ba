"""The section `models`: fine-tuning, inference and generation, beside transformers."""

import argparse
import dataclasses
import functools
from collections.abc import Iterator
from pathlib import PurePath

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_contest
from benchmarks._processes import Processes
from benchmarks.models._job import RANK, Job

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
ENCODER = "distilbert/distilbert-base-uncased"


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    schedule = dataclasses.replace(schedule, warms_up=False)  # A first turn lasts for seconds.
    job = functools.partial(Job, on_gpu=options.on_gpu)

    def page(caption: str, jobs: list[Job]) -> _report.Page:
        tables = [_contest(job, schedule) for job in jobs]
        return _report.contender_page(f"{caption}; {schedule.rounds} rounds.", "Model", tables)

    yield page(
        f"A LoRA step: Adam on adapters of rank {RANK} for the values, with dropout, on 4x32 "
        "tokens in float32. With `run_dir` it writes a checkpoint every 4 steps",
        [job(options.lora_model, "LoRA", batch_size=4, width=32, steps=4)],
    )
    encoder = functools.partial(job, options.encoder, batch_size=16, width=128)
    yield page(
        "A text classifier on 16x128 tokens in float32. A step has Adam on all weights and dropout",
        [encoder("fine-tuning", steps=2), encoder("inference", steps=1)],
    )
    jobs = [
        job(model, "generation", batch_size=size, width=16, steps=32)
        for model in dict.fromkeys(options.generation_models)
        for size in dict.fromkeys(options.batch_sizes or [1, 4])
    ]
    yield page("A token of greedy generation, of 32 after a prompt of 16, in float32", jobs)


def _contest(job: Job, schedule: Schedule) -> _report.Table:
    """All must train as many weights or give the same tokens, or they did other work."""

    def contender(name: str, library: str, **own: bool) -> Contender:
        module, settings = f"benchmarks.models._{library}", dataclasses.asdict(job) | own
        return Contender(
            name=name, library=library, module=module, settings=settings, repeats=job.steps
        )

    chosen = [contender("purenet", "purenet"), contender("transformers", "transformers")]
    if job.work == "LoRA":
        chosen.insert(1, contender("purenet with run_dir", "purenet", folder=True))
    work = f"batch {job.batch_size}" if job.work == "generation" else job.work
    name, same = f"{PurePath(job.model).name}, {work}", "trained" if job.trains else "checksum"
    _report.announce(name)
    with Processes() as processes:
        table = _report.summarize(name, run_contest(chosen, schedule, processes))
    values = {value for row in table.rows for value in row.measures.get(same, ())}
    # A GPU multiplies float32 in TF32, so near ties between tokens may fall either way.
    if len(values) > 1 and (job.trains or not job.on_gpu):
        table.rows[0].failed_checks.append(f"the contenders differ in {same}: {sorted(values)}")
    return table
