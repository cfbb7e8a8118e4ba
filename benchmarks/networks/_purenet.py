"""purenet: the real `fit`, paused in `on_epoch`, and the model under `jit`."""

import time
from typing import Any

import jax
import jax.numpy as jnp
import optax

import purenet as pn
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.networks.catalogue import LEARNING_RATE, Job, Part

_EPOCHS_BEYOND_ANY_CONTEST = 1_000_000


def build(job: Job) -> pn.Sequential:
    layers = [_layer(part, job.rank) for part in job.parts]
    if job.dtype != "float32":
        layers.insert(int(job.parts[0][0] == "embed"), pn.Cast(jnp.dtype(job.dtype)))
    return pn.Sequential(layers)


def _layer(part: Part, rank: int) -> Any:
    def chain(parts: list[Part]) -> pn.Sequential:
        return pn.Sequential([_layer(part, rank) for part in parts])

    match part:
        case "conv", features, size, stride, groups, bias, gap:
            window = {"strides": stride, "padding": size // 2 * gap, "dilation": gap}
            return pn.Conv(features, (size,) * rank, groups=groups, use_bias=bias, **window)
        case "enlarge", features, size:
            return pn.ConvTranspose(features, (size, size), strides=2)
        case "max_pool", size, stride:
            return pn.MaxPool((size,) * rank, strides=stride, padding=(size - 1) // 2)
        case "dense", features:
            return pn.Dense(features)
        case "group_norm", groups:
            return pn.GroupNorm(groups)
        case "embed", tokens, features:
            return pn.Sequential([pn.Embed(tokens, features), pn.Bias(2)])
        case "attention", heads:
            return pn.MultiHeadAttention(heads, causal=True)
        case "lstm" | "gru" as kind, features:
            return pn.Sequential([getattr(pn, kind.upper())(features), _last])
        case "add", body, shortcut:
            return pn.Residual(chain(body), shortcut=chain(shortcut) if shortcut else None)
        case "pointwise", body:
            return chain(body)
        case "join", body:
            return pn.Sequential([pn.Branch([_same, chain(body)]), _joined])
    return {
        "mean": pn.GlobalAvgPool(),
        "batch_norm": pn.BatchNorm(),
        "layer_norm": pn.LayerNorm(),
        "relu": jax.nn.relu,
        "gelu": jax.nn.gelu,
    }[part[0]]


def _last(outputs: jax.Array) -> jax.Array:
    return outputs[:, -1]


def _same(x: jax.Array) -> jax.Array:
    return x


def _joined(arrays: list[jax.Array]) -> jax.Array:
    return jnp.concatenate(arrays, -1)


def parameter_count(job: Job) -> int:
    params, _ = jax.eval_shape(build(job).init, jax.random.key(0), job.random_data()[0])
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def run(turns: Turns, *, deterministic: bool = True, **settings: Any) -> None:
    job = Job(**settings)
    model, data = build(job), job.random_data()
    infer, batch = jax.jit(model), jax.device_put(data[0][: job.batch_size])

    def pause(epoch: pn.EpochEnd) -> None:
        trained = jax.block_until_ready(epoch.train_state)
        seconds, started = turns.stop(), time.perf_counter()
        for _ in range(job.steps):
            infer(trained.params, batch, state=trained.state).block_until_ready()
        inference = (time.perf_counter() - started) / job.steps
        count = sum(leaf.size for leaf in jax.tree.leaves(trained.params))
        job.check(parameter_count=count, loss=epoch.record["loss"])
        turns.report(seconds, jax_facts("purenet"), inference=inference)

    turns.start()
    pn.fit(
        model,
        pn.losses.cross_entropy,
        optax.adam(LEARNING_RATE),
        data,
        batch_size=job.batch_size,
        epochs=_EPOCHS_BEYOND_ANY_CONTEST,
        on_epoch=pause,
        progress=False,
        deterministic=deterministic,
    )
