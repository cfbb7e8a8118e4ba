"""purenet: the real `fit`, paused in `on_epoch`."""

import functools
from typing import Any

import jax

import purenet as pn
from benchmarks import _paths
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.step._job import Job
from experiments.recipes import RECIPES

_EPOCHS_BEYOND_ANY_CONTEST = 1_000_000


def build(job: Job) -> pn.Sequential:
    if job.recipe != "lstm":
        return RECIPES[job.recipe].model
    lstm, dense = job.layers
    return pn.Sequential(
        [
            lambda images: images.reshape(*images.shape[:2], -1),
            pn.LSTM(lstm["outputs"]),
            lambda outputs: outputs[:, -1],
            pn.Dense(dense["outputs"]),
        ]
    )


def check(job: Job, params: Any, loss: float) -> None:
    job.check(parameter_count=sum(leaf.size for leaf in jax.tree.leaves(params)), loss=loss)


def run(turns: Turns, *, cuda_graph: bool = True, **settings: Any) -> None:
    job = Job(**settings)
    take_turns(turns, job, job.random_data(), cuda_graph=cuda_graph)


def take_turns(turns: Turns, job: Job, data: Any, *, cuda_graph: bool = True) -> None:
    """Each turn is an epoch of `data`."""
    model = build(job)
    jax.devices()  # Starting the device is not compile time.
    # Asked after the first turn, whose time then includes the kernels' checks, as a user's does.
    paths = functools.cache(lambda: _paths.of_model(model, job.batch_size))

    def pause(epoch: pn.EpochEnd) -> None:
        params = jax.block_until_ready(epoch.train_state).params
        seconds = turns.stop()
        check(job, params, loss := epoch.record["loss"])
        turns.report(seconds, jax_facts("purenet") | paths(), loss=loss)

    turns.start()
    with pn.kernels.implementation(job.kernels):
        pn.fit(
            model,
            pn.losses.cross_entropy,
            job.optax_optimizer(),
            data,
            batch_size=job.batch_size,
            epochs=_EPOCHS_BEYOND_ANY_CONTEST,
            on_epoch=pause,
            progress=False,
            deterministic=job.deterministic,
            cuda_graph=cuda_graph,
        )
