"""Flax: one jit a step or one scan an epoch, with donated state and data on the device.

It uses Linen, whose plain pytrees cost less for each call than NNX's graph.
"""

import functools
from collections.abc import Callable
from typing import Any

import flax.linen as nn
import jax
import numpy as np
import optax

from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.step._job import Job


class _RowReader(nn.Module):
    units: int
    unrolled: bool

    @nn.compact
    def __call__(self, images: jax.Array) -> jax.Array:
        rows = images.reshape(*images.shape[:2], -1)
        cell = nn.OptimizedLSTMCell(self.units, name="cell")
        read = nn.RNN(cell, return_carry=True, unroll=rows.shape[1] if self.unrolled else 1)
        (_, last), _ = read(rows)  # Taken from the carry, so that no other output is kept.
        return last


def build(layers: list[dict[str, Any]], *, unrolled: bool = False) -> nn.Module:
    return nn.Sequential([_layer(layer, unrolled) for layer in layers])


def _layer(layer: dict[str, Any], unrolled: bool) -> Callable[..., Any]:
    match layer:
        case {"kind": "lstm", "outputs": outputs}:
            return _RowReader(outputs, unrolled)
        case {"kind": "conv", "outputs": outputs, "size": size}:
            return nn.Conv(outputs, tuple(size))
        case {"kind": "dense", "outputs": outputs}:
            return nn.Dense(outputs)
        case {"kind": "max_pool", "size": size}:
            return functools.partial(nn.max_pool, window_shape=tuple(size), strides=tuple(size))
        case {"kind": "dropout", "rate": rate}:
            return nn.Dropout(rate, deterministic=False)
        case {"kind": "relu"}:
            return nn.relu
        case {"kind": "flatten"}:
            return lambda x: x.reshape(len(x), -1)
    raise ValueError(f"unknown layer {layer}")


def run(
    turns: Turns,
    *,
    scanned: bool = False,
    unrolled: bool = False,
    cuda_graph: bool = False,
    **settings: Any,
) -> None:
    """With `cuda_graph`, the scan is unrolled and gets the compiler options of `fit`."""
    job = Job(**settings)
    data = jax.block_until_ready(jax.device_put(job.random_data()))
    model, optimizer = build(job.layers, unrolled=unrolled), job.optax_optimizer()

    @jax.jit
    def initialize(images: jax.Array) -> Any:
        params = model.init(jax.random.key(0), images[:1])
        return params, optimizer.init(params), np.int32(0)

    # The step picks its own batch and key, so the host makes one call for each.
    def step(state: Any, data: Any, order: jax.Array) -> Any:
        params, opt_state, count = state
        images, labels = (array[order[count % job.steps]] for array in data)
        key = jax.random.fold_in(jax.random.key(1), count)

        def mean_loss(params: Any) -> jax.Array:
            logits = model.apply(params, images, rngs={"dropout": key})
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        loss, gradients = jax.value_and_grad(mean_loss)(params)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return (optax.apply_updates(params, updates), opt_state, count + 1), loss

    def scan(state: Any, data: Any, order: jax.Array) -> Any:
        loop: dict[str, Any] = {"length": job.steps, "unroll": 8 if cuda_graph else 1}
        state, losses = jax.lax.scan(lambda s, _: step(s, data, order), state, **loop)
        return state, losses[-1]

    options = {"xla_gpu_deterministic_ops": True} if job.deterministic else {}
    if cuda_graph:
        from purenet.train._device_loop import compiler_options

        options |= compiler_options("gpu", deterministic=False, cuda_graph=True)
        options.pop("xla_gpu_command_buffer_unroll_loops", None)  # It would take the whole epoch.
    advance = jax.jit(scan if scanned else step, donate_argnums=0, compiler_options=options)
    random = np.random.default_rng(0)
    turns.start()
    state = initialize(data[0])
    while True:
        rows = random.permutation(len(data[1])).astype(np.int32)
        order = jax.device_put(rows.reshape(job.steps, job.batch_size))
        for _ in range(1 if scanned else job.steps):
            state, loss = advance(state, data, order)
        jax.block_until_ready(state)
        seconds = turns.stop()
        count = sum(leaf.size for leaf in jax.tree.leaves(state[0]))
        job.check(parameter_count=count, loss=float(loss))
        turns.report(seconds, jax_facts("flax"))
