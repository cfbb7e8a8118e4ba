"""One op at one size, in terms that every library can read, with the least work that it needs."""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

_PERIOD = 1_000_003  # Random numbers repeat, to be quick; a prime lines up with no axis.
_ITEM_BYTES = {"float32": 4, "bfloat16": 2}


@dataclasses.dataclass(frozen=True, kw_only=True)
class Case:
    op: str  # One of purenet's, or a yardstick: "copy" or "matmul".
    label: str
    shapes: Sequence[Sequence[int]]  # Channels last; kernels are (height, width, in, out).
    window: int = 1  # The side of the pool.
    stride: int = 1  # With `padding`, the convolution's if there is one, and else the pool's.
    padding: int = 0
    fold: str = "mul"
    dtype: str = "float32"
    backward: bool = False  # Also the gradient by every operand.
    mode: str = "alone"

    @property
    def name(self) -> str:
        return f"{self.op} {self.label}"

    @property
    def has_weights(self) -> bool:
        return self.op.startswith("conv")

    @property
    def result_shape(self) -> tuple[int, ...]:
        if self.op in ("combine", "copy", "matmul"):  # The matrices are square.
            return np.broadcast_shapes(*map(tuple, self.shapes))
        batch, _, _, channels = self.shapes[0]
        if not self.has_weights:
            return batch, *[self._positions(self.window)] * 2, channels
        size, _, _, channels = self.shapes[1]
        return batch, *[self._positions(size) // self.window] * 2, channels

    @property
    def flops(self) -> int:
        """Of the direct method's products. Each of the two gradients has as many again."""
        if self.op == "matmul":
            return 2 * self.shapes[0][0] ** 3
        if not self.has_weights:
            return 0
        (batch, side, _, _), kernel = self.shapes[:2]
        if self.op != "conv_transpose":
            side = self._positions(kernel[0])
        return 2 * batch * side**2 * math.prod(kernel) * (3 if self.backward else 1)

    @property
    def bytes_moved(self) -> int:
        """Each operand and the result once, and as much again for their gradients."""
        elements = sum(map(math.prod, [*self.shapes, self.result_shape]))
        return elements * _ITEM_BYTES[self.dtype] * (2 if self.backward else 1)

    def random_arrays(self, stack: Sequence[int] = ()) -> list[np.ndarray]:
        """The operands and then the result's cotangent, in float32, with `stack` as first axes."""
        random = np.random.default_rng(0)
        arrays = []
        for shape in [*self.shapes, self.result_shape]:
            count = min(math.prod([*stack, *shape]), _PERIOD)
            values: np.ndarray = random.standard_normal(count, np.float32)
            if self.op == "combine":  # A long product must not reach the slow subnormal numbers.
                values = 1 + values / 8
            arrays.append(np.resize(values, (*stack, *shape)))
        return arrays

    def _positions(self, size: int) -> int:
        side = self.shapes[0][1]
        if self.op == "conv_transpose":
            return (side - 1) * self.stride + 2 * self.padding - size + 2
        return (side + 2 * self.padding - size) // self.stride + 1
