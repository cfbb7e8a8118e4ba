"""Fits a small CNN twice, each time with a new but equal model and optimizer."""

import tempfile

import jax
import numpy as np
import optax

import purenet as pn
from benchmarks._machine import cpu_facts
from benchmarks._worker import Turns


def run(turns: Turns, *, folder: bool) -> None:
    data = np.ones((200, 28, 28, 1), np.float32), np.zeros(200, np.int32)

    def train_seconds() -> float:
        layers = pn.Conv(8, (3, 3)), jax.nn.relu, pn.MaxPool((2, 2)), pn.Flatten(), pn.Dense(10)
        with tempfile.TemporaryDirectory() as scratch:
            return pn.fit(
                pn.Sequential(layers),
                pn.losses.cross_entropy,
                optax.adam(1e-3),
                data,
                batch_size=32,
                epochs=1,
                run_dir=scratch if folder else None,
                progress=False,
            ).train_seconds

    jax.devices()
    turns.start()
    steps = train_seconds()
    first = turns.stop() - steps
    steps += train_seconds()
    turns.report(turns.stop() - steps - first, cpu_facts(), first_seconds=first)
