"""Runs a GPU kernel at the real shapes, and compares each of its values with the reference's.

A value may be off by `TOLERANCES` of its own size, plus the trial's `noise`. Integers, such as
argmax indices, must be equal. cuDNN's attention has its own trial, in `dot_attention/cudnn.py`.
"""

import contextlib
import dataclasses
import functools
import math
import threading
from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from purenet.kernels import _settings
from purenet.kernels._op import Arrays, Function, Op, Shaped

# The error allowed, relative to each value. In bfloat16 that is four roundings.
TOLERANCES = {"float32": 1e-5, "bfloat16": 2**-6, "float16": 5e-3}

_lowering = threading.Lock()  # Lowering holds the GIL, so only compiling gains from threads.
_running = threading.Lock()  # One kernel runs at a time, so a card's fault names its cause.


@dataclasses.dataclass(frozen=True)
class Trial(Op):
    """An op as its check sees it: with operands to try, and the error that is allowed."""

    on_host: ClassVar[bool] = True  # Where the reference is computed.

    op: Op

    @property
    def compiler_options(self) -> dict[str, Any]:
        """Those of the program around the op that its check needs too."""
        return {}

    def reference(self, *arrays: jax.Array) -> Arrays:
        return self.op.reference(*arrays)

    def examples(self, *arrays: Shaped) -> tuple[np.ndarray, ...]:
        """Operands for checking the kernel: small integers, whose products and sums no card rounds.

        So ties and ReLU's edges fall alike in any order of summation. Their mean is zero, or else
        all long sums would look alike, and none is zero, so that every term counts.
        """
        random = np.random.default_rng(0)  # JAX would take a second to compile each shape's draw.
        is_pool = sum(jnp.issubdtype(array.dtype, jnp.floating) for array in arrays) == 1
        sizes: Any = 1, 2, 4  # Factors: any scale, such as dropout's, rounds them all alike.
        if is_pool or self.op.elementwise:  # Of few levels, a maximum would always be the highest.
            sizes = range(1, min(self.op.unmapped.pool_cells + 8, 128))
        levels = np.outer(sizes, [1, -1]).ravel().astype(np.int8)

        def like(array: Shaped) -> np.ndarray:
            shape, size = array.shape, math.prod(array.shape)
            if array.dtype == np.uint32:
                return random.integers(2**32, size=shape, dtype=np.uint32)
            if jnp.issubdtype(array.dtype, jnp.integer):
                return random.integers(-1, self.op.unmapped.pool_cells, shape, array.dtype)
            if size <= len(levels):
                return random.permutation(levels[:size]).reshape(shape).astype(array.dtype)
            values = levels[random.integers(len(levels), size=shape, dtype=np.uint8)]
            if self.op.elementwise:  # Where logarithms and roots are numbers.
                values[..., 1::2] = abs(values[..., 1::2])
            elif is_pool:  # Where padding would win, if it were taken for zeros.
                values[::2, ..., 1::2] = -abs(values[::2, ..., 1::2])
            return values.astype(array.dtype)

        return tuple(map(like, arrays))

    def noise(self, *results: np.ndarray) -> list[Any]:
        """For each result of the `examples`, the error that even a value near zero may have.

        A fold rounds at each step. The other ops round only their last, in which an average's terms
        may cancel.
        """
        share = 1e-4 if self.op.elementwise else 1e-5
        return [share * root_mean_square(result) for result in results]


def root_mean_square(array: np.ndarray) -> float:
    """The root mean square of the finite values."""
    finite = array[np.isfinite(array)].astype(np.float64)
    return float(np.linalg.norm(finite)) / math.sqrt(finite.size or 1)


@_settings.for_kernels()
def check(
    op: Op,
    arrays: Sequence[Shaped],
    kernel: Function,
    device: Any,
    stage: Callable[[str], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext,
) -> str | None:
    """Compiles and runs the kernel at the operands' real shapes, and says what is wrong, if any.

    What is not the kernel's fault raises. The kernel's own work is inside `stage("compile")` and
    `stage("run")`.
    """
    trial = op if isinstance(op, Trial) else Trial(op)
    examples = trial.examples(*arrays)
    with (
        jax.default_device(_host() if trial.on_host else device),
        jax.default_matmul_precision("highest"),
    ):
        expected = jax.jit(op.reference)(*map(_widened, examples))  # It runs during the compiling.
    operands = jax.device_put(examples, device)
    with jax.default_device(device):
        try:
            with _lowering, stage("compile"):
                lowered = jax.jit(kernel).lower(*operands)
            with stage("compile"):
                compiled = lowered.compile(trial.compiler_options or None)
        except Exception as error:  # Whatever stops a kernel, XLA can still compute the op.
            _probe(device)
            return _summary(error)
        expected = jax.device_get(expected)
        with _running:
            _probe(device)
            try:
                with stage("run"):
                    results = jax.device_get(compiled(*operands))
            except Exception as error:
                return _summary(error)

    wanted = [(y.shape, y.dtype.name) for y in jax.eval_shape(op.reference, *examples)]
    if (found := [(y.shape, y.dtype.name) for y in results]) != wanted:
        return f"it gives {found} in place of {wanted}"
    return next(filter(None, map(_difference, results, expected, trial.noise(*expected))), None)


def _difference(result: np.ndarray, wanted: np.ndarray, noise: Any) -> str | None:
    """Compares value by value, since a norm would let a few wrong values pass."""
    if jnp.issubdtype(result.dtype, jnp.integer):
        right = result == wanted
    else:
        tolerance = TOLERANCES[result.dtype.name]
        right = np.isclose(_widened(result), _widened(wanted), tolerance, noise, equal_nan=True)
    if right.all():
        return None
    first = tuple(map(int, np.unravel_index(right.argmin(), right.shape)))
    error = abs(float(result[first]) - float(wanted[first])) / (abs(float(wanted[first])) or 1)
    count = right.size - np.count_nonzero(right)
    return (
        f"its relative error is {error:.1e} at {first}; {count:,} of {right.size:,} values are off"
    )


def _widened(array: np.ndarray) -> np.ndarray:
    return array.astype(np.float32) if array.dtype in (jnp.bfloat16, jnp.float16) else array


def _summary(error: Exception) -> str:
    lines = str(error).strip().splitlines() or [""]
    cause = lines[-1] if "Traceback" in lines[0] else lines[0]  # A callback quotes its own.
    return f"{type(error).__name__}: {cause[:200]}"


def _probe(device: Any) -> None:
    """Raises if an earlier kernel has spoiled the card, as an illegal access does until exit."""
    jnp.negative(jax.device_put(np.int32(0), device)).block_until_ready()


@functools.cache
def _host() -> Any:
    """The CPU, for the reference. On a card, cuDNN could round sums and so break their ties."""
    try:
        return jax.local_devices(backend="cpu")[0]
    except RuntimeError:  # JAX_PLATFORMS leaves the CPU out.
        from jaxlib import xla_client

        client: Any = xla_client.make_cpu_client()
        return client.devices()[0]
