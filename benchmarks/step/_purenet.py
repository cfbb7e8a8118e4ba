"""purenet: the real `fit`, paused in `on_epoch`."""

import functools
from typing import Any

import jax
import optax

import purenet as pn
from benchmarks import _paths
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.step._job import Job
from experiments.recipes import RECIPES

_EPOCHS_BEYOND_ANY_CONTEST = 1_000_000


def run(turns: Turns, *, cuda_graph: bool = False, **settings: Any) -> None:
    job = Job(**settings)
    data = job.random_data()
    jax.devices()  # Starting the device is not compile time.
    # Asked after the first turn, whose time then includes the kernels' checks, as a user's does.
    paths = functools.cache(lambda: _paths.of_recipe(job.recipe, job.batch_size))
    options: dict[str, Any] = {"cuda_graph": True} if cuda_graph else {}

    def pause(epoch: pn.EpochEnd) -> None:
        params = jax.block_until_ready(epoch.train_state).params
        seconds = turns.stop()
        count = sum(leaf.size for leaf in jax.tree.leaves(params))
        job.check(parameter_count=count, loss=epoch.record["loss"])
        turns.report(seconds, jax_facts("purenet") | paths())

    turns.start()
    with pn.kernels.implementation(job.kernels):
        pn.fit(
            RECIPES[job.recipe].model,
            pn.losses.cross_entropy,
            optax.adam(job.learning_rate),
            data,
            batch_size=job.batch_size,
            epochs=_EPOCHS_BEYOND_ANY_CONTEST,
            on_epoch=pause,
            progress=False,
            deterministic=job.deterministic,
            **options,
        )
