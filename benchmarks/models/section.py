"""The section `models`: fine-tuning, inference and generation with published models, beside transformers."""

import argparse
import dataclasses
from collections.abc import Iterator
from pathlib import PurePath
from typing import Any

from benchmarks import _report
from benchmarks._contest import Contender, Schedule, run_contest
from benchmarks._processes import Processes
from benchmarks.models._job import RANK, Job

MODELS = ["distilbert/distilgpt2", "HuggingFaceTB/SmolLM2-135M-Instruct"]
ENCODER = "distilbert/distilbert-base-uncased"
_LORA_BATCH, _LORA_WIDTH, _LORA_STEPS = 4, 32, 4
_PROMPT_WIDTH, _NEW_TOKENS = 16, 32


def pages(options: argparse.Namespace, schedule: Schedule) -> Iterator[_report.Page]:
    schedule = dataclasses.replace(schedule, warms_up=False)  # A first turn lasts for seconds.
    sizes = {"batch_size": _LORA_BATCH, "width": _LORA_WIDTH, "steps": _LORA_STEPS}
    job = Job(model=options.lora_model, trains=True, on_gpu=options.on_gpu, **sizes)
    table = _contest(job, schedule, same="trained")
    caption = (
        f"A LoRA step: Adam on adapters of rank {RANK} for the values, with dropout, on "
        f"{job.batch_size}x{job.width} tokens in float32; {schedule.rounds} rounds. With `run_dir` "
        f"it writes a checkpoint every {job.steps} steps."
    )
    yield _report.contender_page(caption, "Model", [table])

    sizes = {"batch_size": 16, "width": 128, "steps": 2}
    job = Job(model=options.encoder, trains=True, on_gpu=options.on_gpu, classifies=True, **sizes)
    jobs = job, dataclasses.replace(job, trains=False, steps=1)
    caption = (
        "A text classifier: a step of Adam on all weights, with dropout, and inference, on "
        f"{job.batch_size}x{job.width} tokens in float32; {schedule.rounds} rounds."
    )
    tables = [_contest(job, schedule, same="trained") for job in jobs]
    yield _report.contender_page(caption, "Model", tables)

    tables = []
    for model in dict.fromkeys(options.generation_models):
        for batch_size in dict.fromkeys(options.batch_sizes or [1, 4]):
            sizes = {"batch_size": batch_size, "width": _PROMPT_WIDTH, "steps": _NEW_TOKENS}
            job = Job(model=model, trains=False, on_gpu=options.on_gpu, **sizes)
            tables.append(_contest(job, schedule, same="checksum"))
    caption = (
        f"A token of greedy generation, of {_NEW_TOKENS} after a prompt of {_PROMPT_WIDTH}, in "
        f"float32; {schedule.rounds} rounds."
    )
    yield _report.contender_page(caption, "Model", tables)


def _contest(job: Job, schedule: Schedule, *, same: str) -> _report.Table:
    """All must report one value for the measure `same`, or they did other work."""

    def contender(name: str, library: str, **own: Any) -> Contender:
        return Contender(
            name=name,
            library=library,
            module=f"benchmarks.models._{library}",
            settings=dataclasses.asdict(job) | own,
            repeats=job.steps,
        )

    chosen = [contender("purenet", "purenet"), contender("transformers", "transformers")]
    work = "fine-tuning" if job.trains else "inference"
    if not job.classifies:
        work = "LoRA" if job.trains else f"batch {job.batch_size}"
    if work == "LoRA":
        chosen.insert(1, contender("purenet with run_dir", "purenet", folder=True))
    name = f"{PurePath(job.model).name}, {work}"
    _report.announce(name)
    with Processes() as processes:
        table = _report.summarize(name, run_contest(chosen, schedule, processes))
    values = {value for row in table.rows for value in row.measures.get(same, ())}
    # A GPU multiplies float32 in TF32, so near ties between tokens may fall either way.
    if len(values) > 1 and (job.trains or not job.on_gpu):
        table.rows[0].failed_checks.append(f"the contenders differ in {same}: {sorted(values)}")
    return table
