"""The CPU's kernel for a whole matrix product, and with it those of a dense layer.

A task does some rows of one panel of columns. It goes through the depth in chunks, and first copies
both operands' chunks to where the product reads them fastest. A small result has too few rows and
panels for all threads, so its depth is shared among parts, which are added up in order.

With a small batch, reading the weights takes as long as multiplying, so the two must overlap. As
the right operand, their next chunk is prefetched. As the left one, they are read where they lie.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from purenet.kernels._op import Arrays, Tangents, round_up
from purenet.kernels.native import bridge, matrices, processor
from purenet.kernels.native.loops import CACHE_LINE, Array, Kernel, Variable
from purenet.kernels.native.matrices import Matrix, Tile
from purenet.kernels.native.sums import sum_of_rows
from purenet.kernels.native.walk import evened


class _Blocking(NamedTuple):
    """The most steps in a chunk, columns in a panel, and rows that are multiplied together."""

    chunk: int
    panel: int
    slab: int


FEW = 192  # With fewer rows or columns, copying the other operand takes much of the time.
NARROW = 32  # With fewer columns, transposing the result costs less than transposing an operand.
LARGE = _Blocking(256, 512, 96)  # A block of the right chunk stays in a core's first cache.
FEW_ROWS = _Blocking(128, 256, 96)  # This chunk and the next stay in the second.
FEW_COLUMNS = _Blocking(1024, 512, 24)  # The processor itself prefetches such long rows.
LINE = CACHE_LINE // 4  # In floats.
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
    rows, depth, columns = left.shape[1 - axes[0]], left.shape[axes[0]], right.shape[1 - axes[1]]
    # With the operands swapped, the large one needs no transposed copy.
    has_large_right = axes == (1, 1) and rows < FEW <= min(depth, columns)
    has_large_left = axes == (0, 0) and columns < NARROW <= rows
    if bias is None and (has_large_right or has_large_left):
        return product(right, left, axes).T
    if of_pairs := matrices.uses_pairs(left):
        left, right = map(matrices.pairs, (left, right), axes)
        depth = left.shape[axes[0]]
    blocking = LARGE
    if columns < min(rows, FEW) and axes[0] == 1:  # A transposed operand cannot be read in place.
        blocking = FEW_COLUMNS
    elif rows < FEW:
        blocking = FEW_ROWS
    plan = _Plan.of(rows, depth, columns, blocking)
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
        end = k.minimum(start + plan.part, depth)
        for step in map(k.fixed, k.range(start, end, plan.chunk)):
            steps = k.minimum(depth - step, plan.chunk)
            own = copies.at((step - start) // plan.chunk * room if plan.keeps else 0)
            chunk = Matrix.packed(own, plan.chunk, plan.panel, tile)
            for _ in k.when(k.starts_run(plan.bands if plan.keeps else 1)):
                matrices.copy(chunk, b.at(step), steps, width)
            is_last = step + plan.chunk >= end  # The thread's next task is mostly the next panel.
            ahead = k.where(is_last, start, step + plan.chunk), k.where(is_last, plan.panel, 0)
            prefetch = plan.prefetcher(b.at(*ahead)) if blocking is FEW_ROWS else None
            for row in k.range(first_row, end_row, blocking.slab):
                count = k.minimum(end_row - row, blocking.slab)
                if blocking is FEW_COLUMNS:
                    slab = a.at(row, step)
                else:
                    slab = Matrix.scratch(k, blocking.slab, plan.chunk)
                    matrices.copy(slab, a.at(row, step), count, steps)
                addend = y.at(row).unless(start.equals(step), first_addend)
                operands = y.at(row), slab, chunk, (count, steps, width), tile
                matrices.multiply(*operands, addend=addend, of_pairs=of_pairs, before_tile=prefetch)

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
    def of(cls, rows: int, depth: int, columns: int, blocking: _Blocking) -> "_Plan":
        tile, chunk = Tile.of(columns), round_up(evened(depth, blocking.chunk), 16)
        chunks = -(-depth // chunk)
        most_parts = max(min(chunks // 2, MOST_PARTS, PART_VALUES // (rows * columns)), 1)
        part = -(-chunks // most_parts) * chunk
        parts, threads = -(-depth // part), bridge.MOST_THREADS

        def plan(panels: int, bands: int) -> "_Plan":
            panel = round_up(-(-columns // panels), tile.size)
            band = round_up(-(-rows // bands), tile.rows)
            counts = -(-columns // panel), panel, -(-rows // band), band
            keeps = band < rows and part * panel <= KEPT_VALUES
            return cls(tile, chunk, parts, part, *counts, keeps)

        def cost(plan: "_Plan") -> float:
            """Of the slowest thread, which may start half a task late."""
            repeats = min(threads / plan.bands, 1) if plan.keeps else 1
            task = plan.band * plan.panel + COPY_COST * (plan.band + plan.panel * repeats)
            return (-(-parts * plan.panels * plan.bands // threads) + 0.5) * task

        least = -(-columns // blocking.panel)
        slabs = max(rows // LARGE.slab, 1)
        bands = {count for n in range(1, 9) for count in (max(slabs // n, 1), min(slabs, n))}
        return min((plan(least + n, each) for n in range(8) for each in sorted(bands)), key=cost)

    def prefetcher(self, chunk: Matrix) -> Callable[[], None]:
        """Gives the code that each tile runs to prefetch its share of this chunk's lines."""
        k = chunk.array.k
        rows, length, step = self.chunk, self.panel, chunk.row_step
        if not chunk.columns:  # It is a transposed view.
            rows, length, step = self.panel, self.chunk, chunk.column_step
        lines = -(-length // LINE)
        tiles = self.panel // self.tile.size * (self.band // self.tile.rows)
        share = -(-rows * lines // tiles)
        done = Variable(k, 0)

        def prefetch() -> None:
            for n in k.range(done, k.minimum(done + share, rows * lines)):
                chunk.array.at(n // lines * step + n % lines * LINE).prefetch(to_write=False)
            done.set(done + share)

        return prefetch


def _viewed(array: Array, shape: tuple[int, ...], *, is_transposed: bool) -> Matrix:
    matrix = Matrix(array, shape[1], shape[1])
    return matrix.transposed if is_transposed else matrix


def _zeros(k: Kernel, columns: int) -> Matrix:
    """Any number of rows of zeros."""
    row = k.scratch(columns)
    for block in k.blocks(columns, 1):
        block.store(row, [k.splat(0.0)])
    return Matrix(row, columns, 0)
