"""Compiles a kernel, and registers it for XLA to call through the FFI."""

import ctypes
import functools
import hashlib
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import llvmlite.binding as llvm
import numpy as np

from purenet.core import before_compiling, core_count
from purenet.kernels._op import Arrays, Shaped
from purenet.kernels.native import processor, runtime
from purenet.kernels.native.loops import Kernel
from purenet.kernels.native.processor import Processor

MOST_THREADS = core_count()
TASKS_A_THREAD = 6  # With fewer, threads wait long for the last one.

_lock = threading.Lock()
_engines: dict[str, llvm.ExecutionEngine] = {}  # They own the code, which XLA may call at any time.


def launch(
    body: Callable[..., None], tasks: int, results: Sequence[Shaped], *operands: jax.Array
) -> Arrays:
    """Runs `body(k, *operands, *results)` for each task. Together they must fill the results."""
    k = Kernel(processor.host())
    text = k.finished(body, [array.dtype for array in (*operands, *results)])
    threads = min(tasks, MOST_THREADS)
    sizes = [result.size * result.dtype.itemsize for result in results]
    text += runtime.handler(tasks, threads, k.scratch_bytes, len(operands), sizes)
    # The name is all that JAX's cache of compiled programs knows of the kernel.
    name = f"purenet_{body.__name__}_{hashlib.sha256(text.encode()).hexdigest()[:20]}"
    before_compiling(functools.partial(_register, name, text, k.processor))
    scratch = jax.ShapeDtypeStruct((threads, k.scratch_bytes), np.int8)
    return tuple(jax.ffi.ffi_call(name, [*results, scratch])(*operands)[:-1])


def widened(*arrays: jax.Array) -> Arrays:
    """The kernels compute in float32."""
    return tuple(array.astype(np.float32) for array in arrays)


def summed(
    body: Callable[..., None], tasks: int, shape: Sequence[int], *operands: jax.Array
) -> jax.Array:
    """Launches a kernel whose result has this shape, and adds up the parts along its first axis.

    XLA's own `sum` would choose its order by the threads.
    """
    [parts] = launch(body, tasks, [jax.ShapeDtypeStruct(shape, np.float32)], *operands)
    return functools.reduce(operator.add, jax.numpy.unstack(parts))


def optimized(text: str, target: Processor) -> tuple[llvm.ModuleRef, llvm.TargetMachine]:
    """A kernel is already unrolled and vectorized, so it needs only the quickest passes."""
    machine = llvm.Target.from_triple(target.triple).create_target_machine(
        target.name, target.features, opt=2, jit=True
    )
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = target.triple, str(machine.target_data)
    passes = llvm.create_new_module_pass_manager()
    passes.add_sroa_pass()
    passes.add_instruction_combine_pass()
    passes.add_simplify_cfg_pass()
    passes.run(module, llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(1)))
    return module, machine


def _register(name: str, text: str, target: Processor) -> None:
    with _lock:
        if name not in _engines:
            _runtime()
            engine = llvm.create_mcjit_compiler(*optimized(text, target))
            handler: Any = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
            address = engine.get_function_address("handler")
            jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler(address)), platform="cpu")
            _engines[name] = engine


@functools.cache
def _runtime() -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine = llvm.create_mcjit_compiler(*optimized(runtime.TEXT, processor.host()))
    llvm.add_symbol("purenet_launch", engine.get_function_address("purenet_launch"))
    return engine
