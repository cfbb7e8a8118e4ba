"""What an op tells the primitive: how to compute it on each path, and how to differentiate it.

Start here. A public function (`convolution/api.py`, say) builds an `Op` and calls `_primitive.run`.
When JAX lowers that call, `_dispatch` chooses one of the op's forms: the "path".
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
import numpy as np

from purenet.kernels._cards import Card

Arrays = tuple[jax.Array, ...]
Tangents = Sequence[jax.Array | None]  # None stands for zeros, or for an integer's tangent.
Shaped = Any  # Anything with a shape and a dtype.


@dataclasses.dataclass(frozen=True)
class Op:
    """A hashable description of a function from arrays to a tuple of arrays.

    Only `reference` is required. The derivative rules call `run` on other ops, so derivatives of
    any order stay on the path that was chosen.
    """

    elementwise: ClassVar[bool] = False  # The operands have one rank, and they broadcast.
    sums_batch: ClassVar[bool] = False  # Else each result has the batch as its first axis.
    checked_on_host: ClassVar[bool] = True  # Where a kernel's check computes the reference.

    @property
    def has_pallas_kernel(self) -> bool:
        """Else the op's paths on a GPU are `cudnn` and `blocks`."""
        return True

    @property
    def has_native_kernel(self) -> bool:
        return False

    @property
    def compiler_options(self) -> dict[str, Any]:
        """Those of the program around the op that its kernel's check needs too."""
        return {}

    @property
    def channel_source(self) -> tuple[int, int] | None:
        """The weights and their axis (from the end) that give the results their last axis."""
        return None

    @property
    def named_by(self) -> slice:
        """The operands whose types are in the op's name, by which choices are stored."""
        return slice(None)

    @property
    def variant(self) -> str:
        """What tells this op from others of its name. They share a choice, but not a verdict."""
        return ""

    @property
    def pool_cells(self) -> int:
        """The cells in a pool's window. A signed operand holds winners: numbers below this."""
        return 1

    def reference(self, *arrays: jax.Array) -> Arrays:
        """The plain XLA form, which defines the result."""
        raise NotImplementedError

    def cpu(self, *arrays: jax.Array) -> Arrays:
        """The form in XLA's own ops that runs fastest on a CPU."""
        return self.reference(*arrays)

    def native(self, *arrays: jax.Array) -> Arrays:
        """The form with generated kernels for a CPU. No operand is empty, or wider than float32."""
        raise NotImplementedError

    def gpu(self, card: Card, tile: int, *arrays: jax.Array) -> Arrays:
        """The Pallas kernel, with one of `tiles`. Only called where there is no `refusal`."""
        raise NotImplementedError

    def refusal(self, card: Card, *arrays: Shaped) -> str | None:
        """Why no kernel can compute this, if none can."""
        return "it has no kernel"

    def objection(self, card: Card, *arrays: Shaped) -> str | None:
        """Why "auto" should leave this to XLA although a kernel fits, if it should."""
        return None

    def tiles(self, card: Card, *arrays: Shaped) -> tuple[int, ...]:
        """The tile sizes that the kernel accepts, with the default first."""
        raise NotImplementedError

    def blocks(self, size: int | None, *arrays: jax.Array) -> Arrays:
        """The form in plain JAX that saves memory by taking `size` steps at a time, or else all."""
        raise NotImplementedError

    def block(self, on_cpu: bool, *arrays: Shaped) -> int | None:
        """The size for `blocks`, if the operands are long enough to need it."""
        return None

    def cudnn(self, *arrays: jax.Array) -> Arrays:
        """The call of cuDNN. Only called where there is no `cudnn_refusal`."""
        raise NotImplementedError

    def cudnn_refusal(self, card: Card, *arrays: Shaped) -> str | None:
        """Why cuDNN cannot compute this, if it cannot."""
        raise NotImplementedError

    def trial(self, *arrays: Shaped) -> tuple["Op", Sequence[Shaped]]:
        """The op and the operands on which `cudnn` is checked."""
        raise NotImplementedError

    def split_operands(self, *arrays: Shaped) -> tuple[bool, ...]:
        """Which operands have the batch as their first axis."""
        return (True,) * len(arrays)

    def examples(self, *arrays: Shaped) -> tuple[np.ndarray, ...]:
        """Operands for checking the kernel: small integers, whose products and sums no card rounds.

        So ties and ReLU's edges fall alike in any order of summation. Their mean is zero, or else
        all long sums would look alike, and none is zero, so that every term counts.
        """
        random = np.random.default_rng(0)  # JAX would take a second to compile each shape's draw.
        is_pool = sum(jnp.issubdtype(array.dtype, jnp.floating) for array in arrays) == 1
        sizes: Any = 1, 2, 4  # Factors: any scale, such as dropout's, rounds them all alike.
        if is_pool or self.elementwise:  # Of few levels, a maximum would always be the highest.
            sizes = range(1, min(self.pool_cells + 8, 128))
        levels = np.outer(sizes, [1, -1]).ravel().astype(np.int8)

        def like(array: Shaped) -> np.ndarray:
            shape, size = array.shape, math.prod(array.shape)
            if array.dtype == np.uint32:
                return random.integers(2**32, size=shape, dtype=np.uint32)
            if jnp.issubdtype(array.dtype, jnp.integer):
                return random.integers(-1, self.pool_cells, shape, array.dtype)
            if size <= len(levels):
                return random.permutation(levels[:size]).reshape(shape).astype(array.dtype)
            values = levels[random.integers(len(levels), size=shape, dtype=np.uint8)]
            if self.elementwise:  # Where logarithms and roots are numbers.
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
        share = 1e-4 if self.elementwise else 1e-5
        return [share * root_mean_square(result) for result in results]

    def jvp(self, primals: Arrays, tangents: Tangents) -> tuple[Arrays, Tangents]:
        """The results and their tangents."""
        raise NotImplementedError

    def transpose(self, cotangents: Arrays, operands: Tangents) -> Tangents:
        """The cotangents of the operands that are None, in which the op is linear."""
        raise NotImplementedError(f"{self} is not linear, so it has no transpose")


def total(terms: Iterable[jax.Array | None]) -> jax.Array | None:
    """The sum of tangents, or None if all are None."""
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def root_mean_square(array: np.ndarray) -> float:
    """Of the finite values."""
    finite = array[np.isfinite(array)].astype(np.float64)
    return float(np.linalg.norm(finite)) / math.sqrt(finite.size or 1)


def round_up(size: int, multiple: int) -> int:
    return -(-size // multiple) * multiple


def dtype_refusal(dtype: Any) -> str | None:
    """Why the GPU kernels cannot take this type, if they cannot."""
    if dtype in (jnp.float32, jnp.bfloat16):
        return None
    return f"the kernels take float32 and bfloat16, not {jnp.dtype(dtype).name}"
