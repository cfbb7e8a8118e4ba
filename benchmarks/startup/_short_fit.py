"""A whole `fit` of one step, as `mnist_cnn` calls it, with JAX's compilation cache on."""

import os
import tempfile
from typing import Any

import jax
import optax

import purenet as pn
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.networks._purenet import build, check
from benchmarks.networks.catalogue import LEARNING_RATE, Job

_TRAINING_EXAMPLES, _VALIDATION_EXAMPLES = 60_000, 10_000  # A run folder keeps their digest.


def run(turns: Turns, *, cache: str | None, has_folder: bool, **settings: Any) -> None:
    """`cache` is the folder of compiled programs, or None for an empty one."""
    job = Job(**settings)
    model, data = build(job), job.random_data(_TRAINING_EXAMPLES)
    with tempfile.TemporaryDirectory() as scratch, pn.kernels.implementation(job.kernels):
        jax.config.update("jax_enable_compilation_cache", True)  # Workers start with it off.
        jax.config.update("jax_compilation_cache_dir", cache or os.path.join(scratch, "programs"))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.devices()
        turns.start()
        result = pn.fit(
            model,
            pn.losses.cross_entropy,
            optax.adam(LEARNING_RATE),
            data,
            batch_size=job.batch_size,
            steps=1,
            validation=tuple(array[:_VALIDATION_EXAMPLES] for array in data),
            metrics={"accuracy": pn.losses.accuracy},
            run_dir=os.path.join(scratch, "run") if has_folder else None,
            progress=False,
        )
        seconds = turns.stop()
    check(job, result.params, result.history[-1]["loss"])
    turns.report(seconds, jax_facts("purenet"))
