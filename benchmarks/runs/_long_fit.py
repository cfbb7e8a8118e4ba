"""Fits a tiny model for thousands of epochs, so that the folder's upkeep is most of each."""

import tempfile
import time

import numpy as np
import optax

import purenet as pn
from benchmarks._machine import cpu_facts
from benchmarks._worker import Turns


def run(turns: Turns, *, early: int, late: int) -> None:
    data, ends = (np.ones((64, 4), np.float32), np.zeros((64, 1), np.float32)), [0.0]
    turns.start()
    with tempfile.TemporaryDirectory() as folder:
        pn.fit(
            pn.Dense(1),
            pn.losses.squared_error,
            optax.sgd(0.01),
            data,
            batch_size=8,
            epochs=late,
            run_dir=folder,
            on_epoch=lambda _: ends.append(time.perf_counter()),
            progress=False,
        )
    first, last = (1e3 * float(np.median(np.diff(ends)[:epoch][-50:])) for epoch in (early, late))
    turns.report(turns.stop(), cpu_facts(), early=first, late=last, growth=last / first)
