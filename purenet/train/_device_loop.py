"""Many steps in one compiled call, and the compiler's options for it.

The loop's bounds are arguments and not constants. So one program serves dispatches of any
length, and how a run is cut into them cannot change a bit of the result. The options aim at
repeatable bits, few launches on a GPU and little memory on a CPU.
"""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import jax
import jax.numpy as jnp

from purenet.core import Keyring, Path, Program, accepted, equations, fold_names, take
from purenet.core.jaxprs import bodies, walk
from purenet.train._devices import Devices
from purenet.train._step import step_key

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


State = Any
"""What one step hands to the next: a pytree with the attributes `step`, `key` and `opt_state`."""
Rows = Any
"""Examples as a pytree of arrays with the examples first. Of `fit`, it is `(inputs, targets)`."""
Constants = Mapping[str, Any]
"""Arrays that each step reads and none changes. So no step copies them, and no checkpoint."""


@dataclasses.dataclass(frozen=True, kw_only=True)
class Step:
    """One step of a run, with all that is fixed when it is compiled."""

    function: Callable[
        [State, Constants, Rows, Keyring | None], tuple[State, Mapping[str, jax.Array]]
    ]
    """`f(state, constants, batch, keys) -> (state, values)`. Without `keys`, it derives its own."""
    names: tuple[str, ...]
    """The names of its values."""
    losses: tuple[str, ...]
    """The first of those names. These values must stay finite, and the run keeps every step's."""
    inner_steps: int
    """The length of an inner loop, which XLA can unroll in a CUDA graph since it is fixed."""
    key_paths: tuple[Path, ...]
    """The paths for which the function derives a key from the step's key."""
    devices: Devices


def run_steps(
    step: Step,
    state: State,
    data: Rows,
    rows: jax.Array,
    start: jax.Array,
    stop: jax.Array,
    constants: Constants,
) -> tuple[State, jax.Array]:
    """Trains on the batches `rows[start:stop]` of `data`.

    rows: (steps, batch), or (steps,) where data holds whole batches. Returns the state and
    values: (steps, names), of which the lines from start to stop are filled.
    """
    length = step.inner_steps if step.inner_steps <= len(rows) else 1
    keys_at = _keys_ahead(step, state, len(rows), start) if length > 1 else lambda _: None

    def one(index: jax.Array, carry: tuple[Any, jax.Array]) -> tuple[Any, jax.Array]:
        state, values = carry
        batch = take(data, rows[index])
        with step.devices.batch_axis(batch):
            state, found = step.function(state, constants, batch, keys_at(index))
        line = jnp.array([found[name] for name in step.names], values.dtype)
        values = jax.lax.dynamic_update_index_in_dim(values, line, index, 0)
        return step.devices.constrain(state), step.devices.constrain_replicated(values)

    values = jnp.zeros((len(rows), len(step.names)), float)  # The widest float enabled.
    carry = state, values
    if length > 1:

        def inner_loop(number: jax.Array, carry: Any) -> Any:
            first = start + number * length
            return jax.lax.fori_loop(0, length, lambda n, carry: one(first + n, carry), carry)

        count = (stop - start) // length
        carry = jax.lax.fori_loop(0, count, inner_loop, carry)
        start += count * length
    state, values = jax.lax.fori_loop(start, stop, one, carry)
    return step.devices.constrain(state), step.devices.constrain_replicated(values)


def _keys_ahead(
    step: Step, state: State, count: int, start: jax.Array
) -> Callable[[jax.Array], Keyring]:
    """Derives the keys of all steps at once. In a small step they would take several launches."""

    def keys_of(number: jax.Array) -> Any:
        key = step_key(state.key, number)
        return key, {path: fold_names(key, *path) for path in step.key_paths}

    keys = jax.vmap(keys_of)(state.step - start + jnp.arange(count, dtype=jnp.int32))
    return lambda index: Keyring(*jax.tree.map(lambda table: table[index], keys))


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
        return accepted(wanted)
    if platform != "gpu":
        return {}
    # Only on a GPU does XLA time kernels to choose among them, or sum with atomics.
    options: dict[str, Any] = {"xla_gpu_deterministic_ops": True} if deterministic else {}
    if cuda_graph:
        options |= accepted(_CUDA_GRAPH)
    return options


def program(function: Callable[..., Any], *, deterministic: bool) -> Program:
    """`function`, which is no training step, compiled for the device at hand."""
    return Program(function, compiler_options(jax.default_backend(), deterministic=deterministic))


def _size(program: Any) -> tuple[float, float]:
    """The operations of a program with its scans unrolled, and the elements that they touch."""
    operations = elements = 0.0
    for equation, _, times, _ in walk(program):
        if equation.primitive.name == "while":
            return math.inf, math.inf
        if not bodies(equation):
            arrays = (variable.aval for variable in (*equation.invars, *equation.outvars))
            operations += times
            elements += times * max((getattr(array, "size", 0) for array in arrays), default=0)
    return operations, elements
