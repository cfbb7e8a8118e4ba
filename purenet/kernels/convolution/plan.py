"""Which convolutions the GPU kernels can compute, and which of those "auto" gives them."""

import dataclasses
from typing import Any

import jax.numpy as jnp

from purenet.kernels._cards import Card
from purenet.kernels._op import dtype_refusal
from purenet.kernels.convolution.geometry import Geometry

DIRECT_CHANNELS = 4  # Up to here, input channels take multiply-adds and not the tensor cores.
MOST_WIDTH = 11  # A weight gradient holds one row of the kernel.
MOST_POOL_CELLS = 9  # A block holds the convolution's result for a whole pool window.
FEW_WEIGHTS = 3 * 3 * 32 * 64  # Up to here, memory and launches decide, and not arithmetic.
SMALL_PATCH = 5 * 5 * 3  # The same for the values under a window, without tensor cores.
LEAST_BATCH = 8  # A smaller batch would leave most of a tile's images as padding.


@dataclasses.dataclass(frozen=True)
class Problem:
    """The sizes of one op. `reads_x` is false for the input gradient alone.

    `ins` and `outs` count the input and the output channels.
    """

    geometry: Geometry
    dtype: Any
    batch: int
    ins: int
    outs: int
    reads_x: bool

    @property
    def direct(self) -> bool:
        return self.reads_x and self.ins <= DIRECT_CHANNELS


def refusal(card: Card, problem: Problem) -> str | None:
    """Why no kernel can compute it, if none can."""
    geometry = problem.geometry
    if geometry.window.rank != 2 or geometry.groups != 1:
        return "the kernels take two spatial axes and one group"
    if max(geometry.window.size) > MOST_WIDTH:
        return f"the kernels take up to {MOST_WIDTH}x{MOST_WIDTH} taps"
    if geometry.pool and geometry.pool.cells > MOST_POOL_CELLS:
        return f"the fused kernels take pools of up to {MOST_POOL_CELLS} cells"
    if problem.dtype == jnp.float32 and not problem.direct:
        if geometry.exact:
            return "the tensor cores would round float32 to tf32, and the precision forbids that"
        if not card.has_wgmma:
            return "float32 runs on the tensor cores only on Hopper; bfloat16 does on any card"
    return dtype_refusal(problem.dtype)


def objection(card: Card, problem: Problem) -> str | None:
    """Why "auto" leaves it to XLA although a kernel fits, if it does."""
    window = problem.geometry.window
    if problem.batch < LEAST_BATCH and not problem.geometry.pool:
        return f"with under {LEAST_BATCH} images, most of each tile would be padding"
    patch = window.cells * problem.ins
    if patch * problem.outs > FEW_WEIGHTS or (problem.direct and patch > SMALL_PATCH):
        return "arithmetic decides its speed, and no measurement has shown our kernel to be faster"
    if not problem.reads_x and set(window.strides) != {1}:
        return "with strides, most taps of our input gradient would multiply zeros"
    return None


def tiles(problem: Problem) -> tuple[int, ...]:
    """The images that a block takes at one position."""
    pool = problem.geometry.pool
    if problem.batch % 32 or (pool and pool.cells > 4) or max(problem.geometry.window.size) > 5:
        return (16,)
    return (32, 16)
