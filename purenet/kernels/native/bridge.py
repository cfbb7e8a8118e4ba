"""Compiles a kernel, and lets XLA call it on its own threads through the FFI.

A call's tasks are claimed from one counter. The calling thread works too, and waits only for tasks
that are under way, so a busy or missing pool costs time but cannot hang. No Python runs in a call.
"""

import ctypes
import functools
import hashlib
import operator
import os
import threading
from collections.abc import Callable, Sequence
from typing import Any

import jax
import llvmlite.binding as llvm
import numpy as np

from purenet.core import core_count
from purenet.kernels._op import Arrays, Shaped
from purenet.kernels.native import processor
from purenet.kernels.native.loops import Kernel
from purenet.kernels.native.processor import Processor

MOST_THREADS = core_count()
TASKS_A_THREAD = 6  # With fewer, threads wait long for the last one.

# The first types are the leading fields of those in jaxlib's include/xla/ffi/api/c_api.h.
_RUNTIME = """
%Extension = type {i64, i32, ptr, ptr}                ; size, type, next, metadata
%Metadata = type {i64, i64, ptr, i32, i32, i32}       ; ..., major, minor, traits
%Buffers = type {i64, ptr, i64, ptr, ptr}             ; size, extension, count, types, buffers
%Buffer = type {i64, ptr, i32, ptr}                   ; size, extension, dtype, data
%Frame = type {i64, ptr, ptr, ptr, i32, %Buffers, %Buffers}  ; ..., api, context, stage, in, out
%Api = type {[6 x i64], [11 x ptr], ptr, ptr}         ; ..., schedule, count threads
%Request = type {i64, ptr, ptr, ptr, ptr}             ; size, extension, context, arguments

; A late helper still reads this after the call has returned, so its last user frees it.
; Fields: users, threads at work, tasks claimed, tasks done, tasks, the task, scratch, its stride,
; and the arrays.
%Call = type {i64, i64, i64, i64, i64, ptr, ptr, i64, [0 x ptr]}

declare ptr @malloc(i64)
declare void @free(ptr)
declare i32 @YIELD()

define internal void @work(ptr %call) {
entry:
  %threads = getelementptr %Call, ptr %call, i64 0, i32 1
  %claimed = getelementptr %Call, ptr %call, i64 0, i32 2
  %done = getelementptr %Call, ptr %call, i64 0, i32 3
  %job = getelementptr %Call, ptr %call, i64 0, i32 4
  %arrays = getelementptr %Call, ptr %call, i64 0, i32 8
  %fields = load {i64, ptr, ptr, i64}, ptr %job
  %tasks = extractvalue {i64, ptr, ptr, i64} %fields, 0
  %task = extractvalue {i64, ptr, ptr, i64} %fields, 1
  %scratch = extractvalue {i64, ptr, ptr, i64} %fields, 2
  %stride = extractvalue {i64, ptr, ptr, i64} %fields, 3
  %thread = atomicrmw add ptr %threads, i64 1 monotonic
  %offset = mul i64 %thread, %stride
  %own = getelementptr i8, ptr %scratch, i64 %offset
  br label %claim
claim:
  %previous = phi i64 [-1, %entry], [%number, %run]
  %number = atomicrmw add ptr %claimed, i64 1 monotonic
  %exists = icmp slt i64 %number, %tasks
  br i1 %exists, label %run, label %end
run:
  call void %task(ptr %arrays, ptr %own, i64 %number, i64 %previous)
  %finished = atomicrmw add ptr %done, i64 1 release
  br label %claim
end:
  ret void
}

define internal void @leave(ptr %call) {
entry:
  %users = atomicrmw sub ptr %call, i64 1 acq_rel
  %last = icmp eq i64 %users, 1
  br i1 %last, label %free, label %end
free:
  call void @free(ptr %call)
  br label %end
end:
  ret void
}

define internal void @help(ptr %call) {
  call void @work(ptr %call)
  call void @leave(ptr %call)
  ret void
}

; Copies the buffers' addresses to %to, and returns the place after them.
define internal ptr @addresses(ptr %side, ptr %to) {
entry:
  %fields = load %Buffers, ptr %side
  %count = extractvalue %Buffers %fields, 2
  %buffers = extractvalue %Buffers %fields, 4
  br label %copy
copy:
  %n = phi i64 [0, %entry], [%next, %copy]
  %from = getelementptr ptr, ptr %buffers, i64 %n
  %buffer = load ptr, ptr %from
  %field = getelementptr %Buffer, ptr %buffer, i64 0, i32 3
  %data = load ptr, ptr %field
  %place = getelementptr ptr, ptr %to, i64 %n
  store ptr %data, ptr %place
  %next = add i64 %n, 1
  %more = icmp slt i64 %next, %count
  br i1 %more, label %copy, label %end
end:
  %after = getelementptr ptr, ptr %to, i64 %count
  ret ptr %after
}

define ptr @purenet_launch(ptr %frame, ptr %task, i64 %tasks, i64 %most, i64 %stride, i64 %count) {
entry:
  %threads = alloca i64
  %request = alloca %Request
  %fields = load %Frame, ptr %frame
  %extension = extractvalue %Frame %fields, 1
  %api = extractvalue %Frame %fields, 2
  %context = extractvalue %Frame %fields, 3
  %extended = icmp ne ptr %extension, null
  br i1 %extended, label %which, label %prepare
which:
  %question = load %Extension, ptr %extension
  %kind = extractvalue %Extension %question, 1
  %wants_metadata = icmp eq i32 %kind, 1
  br i1 %wants_metadata, label %describe, label %prepare
describe:
  %metadata = extractvalue %Extension %question, 3
  %version = getelementptr %Metadata, ptr %metadata, i64 0, i32 3
  store [3 x i32] [i32 0, i32 3, i32 0], ptr %version
  ret ptr null
prepare:
  %end_of_call = getelementptr %Call, ptr null, i64 0, i32 8, i64 %count
  %size = ptrtoint ptr %end_of_call to i64
  %call = call ptr @malloc(i64 %size)
  %in = getelementptr %Frame, ptr %frame, i64 0, i32 5
  %out = getelementptr %Frame, ptr %frame, i64 0, i32 6
  %operands = getelementptr %Call, ptr %call, i64 0, i32 8
  %results = call ptr @addresses(ptr %in, ptr %operands)
  %after = call ptr @addresses(ptr %out, ptr %results)
  %last_result = getelementptr ptr, ptr %after, i64 -1
  %scratch = load ptr, ptr %last_result

  %functions = load %Api, ptr %api
  %schedule = extractvalue %Api %functions, 2
  %count_threads = extractvalue %Api %functions, 3
  store i64 1, ptr %threads
  %q0 = insertvalue %Request {i64 32, ptr null, ptr null, ptr null, ptr null}, ptr %context, 2
  %q1 = insertvalue %Request %q0, ptr %threads, 3
  store %Request %q1, ptr %request
  %no_pool = call ptr %count_threads(ptr %request)
  %pool = load i64, ptr %threads
  %some = call i64 @llvm.smax.i64(i64 %pool, i64 1)
  %users = call i64 @llvm.smin.i64(i64 %some, i64 %most)

  %c0 = insertvalue %Call zeroinitializer, i64 %users, 0
  %c1 = insertvalue %Call %c0, i64 %tasks, 4
  %c2 = insertvalue %Call %c1, ptr %task, 5
  %c3 = insertvalue %Call %c2, ptr %scratch, 6
  %c4 = insertvalue %Call %c3, i64 %stride, 7
  store %Call %c4, ptr %call
  %s0 = insertvalue %Request {i64 40, ptr null, ptr null, ptr @help, ptr null}, ptr %context, 2
  %s1 = insertvalue %Request %s0, ptr %call, 4
  store %Request %s1, ptr %request
  br label %spawn
spawn:
  %started = phi i64 [1, %prepare], [%next, %helper]
  %lacking = icmp slt i64 %started, %users
  br i1 %lacking, label %helper, label %own
helper:
  %refused = call ptr %schedule(ptr %request)
  %next = add i64 %started, 1
  br label %spawn
own:
  call void @work(ptr %call)
  %counter = getelementptr %Call, ptr %call, i64 0, i32 3
  br label %wait
wait:
  %done = load atomic i64, ptr %counter acquire, align 8
  %all = icmp eq i64 %done, %tasks
  br i1 %all, label %end, label %pause
pause:
  %ignored = call i32 @YIELD()
  br label %wait
end:
  call void @leave(ptr %call)
  ret ptr null
}

declare i64 @llvm.smax.i64(i64, i64)
declare i64 @llvm.smin.i64(i64, i64)
""".replace("YIELD", "SwitchToThread" if os.name == "nt" else "sched_yield")

_HANDLER = """
declare ptr @purenet_launch(ptr, ptr, i64, i64, i64, i64)
define ptr @handler(ptr %frame) {{
  %error = call ptr @purenet_launch(ptr %frame, ptr @task, i64 {}, i64 {}, i64 {}, i64 {})
  ret ptr %error
}}
"""

_lock = threading.Lock()
_engines: dict[str, llvm.ExecutionEngine] = {}  # They own the code, which XLA may call at any time.


def launch(
    body: Callable[..., None], tasks: int, results: Sequence[Shaped], *operands: jax.Array
) -> Arrays:
    """Runs `body(k, *operands, *results)` for each task. Together they must fill the results."""
    k = Kernel(processor.host())
    text = k.finished(body, [array.dtype for array in (*operands, *results)])
    threads, count = min(tasks, MOST_THREADS), len(operands) + len(results) + 1
    text += _HANDLER.format(tasks, threads, k.scratch_bytes, count)
    # The name is all that JAX's cache of compiled programs knows of the kernel.
    name = f"purenet_{body.__name__}_{hashlib.sha256(text.encode()).hexdigest()[:20]}"
    with _lock:
        if name not in _engines:
            _engines[name] = _register(name, text, k.processor)
    scratch = jax.ShapeDtypeStruct((threads, k.scratch_bytes), np.int8)
    return tuple(jax.ffi.ffi_call(name, [*results, scratch])(*operands)[:-1])


def widened(*arrays: jax.Array) -> Arrays:
    """The kernels compute in float32."""
    return tuple(array.astype(np.float32) for array in arrays)


def in_order(parts: jax.Array) -> jax.Array:
    """The sum over the first axis. XLA's own `sum` would choose its order by the threads."""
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


def _register(name: str, text: str, target: Processor) -> llvm.ExecutionEngine:
    _runtime()
    engine = llvm.create_mcjit_compiler(*optimized(text, target))
    handler: Any = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)
    address = engine.get_function_address("handler")
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(handler(address)), platform="cpu")
    return engine


@functools.cache
def _runtime() -> llvm.ExecutionEngine:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    engine = llvm.create_mcjit_compiler(*optimized(_RUNTIME, processor.host()))
    llvm.add_symbol("purenet_launch", engine.get_function_address("purenet_launch"))
    return engine
