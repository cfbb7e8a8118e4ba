"""The CPU's kernel for a whole matrix product, and with it those of a dense layer.

A task does some rows of one panel of columns. It goes through the depth in chunks, and first copies
both operands' chunks to where the product reads them fastest. A small result has too few rows and
panels for all threads, so its depth is shared among parts, which are added up in order.
"""

import dataclasses
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from purenet.kernels._op import Arrays, Tangents, round_up
from purenet.kernels.native import bridge, matrices, processor
from purenet.kernels.native.loops import Array, Kernel
from purenet.kernels.native.matrices import Matrix, Tile
from purenet.kernels.native.sums import sum_of_rows
from purenet.kernels.native.walk import evened

CHUNK = 256  # A block of the right operand's chunk stays in a core's first cache.
SLAB = 96  # So many rows of the left one's stay in the second.
PANEL = 512
COPY_COST = 32  # Copying a value from memory takes as long as so many products.
KEPT_VALUES = 2**19  # Up to this size, a thread keeps its panel's copy for its next task.
MOST_PARTS, PART_VALUES = 8, 2**18


class Dense:
    """The kernels of `x @ kernel + bias`, for matrices. There may be no bias."""

    def forward(self, operands: Arrays, keeps: bool) -> Arrays:
        x, kernel, *bias = operands
        return (product(x, kernel, (1, 0), *bias),)

    def backward(self, known: Arrays, cotangents: Arrays, wanted: Sequence[bool]) -> Tangents:
        (x, kernel), [gradient] = known[:2], cotangents
        return [
            product(gradient, kernel, (1, 1)) if wanted[0] else None,
            product(x, gradient, (0, 0)) if wanted[1] else None,
            sum_of_rows(gradient) if any(wanted[2:]) else None,
        ]


def product(
    left: jax.Array, right: jax.Array, axes: tuple[int, int], bias: jax.Array | None = None
) -> jax.Array:
    """The float32 product of two matrices over these axes, with `bias` added to each row."""
    if left.dtype == jnp.bfloat16 and processor.host().has_matrix_unit:
        y = jnp.tensordot(left, right, (axes[:1], axes[1:]), preferred_element_type=np.float32)
        return y if bias is None else y + bias[None].astype(y.dtype)
    if of_pairs := matrices.uses_pairs(left):
        left, right = map(matrices.pairs, (left, right), axes)
    rows, depth, columns = left.shape[1 - axes[0]], left.shape[axes[0]], right.shape[1 - axes[1]]
    plan = _Plan.of(rows, depth, columns)
    tile = plan.tile

    def matrix_product(k: Kernel, lefts: Array, rights: Array, *rest: Array) -> None:
        group, first_row = k.task // plan.bands, k.task % plan.bands * plan.band
        part, first_column = group // plan.panels, group % plan.panels * plan.panel
        start, end_row = part * plan.part, k.minimum(first_row + plan.band, rows)
        width = k.minimum(columns - first_column, plan.panel)
        a = _viewed(lefts, left.shape, is_transposed=axes[0] == 0)
        b = _viewed(rights, right.shape, is_transposed=axes[1] == 1).at(0, first_column)
        y = Matrix(rest[-1].at(part * (rows * columns)), columns, columns).at(0, first_column)
        first_addend = _zeros(k, plan.panel)
        if bias is not None:
            biases = Matrix(rest[0].at(first_column), columns, 0)
            first_addend = first_addend.unless(part.equals(0), biases)
        room = (plan.chunk + 1) * plan.panel
        copies = k.scratch(room * (plan.part // plan.chunk if plan.keeps else 1))
        slab = Matrix.scratch(k, SLAB, plan.chunk)
        for step in k.range(start, k.minimum(start + plan.part, depth), plan.chunk):
            steps = k.minimum(depth - step, plan.chunk)
            own = copies.at((step - start) // plan.chunk * room if plan.keeps else 0)
            chunk = Matrix.packed(own, plan.chunk, plan.panel, tile)
            for _ in k.when(k.starts_run(plan.bands if plan.keeps else 1)):
                matrices.copy(chunk, b.at(step), steps, width)
            for row in k.range(first_row, end_row, SLAB):
                count = k.minimum(end_row - row, SLAB)
                matrices.copy(slab, a.at(row, step), count, steps)
                addend = y.at(row).unless(start.equals(step), first_addend)
                shape = count, steps, width
                matrices.multiply(
                    y.at(row), slab, chunk, shape, tile, addend=addend, of_pairs=of_pairs
                )

    operands = bridge.widened(left, right, *([] if bias is None else [bias]))
    tasks = plan.parts * plan.panels * plan.bands
    return bridge.summed(matrix_product, tasks, (plan.parts, rows, columns), *operands)


@dataclasses.dataclass(frozen=True)
class _Plan:
    """How many parts, panels and bands of rows there are, and the size of each.

    The chunks and parts decide the order of the sums, so they follow from the shapes alone.
    """

    tile: Tile
    chunk: int
    parts: int
    part: int
    panels: int
    panel: int
    bands: int
    band: int
    keeps: bool

    @classmethod
    def of(cls, rows: int, depth: int, columns: int) -> "_Plan":
        tile, chunk = Tile.of(columns), round_up(evened(depth, CHUNK), 16)
        chunks = -(-depth // chunk)
        most_parts = max(min(chunks // 2, MOST_PARTS, PART_VALUES // (rows * columns)), 1)
        part = -(-chunks // most_parts) * chunk
        parts, threads = -(-depth // part), bridge.MOST_THREADS

        def plan(panels: int, bands: int) -> "_Plan":
            panel = round_up(-(-columns // panels), tile.size)
            band = round_up(-(-rows // bands), tile.rows)
            counts = -(-columns // panel), panel, -(-rows // band), band
            return cls(tile, chunk, parts, part, *counts, keeps=part * panel <= KEPT_VALUES)

        def cost(plan: "_Plan") -> float:
            """Of the slowest thread, which may start half a task late."""
            repeats = min(threads / plan.bands, 1) if plan.keeps else 1
            task = plan.band * plan.panel + COPY_COST * (plan.band + plan.panel * repeats)
            return (-(-parts * plan.panels * plan.bands // threads) + 0.5) * task

        least = -(-columns // PANEL)
        bands = {max(rows // SLAB // n, 1) for n in range(1, 9)} | {
            *range(1, min(rows // SLAB, 8) + 1)
        }
        return min((plan(least + n, each) for n in range(8) for each in sorted(bands)), key=cost)


def _viewed(array: Array, shape: tuple[int, ...], *, is_transposed: bool) -> Matrix:
    matrix = Matrix(array, shape[1], shape[1])
    return matrix.transposed if is_transposed else matrix


def _zeros(k: Kernel, columns: int) -> Matrix:
    """Any number of rows of zeros."""
    row = k.scratch(columns)
    for block in k.blocks(columns, 1):
        block.store(row, [k.splat(0.0)])
    return Matrix(row, columns, 0)
