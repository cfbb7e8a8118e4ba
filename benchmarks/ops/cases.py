"""The shapes that are timed: ResNet-18's, the recipes', and folds of large matrices.

A CPU gets small batches, since plain gradient convolutions in a scan take seconds there. A GPU gets
arrays well beyond its cache, and enough work to outlast a dispatch.
"""

import argparse
import dataclasses

from benchmarks.ops._case import Case

OPS = ["conv", "conv_transpose", "conv_relu_pool", "max_pool", "avg_pool", "combine"]
MODES = ["alone", "scan", "vmap", "vmap-shared"]
PASSES = ["forward", "forward+backward"]
DTYPES = ["float32", "bfloat16"]

_CONVOLUTIONS = [  # op, source, side, in, out, size, stride, batch on a CPU, on a GPU
    ("conv", "resnet", 224, 3, 64, 7, 2, 8, 64),
    ("conv", "resnet", 56, 64, 64, 3, 1, 8, 128),
    ("conv", "resnet", 28, 128, 128, 3, 1, 8, 128),
    ("conv", "resnet", 14, 256, 256, 3, 1, 8, 128),
    ("conv", "resnet", 7, 512, 512, 3, 1, 8, 128),
    ("conv", "resnet", 56, 64, 128, 3, 2, 8, 256),
    ("conv", "resnet", 56, 64, 128, 1, 2, 8, 256),
    ("conv", "recipes", 28, 1, 32, 3, 1, 16, 2048),
    ("conv", "pooled", 14, 32, 64, 3, 1, 16, 2048),
    ("conv", "wide", 28, 32, 64, 3, 1, 16, 1024),
    ("conv_transpose", "decoder", 28, 128, 64, 4, 2, 8, 128),
    ("conv_relu_pool", "pooled", 28, 1, 32, 3, 1, 16, 4096),
    ("conv_relu_pool", "pooled", 14, 32, 64, 3, 1, 16, 2048),
    ("conv_relu_pool", "wide", 28, 32, 64, 3, 1, 16, 1024),
]
_POOLS = [  # op, side, channels, size, stride, padding, batch on a CPU, on a GPU
    ("max_pool", 28, 64, 2, 2, 0, 16, 1024),
    ("max_pool", 112, 64, 3, 2, 1, 8, 64),
    ("avg_pool", 56, 64, 2, 2, 0, 8, 256),
    ("avg_pool", 28, 128, 3, 1, 1, 8, 256),
    ("avg_pool", 7, 512, 7, 7, 0, 16, 2048),
]
_COLUMNS, _ROWS_AN_EXAMPLE = 1024, 128


def select(options: argparse.Namespace) -> list[Case]:
    return [
        dataclasses.replace(case, dtype=options.dtype)
        for case in catalogue(on_gpu=options.on_gpu, batch=options.op_batch)
        if case.op in options.ops and options.match in case.name
    ]


def catalogue(*, on_gpu: bool, batch: int | None) -> list[Case]:
    found = []
    for op, source, side, ins, outs, size, stride, *batches in _CONVOLUTIONS:
        count, is_fused = batch or batches[on_gpu], op == "conv_relu_pool"
        shapes = [(count, side, side, ins), (size, size, ins, outs)]
        found.append(
            Case(
                op=op,
                label=f"{source} {size}x{size}/{stride} {count}x{side}x{side}x{ins} to {outs}",
                shapes=[*shapes, (outs,)] if is_fused else shapes,
                window=2 if is_fused else 1,
                stride=stride,
                padding=size // 2,
            )
        )
    for op, side, channels, size, stride, padding, *batches in _POOLS:
        shape = (batch or batches[on_gpu], side, side, channels)
        label = f"{size}x{size}/{stride}{' padded' * bool(padding)} {'x'.join(map(str, shape))}"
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


def long_fold(fold: str, inputs: int, options: argparse.Namespace) -> Case:
    rows = (options.op_batch or (32 if options.on_gpu else 2)) * _ROWS_AN_EXAMPLE
    return Case(
        op="combine",
        label=f"{fold} of {inputs}, {rows}x{_COLUMNS}",
        shapes=[(rows, _COLUMNS)] * inputs,
        fold=fold,
        dtype=options.dtype,
        backward=True,
    )


def yardsticks(options: argparse.Namespace) -> list[Case]:
    """A large copy, a large matrix product, and a copy so small that it is all dispatch."""
    elements, side = (2**27, 8192) if options.on_gpu else (2**22, 1024)
    return [
        Case(op="copy", label="bandwidth", shapes=[(elements,)], dtype=options.dtype),
        Case(op="matmul", label="rate", shapes=[(side, side)] * 2, dtype=options.dtype),
        Case(op="copy", label="dispatch", shapes=[(1,)], dtype=options.dtype),
    ]
