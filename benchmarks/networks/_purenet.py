"""purenet: the real `fit`, paused in `on_steps`, and the model under `jit`."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import optax

import purenet as pn
from benchmarks import _paths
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
        case "flatten", _:
            return pn.Flatten()
        case "dropout", rate:
            return pn.Dropout(rate)
        case "dense", features:
            return pn.Dense(features)
        case "group_norm", groups:
            return pn.GroupNorm(groups)
        case "embed", tokens, features:
            return pn.Sequential([pn.Embed(tokens, features), pn.Bias(2)])
        case "attention", heads:
            return pn.MultiHeadAttention(heads, causal=True)
        case "lstm" | "gru" as kind, features:
            return pn.Sequential([getattr(pn, kind.upper())(features), lambda y: y[:, -1]])
        case "add", body, shortcut:
            return pn.Residual(chain(body), shortcut=chain(shortcut) if shortcut else None)
        case "pointwise", body:
            return chain(body)
        case "join", body:
            both = pn.Branch([lambda x: x, chain(body)])
            return pn.Sequential([both, lambda arrays: jnp.concatenate(arrays, -1)])
    return {
        "mean": pn.GlobalAvgPool(),
        "batch_norm": pn.BatchNorm(),
        "layer_norm": pn.LayerNorm(),
        "relu": jax.nn.relu,
        "gelu": jax.nn.gelu,
    }[part[0]]


def parameter_count(job: Job) -> int:
    params, _ = jax.eval_shape(build(job).init, jax.random.key(0), job.random_data(1)[0])
    return sum(leaf.size for leaf in jax.tree.leaves(params))


def check(job: Job, params: Any, loss: float) -> None:
    job.check(parameter_count=sum(leaf.size for leaf in jax.tree.leaves(params)), loss=loss)


def run(turns: Turns, *, cuda_graph: bool = True, option: str = "", **settings: Any) -> None:
    """The first turn is a whole `fit`, and the others are a second one's epochs."""
    job = Job(**settings)
    model, data = build(job), job.random_data()
    infer, batch = jax.jit(model), jax.device_put(data[0][: job.batch_size])
    log = {"norm": lambda step: optax.tree.norm(step.gradients)}
    values: Any = {"micro_batch_size": job.batch_size // 8, "replicas": 8, "log": log}
    fit = functools.partial(
        pn.fit,
        model,
        pn.losses.cross_entropy,
        optax.adam(LEARNING_RATE),
        data,
        batch_size=job.batch_size,
        progress=False,
        deterministic=job.deterministic is not False,
        cuda_graph=cuda_graph,
        **({option: values[option]} if option else {}),
    )

    def report(seconds: float, loss: float) -> None:
        check(job, params, loss)
        measures = job.time_inference(lambda: infer(params, batch, state=state).block_until_ready())
        turns.report(seconds, facts, **measures)

    def pause(first_step: int, values: dict[str, Any]) -> None:
        if (first_step + len(values["loss"])) % job.steps == 0:
            report(turns.stop(), values["loss"].mean())

    with pn.kernels.implementation(job.kernels):
        turns.start()
        result = fit(epochs=1)
        params, state = jax.block_until_ready((result.params, result.state))
        seconds, facts = turns.stop(), jax_facts("purenet")
        if job.on_gpu:  # After the turn, whose time includes the kernels' checks, as a user's does.
            facts |= _paths.of_model(model, data[0][: job.batch_size])
        report(seconds, result.history[-1]["loss"])
        fit(epochs=_EPOCHS_BEYOND_ANY_CONTEST, on_steps=pause)
