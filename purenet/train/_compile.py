"""How a step is compiled: for repeatable bits, few launches on a GPU and little memory on a CPU."""

import functools
import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
from jax.extend import core

from purenet.core import Program, equations, jaxpr_of

INNER_STEPS = 16
# The most that a small step's forward pass has. Beyond, launches no longer decide its speed,
# unrolling is slow to set up, and kernels that run side by side cannot share their memory.
_SMALL_OPERATIONS, _SMALL_ELEMENTS = 1000, 2**27

# By default XLA keeps loops and cuDNN's convolutions out of its CUDA graphs.
_CUDA_GRAPH = {
    "xla_gpu_enable_command_buffer": (
        "FUSION,CUSTOM_CALL,CUBLAS,CUBLASLT,CUDNN,DYNAMIC_SLICE_FUSION,CONDITIONAL,WHILE,CONVOLUTION"
    ),
    "xla_disable_hlo_passes": "dynamic-slice-annotator",
    "xla_gpu_command_buffer_unroll_loops": True,
    "xla_gpu_command_buffer_scheduling_mode": "CONCURRENT",
}

# By default XLA copies weights that it could update in place, and starts each op as early as it
# can, which doubles a deep network's scratch memory. Neither option changes a result.
_IN_PLACE = {"xla_cpu_copy_insertion_use_region_analysis": True}
_LOW_MEMORY = {"xla_cpu_scheduler_type": "CPU_SCHEDULER_TYPE_MEMORY_OPTIMIZED"}


def inner_steps(traced: Any, *, whole: bool = False) -> int:
    """The length of the device's inner loop, for a step's forward pass or the `whole` step."""
    if jax.default_backend() != "gpu":
        return 1
    # A whole step is about three times its forward pass.
    operations, elements = (size / (3 if whole else 1) for size in _size(traced))
    return INNER_STEPS if operations <= _SMALL_OPERATIONS and elements <= _SMALL_ELEMENTS else 1


def compiler_options(
    platform: str, *, deterministic: bool, cuda_graph: bool = False, jaxpr: Any = None
) -> dict[str, Any]:
    """`jaxpr` is the step's, if this is for a training step."""
    if platform == "cpu" and jaxpr is not None:
        # That scheduler leaves the weights' gradients for last, and so keeps what Remat would drop.
        recomputes = any(equation.params.get("prevent_cse") for equation in equations(jaxpr))
        wanted = _IN_PLACE if recomputes else _IN_PLACE | _LOW_MEMORY
        return dict(option for option in wanted.items() if _is_accepted(*option))
    if platform != "gpu":
        return {}
    # Only on a GPU does XLA time kernels to choose among them, or sum with atomics.
    options: dict[str, Any] = {"xla_gpu_deterministic_ops": True} if deterministic else {}
    if cuda_graph:
        options.update(option for option in _CUDA_GRAPH.items() if _is_accepted(*option))
    return options


def program(function: Callable[..., Any], **wishes: Any) -> Program:
    """`function` for the device at hand. `wishes` go to `compiler_options`."""
    return Program(function, compiler_options(jax.default_backend(), **wishes))


def graph_or_plain(build: Callable[[bool], Callable[..., Any]]) -> Callable[..., Any]:
    """The program `build(True)`, with a CUDA graph, and from its first failure on `build(False)`.

    CUDA captures a graph only as the program runs, and not always in its first call. No argument is
    donated, so a call can be repeated. An error that the graph did not cause comes again.
    """
    graph: Callable[..., Any] | None = None
    plain, cause = functools.cache(lambda: build(False)), ""
    try:
        graph = build(True)
    except jax.errors.JaxRuntimeError as error:
        cause = repr(error)
        plain()

    def run(*arguments: Any) -> Any:
        nonlocal graph, cause
        if graph is not None:
            try:
                return jax.block_until_ready(graph(*arguments))
            except jax.errors.JaxRuntimeError as error:
                graph, cause = None, repr(error)
        results = jax.block_until_ready(plain()(*arguments))
        if cause:
            warnings.warn(
                f"The training steps failed as a CUDA graph ({cause[:200]}), so they go on without "
                "one. Pass cuda_graph=False to skip the attempt.",
                RuntimeWarning,
                stacklevel=2,
            )
            cause = ""
        return results

    return run


@functools.cache
def _is_accepted(name: str, value: Any) -> bool:
    """XLA renames and drops its options between versions."""
    try:
        jax.jit(lambda: None).lower().compile({name: value})
    except jax.errors.JaxRuntimeError:
        return False
    return True


def _size(jaxpr: Any) -> tuple[float, float]:
    """The operations of a program with its loops unrolled, and the elements that they touch."""
    operations = elements = 0.0
    for equation in jaxpr_of(jaxpr).eqns:
        if equation.primitive.name == "while":
            return math.inf, math.inf
        arrays = (variable.aval for variable in (*equation.invars, *equation.outvars))
        own = 1, max((getattr(array, "size", 0) for array in arrays), default=0)
        times = equation.params["length"] if equation.primitive.name == "scan" else 1
        for size in [*map(_size, core.jaxprs_in_params(equation.params))] or [own]:
            operations, elements = operations + times * size[0], elements + times * size[1]
    return operations, elements
