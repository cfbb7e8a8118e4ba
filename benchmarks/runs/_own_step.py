"""One step, in `train_loop` or in a hand-written `scan`. A turn is a shuffled epoch."""

import itertools
from typing import Any

import jax
import numpy as np
import optax

import purenet as pn
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from experiments.recipes import POOLED

_BATCH_SIZE = 128
_DENSE = pn.Sequential([pn.Flatten(), pn.Dense(128), jax.nn.relu, pn.Dropout(0.1), pn.Dense(10)])


def run(turns: Turns, *, model: str, steps: int, as_scan: bool) -> None:
    network, adam = {"dense": _DENSE, "pooled": POOLED}[model], optax.adam(1e-3)
    random, count = np.random.default_rng(0), steps * _BATCH_SIZE
    data = random.random((count, 28, 28, 1), np.float32), random.integers(0, 10, count, np.int32)
    params, _ = network.init(jax.random.key(0), data[0][:1])

    def step(carry: Any, batch: Any, key: jax.Array) -> tuple[Any, dict[str, jax.Array]]:
        def loss(params: Any) -> jax.Array:
            logits, _ = network.apply(params, {}, batch[0], train=True, key=key)
            return pn.losses.cross_entropy(logits, batch[1]).mean()

        value, gradients = jax.value_and_grad(loss)(carry[0])
        updates, opt_state = adam.update(gradients, carry[1])
        return (optax.apply_updates(carry[0], updates), opt_state), {"loss": value}

    @jax.jit
    def epoch(carry: Any, data: Any, rows: jax.Array, key: jax.Array) -> Any:
        def scanned(carry: Any, given: Any) -> Any:
            return step(carry, jax.tree.map(lambda a: a[given[0]], data), given[1])

        return jax.lax.scan(scanned, carry, (rows, jax.random.split(key, steps)))

    def report(loss: Any) -> None:
        turns.report(turns.stop(), jax_facts("purenet"), loss=float(loss))

    carry, data = (params, adam.init(params)), jax.device_put(data)
    turns.start()
    if not as_scan:
        options: Any = {"batch_size": _BATCH_SIZE, "epochs": 10**6, "progress": False}
        pn.train_loop(step, carry, data, on_epoch=lambda end: report(end.record["loss"]), **options)
    for number in itertools.count():
        rows = random.permutation(count).astype(np.int32).reshape(steps, -1)
        carry, values = epoch(carry, data, rows, jax.random.key(number))
        report(np.mean(np.asarray(values["loss"])))
