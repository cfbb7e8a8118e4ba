"""Profiles the step by layer, and in the same turn measures what the device can do."""

import functools
import tempfile
import time
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

import purenet as pn
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.step import _purenet
from benchmarks.step._job import Job

_STEPS = 10
_MATRIX_SIDE, _COPIED_FLOATS, _COPIES = 2048, 2**21, 50  # 8 MB, as the step's large arrays are.


def run(turns: Turns, **settings: Any) -> None:
    job = Job(**settings)
    model, batch = _purenet.build(job), job.random_data(job.batch_size)
    matrix, floats = jnp.ones((_MATRIX_SIDE,) * 2), jnp.ones(_COPIED_FLOATS)
    product = functools.partial(jax.jit(jnp.matmul), matrix, matrix)
    passes = functools.partial(jax.jit(_passes), floats)
    turns.start()
    with pn.kernels.implementation(job.kernels):
        step = pn.compile_step(model, pn.losses.cross_entropy, job.optax_optimizer(), batch)
    while True:
        with tempfile.TemporaryDirectory() as folder:
            profile = step.profile(folder, _STEPS)
        parts = {
            f"{path} {direction}": seconds
            for path, both in profile.seconds.items()
            for direction, seconds in both.items()
        }
        turns.report(
            step.time(_STEPS).median,
            jax_facts("purenet"),
            flops_a_second=2 * _MATRIX_SIDE**3 / _least_seconds(product),
            bytes_a_second=2 * floats.nbytes * _COPIES / _least_seconds(passes),
            **parts,
        )


def _passes(x: jax.Array) -> jax.Array:
    return jax.lax.fori_loop(0, _COPIES, lambda _, x: x + 1, x)


def _least_seconds(function: Callable[[], Any]) -> float:
    seconds = []
    for _ in range(3):
        started = time.perf_counter()
        jax.block_until_ready(function())
        seconds.append(time.perf_counter() - started)
    return min(seconds)
