"""Sends each convolution op to the direct or the tensor-core kernel.

`images` is the tile size: how many images a block takes at one position.
"""

from collections.abc import Sequence
from typing import Any

from purenet.kernels._cards import Card
from purenet.kernels._op import Arrays
from purenet.kernels._window import Window
from purenet.kernels.convolution import gpu_direct, gpu_matrix
from purenet.kernels.convolution.plan import Problem


def forward(
    card: Card,
    images: int,
    problem: Problem,
    pool: Window | None,
    operands: Arrays,
    dtypes: Sequence[Any],
) -> Arrays:
    if problem.direct:
        return gpu_direct.forward(images, problem.geometry.window, pool, operands, dtypes)
    return gpu_matrix.forward(card, images, problem.geometry.window, pool, operands, dtypes)


def input_gradient(card: Card, images: int, problem: Problem, operands: Arrays) -> Arrays:
    window, pool = problem.geometry.window, problem.geometry.pool
    return gpu_matrix.input_gradient(card, images, window, pool, operands)


def kernel_gradient(card: Card, images: int, problem: Problem, operands: Arrays) -> Arrays:
    window, pool = problem.geometry.window, problem.geometry.pool
    if problem.direct:
        return gpu_direct.kernel_gradient(images, window, pool, operands)
    return gpu_matrix.kernel_gradient(card, images, window, pool, operands)
