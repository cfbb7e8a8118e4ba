"""Flax: one jit a step, with donated state and data on the device."""

import functools
import time
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.networks.catalogue import LEARNING_RATE, Job, Part


class Network(nn.Module):
    job: Job

    @nn.compact
    def __call__(self, x: jax.Array, *, train: bool) -> jax.Array:
        return _chain(self.job.parts, x, train, jnp.dtype(self.job.dtype))


def _chain(parts: list[Part], x: jax.Array, train: bool, dtype: Any) -> jax.Array:
    for part in parts:
        rank = x.ndim - 2
        match part:
            case "conv", features, size, stride, groups, bias, gap:
                window = {"padding": size // 2 * gap, "kernel_dilation": gap}
                window |= {"feature_group_count": groups, "use_bias": bias}
                x = nn.Conv(features, (size,) * rank, stride, dtype=dtype, **window)(x)
            case "enlarge", features, size:
                x = nn.ConvTranspose(features, (size, size), (2, 2), dtype=dtype)(x)
            case "max_pool", size, stride:
                x = nn.max_pool(
                    x, (size,) * rank, (stride,) * rank, [((size - 1) // 2,) * 2] * rank
                )
            case ("mean",):
                x = x.mean(range(1, rank + 1))
            case "dense", features:
                x = nn.Dense(features, dtype=dtype)(x)
            case ("batch_norm",):
                x = nn.BatchNorm(use_running_average=not train, dtype=dtype)(x)
            case "group_norm", groups:
                x = nn.GroupNorm(groups, dtype=dtype)(x)
            case ("layer_norm",):
                x = nn.LayerNorm(dtype=dtype)(x)
            case "embed", tokens, features:
                positions = nn.Embed(x.shape[1], features, dtype=dtype).embedding
                x = nn.Embed(tokens, features, dtype=dtype)(x) + positions.astype(dtype)
            case "attention", heads:
                mask = nn.make_causal_mask(x[:1, :, 0], dtype=bool)
                x = nn.MultiHeadAttention(heads, dtype=dtype)(x, mask=mask)
            case "lstm" | "gru" as kind, features:
                cell = nn.OptimizedLSTMCell if kind == "lstm" else nn.GRUCell
                carry, _ = nn.RNN(cell(features, dtype=dtype), return_carry=True)(x)
                x = jax.tree.leaves(carry)[-1]
            case "add", body, shortcut:
                x = _chain(body, x, train, dtype) + _chain(shortcut, x, train, dtype)
            case "pointwise", body:
                x = _chain(body, x, train, dtype)
            case "join", body:
                x = jnp.concatenate([x, _chain(body, x, train, dtype)], -1)
            case (activation,):
                x = getattr(nn, activation)(x)
    return x


def run(turns: Turns, **settings: Any) -> None:
    job = Job(**settings)
    model, optimizer = Network(job), optax.adam(LEARNING_RATE)
    inputs, labels = (jnp.split(array, job.steps) for array in job.random_data())
    infer = jax.jit(functools.partial(model.apply, train=False))

    @jax.jit
    def initialize(x: jax.Array) -> Any:
        variables = model.init(jax.random.key(0), x, train=False)
        return variables, optimizer.init(variables["params"])

    @functools.partial(jax.jit, donate_argnums=0)
    def step(state: Any, x: jax.Array, y: jax.Array) -> Any:
        variables, opt_state = state

        def mean_loss(params: Any) -> Any:
            given = variables | {"params": params}
            logits, updated = model.apply(given, x, train=True, mutable="batch_stats")
            losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(float), y)
            return losses.mean(), updated

        params = variables["params"]
        (loss, updated), gradients = jax.value_and_grad(mean_loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        return ({"params": optax.apply_updates(params, updates), **updated}, opt_state), loss

    turns.start()
    state = initialize(inputs[0])
    while True:
        for x, y in zip(inputs, labels, strict=True):
            state, loss = step(state, x, y)
        variables, _ = jax.block_until_ready(state)
        seconds, started = turns.stop(), time.perf_counter()
        for x in inputs:
            infer(variables, x).block_until_ready()
        inference = (time.perf_counter() - started) / job.steps
        count = sum(leaf.size for leaf in jax.tree.leaves(variables["params"]))
        job.check(parameter_count=count, loss=float(loss))
        turns.report(seconds, jax_facts("flax"), inference=inference)
