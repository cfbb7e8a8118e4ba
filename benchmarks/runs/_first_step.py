"""One `fit`, up to the end of its first step. No public hook comes so early, so one is patched."""

import contextlib
import os
import tempfile
from collections.abc import Sequence
from typing import Any
from unittest import mock

import jax
import numpy as np
import optax

import purenet as pn
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from experiments.recipes import RECIPES
from purenet.train._loop import Loop


class _FirstStepDone(Exception):
    pass


def run(
    turns: Turns,
    *,
    scratch: str,
    has_folder: bool,
    examples: Sequence[int] = (),
    model: str | None = None,
) -> None:
    """LoRA on `model`, or else `mnist_cnn` on so many `examples` for training and validation."""
    jax.config.update("jax_enable_compilation_cache", True)  # Workers start with it off.
    jax.config.update("jax_compilation_cache_dir", os.path.join(scratch, "programs"))
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    job = _mnist_cnn(*examples) if model is None else _lora(model)
    job |= {"loss": pn.losses.cross_entropy, "optimizer": optax.adam(1e-3), "epochs": 1}
    ends = []

    def advance(*_: object) -> None:
        ends.append(turns.stop())
        raise _FirstStepDone

    jax.devices()
    with tempfile.TemporaryDirectory(dir=scratch) as folder:
        turns.start()
        with mock.patch.object(Loop, "advance", advance), contextlib.suppress(_FirstStepDone):
            pn.fit(**job, run_dir=folder if has_folder else None, steps_per_dispatch=1)
    turns.report(ends[0], jax_facts("purenet"))


def _mnist_cnn(training: int, validation: int) -> dict[str, Any]:
    def data(count: int) -> tuple[np.ndarray, np.ndarray]:
        return random.random((count, 28, 28, 1), np.float32), random.integers(0, 10, count, "int32")

    random, recipe = np.random.default_rng(0), RECIPES["pooled"]
    return {
        "model": recipe.model,
        "data": data(training),
        "validation": data(validation),
        "batch_size": recipe.batch_size,
        "metrics": {"accuracy": pn.losses.accuracy},
    }


def _lora(name: str) -> dict[str, Any]:
    base, params, _ = pn.models.load(name)
    params = jax.tree.map(lambda leaf: leaf.astype(np.float32), params)
    model, params = pn.lora(base, params, ["*/query", "*/value"], rank=8)
    tokens = np.random.default_rng(0).integers(0, 16, (8, 9), "int32")
    return {
        "model": model,
        "params": jax.block_until_ready(params),
        "trainable": "*/lora_*",
        "data": (tokens[:, :-1], tokens[:, 1:]),
        "batch_size": 4,
    }
