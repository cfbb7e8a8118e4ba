"""Runs a kernel on the CPU, in Pallas's interpreter, and raises if it finds a race.

The interpreter's effects cannot pass through a primitive, so it runs in a callback. This is the one
file that imports from `jax._src`.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import dispatch
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax._src.pallas.mosaic_gpu.primitives import mma_p
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir

from purenet.kernels._cards import Card
from purenet.kernels._op import Arrays, Op
from purenet.kernels._settings import for_kernels

_one_at_a_time = threading.Lock()  # The interpreter keeps its simulated memory in globals.


def interpreted(op: Op, card: Card, tile: int, *arrays: jax.Array) -> Arrays:
    """`op.gpu`, as a function that a CPU program can call."""
    results = jax.eval_shape(op.reference, *arrays)
    callback = functools.partial(
        interpret, _jitted(op, dataclasses.replace(card, has_tf32=False), tile)
    )
    return jax.pure_callback(callback, results, *arrays, vmap_method="sequential")


def interpret(kernel: Callable[..., Any], *arrays: Any) -> Any:
    """Calls a jitted function with its kernels interpreted, and returns NumPy arrays."""
    parameters = plgpu.InterpretGPUParams(detect_races=True)
    with (
        _one_at_a_time,
        plgpu.force_gpu_interpret_mode(parameters),
        for_kernels(),
        jax.default_device(jax.local_devices(backend="cpu")[0]),
    ):
        try:
            results = jax.device_get(kernel(*map(np.asarray, arrays)))
            jax.effects_barrier()
            if gpu_callbacks.get_races().races_found:  # jax 0.11 only prints it.
                raise RuntimeError("RACE DETECTED in a kernel; the interpreter printed where")
        except Exception:
            gpu_callbacks.reset_gpu_interpret_mode_state()
            dispatch.runtime_tokens.clear()  # Else the next call raises the same error.
            raise
    return results


@functools.lru_cache(maxsize=256)
def _jitted(op: Op, card: Card, tile: int) -> Callable[..., Arrays]:
    # The time goes to callbacks, so optimising the code between them would only slow compiling.
    unoptimised = {"xla_backend_optimization_level": 0}
    return jax.jit(functools.partial(op.gpu, card, tile), compiler_options=unoptimised)


def _mma(total: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    return total + jnp.dot(left, right, preferred_element_type=total.dtype)


# The interpreter has no rule for `mma`, and lowers what it does not know for the CPU.
mlir.register_lowering(mma_p, mlir.lower_fun(_mma, multiple_results=False), platform="cpu")
