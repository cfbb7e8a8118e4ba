"""purenet: the real `fit`, paused in `on_steps`; the model under `jit`; and `pn.generate`."""

import tempfile
from typing import Any

import jax
import optax

import purenet as pn
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.models._job import LEARNING_RATE, RANK, Job, check_loss, checksum

_EPOCHS_BEYOND_ANY_CONTEST = 1_000_000
_FACTORS = ("lora_a", "lora_b")


def run(turns: Turns, *, folder: bool = False, **settings: Any) -> None:
    job = Job(**settings)
    model, params, _ = pn.models.load(job.model, classes=2 if job.classifies else None)
    tokens = job.tokens(model.vocab_size)
    inputs, targets = job.examples(tokens)
    turns.start()
    forward = jax.jit(model)
    while job.work == "inference":
        jax.block_until_ready(forward(params, inputs))
        turns.report(turns.stop(), jax_facts("purenet"))
    while not job.trains:
        found = pn.generate(model, params, tokens, job.steps, stop=[])
        turns.report(turns.stop(), jax_facts("purenet"), checksum=checksum(found))

    def pause(first_step: int, values: dict[str, Any]) -> None:
        if (first_step + len(values["loss"])) % job.steps == 0:
            seconds, leaves = turns.stop(), jax.tree.leaves_with_path(params)
            check_loss(values["loss"].mean())
            count = sum(a.size for path, a in leaves if job.classifies or path[-1].key in _FACTORS)
            turns.report(seconds, jax_facts("purenet"), trained=count)

    if not job.classifies:
        model, params = pn.lora(model, params, "*/value", rank=RANK)
    with tempfile.TemporaryDirectory() as scratch:
        pn.fit(
            model,
            pn.losses.cross_entropy,
            optax.adam(LEARNING_RATE),
            (inputs, targets),
            params=params,
            trainable=None if job.classifies else "*/lora_*",
            batch_size=job.batch_size,
            epochs=_EPOCHS_BEYOND_ANY_CONTEST,
            on_steps=pause,
            run_dir=scratch if folder else None,
            progress=False,
        )
