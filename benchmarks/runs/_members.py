"""Trains all members of a sweep once, through `sweep` or through calls of `fit`."""

import itertools
import statistics
from typing import Any

import jax
import numpy as np
import optax

import purenet as pn
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.step import _purenet
from benchmarks.step._job import Job


def run(turns: Turns, *, form: str, axis: str, count: int, **settings: Any) -> None:
    job = Job(**settings)
    data = job.random_data()
    jax.devices()
    turns.start()
    with pn.kernels.implementation(job.kernels):
        results = _train(job, data, form, axis, count)
    seconds = turns.stop()
    losses = [result.history[-1]["loss"] for result in results]
    for result, loss in zip(results, losses, strict=True):
        _purenet.check(job, result.params, loss)
    turns.report(
        seconds,
        jax_facts("purenet"),
        compile_seconds=sum(result.compile_seconds for result in results),
        train_seconds=sum(result.train_seconds for result in results),
        steps=sum(len(result.step_losses) for result in results),
        loss=statistics.mean(losses),
    )


def _train(job: Job, data: Any, form: str, axis: str, count: int) -> list[pn.Result]:
    model, loss = _purenet.build(job), pn.losses.cross_entropy
    options: dict[str, Any] = {"batch_size": job.batch_size, "epochs": 1, "progress": False}
    seeds, rates = range(count), [job.learning_rate]
    if axis == "rates":
        seeds, rates = range(1), (job.learning_rate * np.geomspace(0.1, 3, count)).tolist()
    if form.startswith("fit"):
        shared = optax.adam(rates[0]) if form == "fit-shared-optimizer" else None
        return [
            pn.fit(model, loss, shared or optax.adam(rate), data, seed=seed, **options)
            for rate, seed in itertools.product(rates, seeds)
        ]
    options |= {"hyperparams": {"learning_rate": rates}, "vectorize": form == "sweep-vectorized"}
    results = []
    for member in pn.sweep(model, loss, optax.adam, data, seeds=seeds, **options).members:
        if member.result is None:
            raise ValueError(f"{member.title}: {member.error}")
        results.append(member.result)
    return results
