"""Flax: one jit a step or one scan an epoch, with donated state and data on the device.

It uses Linen, whose plain pytrees cost less for each call than NNX's graph.
"""

import functools
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.networks.catalogue import LEARNING_RATE, Job, Part

# By default XLA keeps loops and cuDNN's convolutions out of its CUDA graphs. `fit` sets these too.
_CUDA_GRAPH = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUSTOM_CALL,CUBLAS,CUBLASLT,CUDNN,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE,CONVOLUTION"
    ),
    "xla_disable_hlo_passes": "dynamic-slice-annotator",
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}
_UNROLLED_STEPS = 8  # In a CUDA graph.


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
            case "flatten", features:
                x = x.reshape(-1, features)
            case "dropout", rate:
                x = nn.Dropout(rate, deterministic=not train)(x)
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


def run(turns: Turns, *, scanned: bool = False, cuda_graph: bool = False, **settings: Any) -> None:
    job = Job(**settings)
    model, optimizer = Network(job), optax.adam(LEARNING_RATE)
    data = jax.block_until_ready(jax.device_put(job.random_data()))
    infer, batch = jax.jit(functools.partial(model.apply, train=False)), data[0][: job.batch_size]

    @jax.jit
    def initialize(x: jax.Array) -> Any:
        variables = model.init(jax.random.key(0), x, train=False)
        return variables, optimizer.init(variables["params"]), np.int32(0)

    # The step picks its own batch and key, so the host makes one call for each.
    def step(state: Any, data: Any, order: jax.Array) -> Any:
        variables, opt_state, count = state
        x, y = (array[order[count % job.steps]] for array in data)
        keys = {"dropout": jax.random.fold_in(jax.random.key(1), count)}

        def mean_loss(params: Any) -> Any:
            given = variables | {"params": params}
            logits, updated = model.apply(given, x, train=True, rngs=keys, mutable="batch_stats")
            losses = optax.softmax_cross_entropy_with_integer_labels(logits.astype(float), y)
            return losses.mean(), updated

        params = variables["params"]
        (loss, updated), gradients = jax.value_and_grad(mean_loss, has_aux=True)(params)
        updates, opt_state = optimizer.update(gradients, opt_state, params)
        variables = {"params": optax.apply_updates(params, updates), **updated}
        return (variables, opt_state, count + 1), loss

    def scan(state: Any, data: Any, order: jax.Array) -> Any:
        loop: dict[str, Any] = {"length": job.steps, "unroll": _UNROLLED_STEPS if cuda_graph else 1}
        state, losses = jax.lax.scan(lambda state, _: step(state, data, order), state, **loop)
        return state, losses[-1]

    def time_inference(variables: Any) -> dict[str, float]:
        return job.time_inference(lambda: infer(variables, batch).block_until_ready())

    options: dict[str, Any] = dict(_CUDA_GRAPH) if cuda_graph else {}
    if job.on_gpu and job.deterministic:
        options["xla_gpu_deterministic_ops"] = True
    advance = jax.jit(scan if scanned else step, donate_argnums=0, compiler_options=options)
    random, facts = np.random.default_rng(0), None
    turns.start()
    state = initialize(batch)
    while True:
        rows = random.permutation(len(data[1])).astype(np.int32)
        order = jax.device_put(rows.reshape(job.steps, job.batch_size))
        for _ in range(1 if scanned else job.steps):
            state, loss = advance(state, data, order)
        jax.block_until_ready(state)
        seconds = turns.stop()
        facts = facts or jax_facts("flax")  # The peak memory is the first turn's.
        count = sum(leaf.size for leaf in jax.tree.leaves(state[0]["params"]))
        job.check(parameter_count=count, loss=float(loss))
        turns.report(seconds, facts, **time_inference(state[0]))
