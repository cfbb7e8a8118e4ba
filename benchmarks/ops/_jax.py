"""A case as a JAX program: through purenet, or as one would write it without."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import purenet as pn
from benchmarks import _paths
from benchmarks._machine import jax_facts
from benchmarks._worker import Turns
from benchmarks.ops.cases import Case

Form = Callable[..., jax.Array]  # Of a case and its operands.
STACK = 2  # Iterations of a scan, or members of a vmap. XLA would unroll a loop of one.
_LAYOUT = ("NHWC", "HWIO", "NHWC")
_FOLDS = {"mul": jnp.multiply, "max": jnp.maximum}


def through_purenet(case: Case, *operands: jax.Array) -> jax.Array:
    if case.op == "combine":
        return pn.kernels.combine(case.fold, *operands)
    if case.op == "attention":
        return pn.kernels.attention(*operands, causal=True)
    window = [(case.window, case.window)] if case.op.endswith("pool") else []
    op = getattr(pn.kernels, case.op)
    return op(*operands, *window, strides=case.stride, padding=case.padding)


def plain(case: Case, x: jax.Array, *others: jax.Array) -> jax.Array:
    strides, padding = (case.stride,) * 2, [(case.padding, case.padding)] * 2
    pool = functools.partial(_pool, window=case.window, stride=case.stride, padding=case.padding)
    match case.op:
        case "conv" | "conv_relu_pool":
            y = lax.conv_general_dilated(x, others[0], strides, padding, dimension_numbers=_LAYOUT)
            if case.op == "conv":
                return y
            return pool(jax.nn.relu(y + others[1]), -np.inf, lax.max, stride=case.window, padding=0)
        case "conv_transpose":
            return lax.conv_transpose(x, others[0], strides, padding, dimension_numbers=_LAYOUT)
        case "max_pool":
            return pool(x, -np.inf, lax.max)
        case "avg_pool":
            cells = jnp.ones((1, *x.shape[1:3], 1), x.dtype)
            counts = pool(cells, 0.0, lax.add) if case.padding else case.window**2
            return pool(x, 0.0, lax.add) / counts
        case "combine":
            return functools.reduce(_FOLDS[case.fold], others, x)
        case "attention":
            return jax.nn.dot_product_attention(x, others[0], others[1], is_causal=True)
        case "matmul":
            return x @ others[0]
        case "copy":
            return -x
    raise ValueError(f"unknown op {case.op}")


def _pool(
    x: jax.Array, start: float, reduce: Any, *, window: int, stride: int, padding: int
) -> jax.Array:
    pads = [(0, 0), (padding, padding), (padding, padding), (0, 0)]
    return lax.reduce_window(x, start, reduce, (1, window, window, 1), (1, stride, stride, 1), pads)


def program(form: Form, case: Case) -> Callable[..., list[jax.Array]]:
    """Maps `arguments(case)` to the result and any gradients.

    Every array is an argument, in a scan a different one each time, and every result is returned,
    so the compiler can fold, hoist and drop nothing.
    """

    def once(*arrays: jax.Array) -> list[jax.Array]:
        *operands, cotangent = arrays
        if not case.backward:
            return [form(case, *operands)]
        result, pull_back = jax.vjp(functools.partial(form, case), *operands)
        return [result, *pull_back(cotangent)]

    def scanned(*arrays: jax.Array) -> list[jax.Array]:
        return lax.scan(lambda carry, each: (carry, once(*each)), None, arrays)[1]

    if case.mode == "alone":
        return once
    return scanned if case.mode == "scan" else jax.vmap(once, _axes(case))


def arguments(case: Case) -> list[np.ndarray]:
    stacked = case.random_arrays(() if case.mode == "alone" else (STACK,))
    return [
        (array[0] if axis is None else array).astype(jnp.dtype(case.dtype), copy=False)
        for array, axis in zip(stacked, _axes(case), strict=True)
    ]


def _axes(case: Case) -> tuple[int | None, ...]:
    weights = None if case.mode == "vmap-shared" else 0
    return 0, *[weights] * (len(case.shapes) - 1), 0


def run(turns: Turns, *, kernels: str | None, on_gpu: bool, **settings: Any) -> None:
    """`kernels` is purenet's implementation, or None for the plain form."""
    case = Case(**settings)
    function = program(through_purenet if kernels else plain, case)
    arrays = jax.block_until_ready(jax.device_put(arguments(case)))
    # cuDNN's attention is not deterministic, and nor is PyTorch's.
    loosened = pn.kernels.determinism(False) if case.op == "attention" else contextlib.nullcontext()
    turns.start()
    with pn.kernels.implementation(kernels or "auto"), loosened:
        try:
            compiled = jax.jit(function).lower(*arrays).compile()
        except pn.kernels.NoKernelError as error:
            turns.decline("unfit", str(error))
        used: Any = compiled.memory_analysis()
        sizes = used.argument_size_in_bytes, used.output_size_in_bytes, used.temp_size_in_bytes
        facts = jax_facts("purenet") | {"array_bytes": sum(sizes)}
        if kernels:
            facts |= _paths.of_function(function, *arrays)
        count = 1 if case.mode == "alone" else STACK
        call = functools.partial(compiled, *arrays)
        turns.repeat(call, jax.block_until_ready, facts, on_gpu=on_gpu, applications=count)
