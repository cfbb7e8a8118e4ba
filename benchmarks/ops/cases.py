"""The shapes that are timed: ResNet-18's, the recipes', folds of large matrices, and attention.

A CPU gets small batches, since plain gradient convolutions in a scan take seconds there. A GPU gets
arrays well beyond its cache, and enough work to outlast a dispatch.
"""

import argparse
import dataclasses
import math
from collections.abc import Sequence

import numpy as np

OPS = ["conv", "conv_transpose", "conv_relu_pool", "max_pool", "avg_pool", "combine", "attention"]
MODES = ["alone", "scan", "vmap", "vmap-shared"]
PASSES = ["forward", "forward+backward"]
DTYPES = ["float32", "bfloat16"]

_CONVOLUTIONS = [  # op, side, in, out, size, stride, batch on a CPU, on a GPU
    ("conv", 224, 3, 64, 7, 2, 8, 64),
    ("conv", 56, 64, 64, 3, 1, 8, 128),
    ("conv", 28, 128, 128, 3, 1, 8, 128),
    ("conv", 14, 256, 256, 3, 1, 8, 128),
    ("conv", 7, 512, 512, 3, 1, 8, 128),
    ("conv", 56, 64, 128, 3, 2, 8, 256),
    ("conv", 56, 64, 128, 1, 2, 8, 256),
    ("conv", 28, 1, 32, 3, 1, 16, 2048),
    ("conv", 14, 32, 64, 3, 1, 16, 2048),
    ("conv", 28, 32, 64, 3, 1, 16, 1024),
    ("conv_transpose", 28, 128, 64, 4, 2, 8, 128),
    ("conv_relu_pool", 28, 1, 32, 3, 1, 16, 4096),
    ("conv_relu_pool", 14, 32, 64, 3, 1, 16, 2048),
    ("conv_relu_pool", 28, 32, 64, 3, 1, 16, 1024),
]
_POOLS = [  # op, side, channels, size, stride, padding, batch on a CPU, on a GPU
    ("max_pool", 28, 64, 2, 2, 0, 16, 1024),
    ("max_pool", 112, 64, 3, 2, 1, 8, 64),
    ("avg_pool", 56, 64, 2, 2, 0, 8, 256),
    ("avg_pool", 28, 128, 3, 1, 1, 8, 256),
    ("avg_pool", 7, 512, 7, 7, 0, 16, 2048),
]
_COLUMNS, _ROWS_AN_EXAMPLE = 1024, 128
_HEADS, _HEAD_SIZE = 4, 64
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
        if self.op in ("attention", "combine", "copy", "matmul"):  # The matrices are square.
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
        if self.op == "attention":  # Two products, over the causal half of the matrix.
            _, tokens, _, _ = self.shapes[0]
            return 2 * math.prod(self.shapes[0]) * tokens * (3 if self.backward else 1)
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


def select(options: argparse.Namespace, *, with_long: bool = True) -> list[Case]:
    """The cases that the flags ask for. The long ones are the long folds and attention."""
    found = catalogue(on_gpu=options.on_gpu, batch=options.op_batch)
    if with_long:
        found += _long_folds(options) + _attentions(options)
    return [
        dataclasses.replace(case, dtype=options.dtype)
        for case in found
        if case.op in options.ops and options.match in case.name
    ]


def catalogue(*, on_gpu: bool, batch: int | None) -> list[Case]:
    found = []
    for op, side, ins, outs, size, stride, *batches in _CONVOLUTIONS:
        count, is_fused = batch or batches[on_gpu], op == "conv_relu_pool"
        shapes = [(count, side, side, ins), (size, size, ins, outs)]
        found.append(
            Case(
                op=op,
                label=f"{size}x{size}/{stride} {count}x{side}x{side}x{ins} to {outs}",
                shapes=[*shapes, (outs,)] if is_fused else shapes,
                window=2 if is_fused else 1,
                stride=stride,
                padding=size // 2,
            )
        )
    for op, side, channels, size, stride, padding, *batches in _POOLS:
        shape = (batch or batches[on_gpu], side, side, channels)
        window = f"{size}x{size}/{stride} padded" if padding else f"{size}x{size}/{stride}"
        label = f"{window} {'x'.join(map(str, shape))}"
        found.append(
            Case(op=op, label=label, shapes=[shape], window=size, stride=stride, padding=padding)
        )
    rows = (batch or (256 if on_gpu else 8)) * _ROWS_AN_EXAMPLE
    for kind, others in (
        ("same shape", [(rows, _COLUMNS)] * 2),
        ("broadcast", [(_COLUMNS,), (rows, 1), ()]),
    ):
        label = f"mul {kind} {rows}x{_COLUMNS}"
        found.append(Case(op="combine", label=label, shapes=[(rows, _COLUMNS), *others]))
    return found


def _long_folds(options: argparse.Namespace) -> list[Case]:
    """The gradients of a sum are only copies, so it has no case."""
    shape = ((options.op_batch or (32 if options.on_gpu else 2)) * _ROWS_AN_EXAMPLE, _COLUMNS)
    return [
        Case(
            op="combine",
            label=f"{fold} of {inputs} {shape[0]}x{shape[1]}",
            shapes=[shape] * inputs,
            fold=fold,
        )
        for fold in ("mul", "max")
        for inputs in dict.fromkeys(options.fold_inputs)
    ]


def _attentions(options: argparse.Namespace) -> list[Case]:
    batch = options.op_batch or (8 if options.on_gpu else 1)
    shapes = [(batch, tokens, _HEADS, _HEAD_SIZE) for tokens in options.attention_tokens]
    return [
        Case(op="attention", label=f"causal {'x'.join(map(str, shape))}", shapes=[shape] * 3)
        for shape in dict.fromkeys(shapes)
    ]


def yardsticks(options: argparse.Namespace) -> list[Case]:
    """A large copy, a large matrix product, and a copy so small that it is all dispatch."""
    elements, side = (2**27, 8192) if options.on_gpu else (2**22, 1024)
    return [
        Case(op="copy", label="bandwidth", shapes=[(elements,)], dtype=options.dtype),
        Case(op="matmul", label="rate", shapes=[(side, side)] * 2, dtype=options.dtype),
        Case(op="copy", label="dispatch", shapes=[(1,)], dtype=options.dtype),
    ]
