"""Runs a kernel on the CPU, in Pallas's interpreter, and raises if it finds a race.

The interpreter's effects cannot pass through a primitive, so it runs in a callback. This is the one
file that imports from `jax._src`.
"""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
from jax._src import dispatch
from jax._src.pallas.mosaic.interpret import thread_map
from jax._src.pallas.mosaic_gpu.interpret import gpu_callbacks
from jax._src.pallas.mosaic_gpu.primitives import mma_p
from jax.experimental.pallas import mosaic_gpu as plgpu
from jax.interpreters import mlir
from jaxlib import xla_client

from purenet.kernels._op import Arrays, Op, Target
from purenet.kernels._settings import Card, for_kernels

_one_at_a_time = threading.Lock()  # The interpreter keeps its simulated memory in globals.
_compiling = threading.Lock()  # So that one warpgroup compiles, and the others find it done.
_MOST_GROUPS = 8
# The time goes to callbacks, so optimising the code between them would only slow compiling.
_UNOPTIMISED = {"xla_backend_optimization_level": 0}
_group = jax.jit(jax.core.eval_jaxpr, static_argnums=0, compiler_options=_UNOPTIMISED)


def interpreted(op: Op, card: Card, tile: int, *arrays: jax.Array) -> Arrays:
    """The op's kernel with this tile, as a function that a CPU program can call."""
    results = jax.eval_shape(op.reference, *arrays)
    kernel = _jitted(op, dataclasses.replace(card, interpreted=True), tile)
    callback = functools.partial(interpret, kernel)
    return jax.pure_callback(callback, results, *arrays, vmap_method="sequential")


def interpret(kernel: Callable[..., Any], *arrays: Any) -> Any:
    """Calls a jitted function with its kernels interpreted, and returns NumPy arrays."""
    parameters = plgpu.InterpretGPUParams(detect_races=True)
    with (
        _one_at_a_time,
        plgpu.force_gpu_interpret_mode(parameters),
        for_kernels(),
        mock.patch.object(thread_map, "_run_jaxpr", functools.partial(_run_group, _own_device())),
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
    def kernel(*arrays: jax.Array) -> Arrays:
        forms = op.forms(Target(card.architecture, card), *arrays)
        return next(form for form in forms if form.tile == tile).function(*arrays)

    return jax.jit(kernel, compiler_options=_UNOPTIMISED)


def _run_group(device: Any, jaxpr: Any, constants: Any, *arguments: Any) -> None:
    """A warpgroup that waits at a barrier holds one of XLA's threads, so each needs its own."""
    operands = jax.device_get((constants, *arguments))
    with _compiling, for_kernels(), jax.default_device(device):
        program = _group.lower(jaxpr, *operands).compile()
    jax.block_until_ready(program(*operands))


@functools.cache
def _own_device() -> Any:
    """A client has a thread for each core, or for each of its devices if those are more."""
    client: Any = xla_client.make_cpu_client(asynchronous=False, num_devices=_MOST_GROUPS)
    return client.devices()[0]


def _mma(total: jax.Array, left: jax.Array, right: jax.Array) -> jax.Array:
    return total + jnp.dot(left, right, preferred_element_type=total.dtype)


# The interpreter has no rule for `mma`, and lowers what it does not know for the CPU.
mlir.register_lowering(mma_p, mlir.lower_fun(_mma, multiple_results=False), platform="cpu")
