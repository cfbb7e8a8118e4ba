"""Makes the weights of a deep stack of small layers."""

import jax
import numpy as np

import purenet as pn
from benchmarks._machine import cpu_facts
from benchmarks._worker import Turns


def run(turns: Turns, *, count: int) -> None:
    model, key = pn.Sequential([pn.Dense(8)] * count), jax.random.key(0)
    turns.start()
    jax.block_until_ready(model.init(key, np.zeros((1, 8), np.float32)))
    turns.report(turns.stop(), cpu_facts())
